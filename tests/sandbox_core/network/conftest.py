import logging
import logging.handlers
import ssl

import pytest
from anyio.from_thread import start_blocking_portal

from sandbox_core.home import Home
from sandbox_core.network.authority import Authority
from sandbox_core.network.host_settings import trust
from tests.sandbox_core.network.rig import Rig


@pytest.fixture(scope="session")
def authorities(tmp_path_factory):
    """A home that keeps the proxy's, and the one that signs for mock servers, with its file."""
    path = tmp_path_factory.mktemp("authorities")
    public = Authority.open(path / "public" / "authority.pem")
    (path / "public.crt").write_text(public.certificate_pem, encoding="ascii")
    return Home(path / "home"), public, path / "public.crt"


@pytest.fixture
def faults():
    """What the proxy has logged. A fault also ends in a reset, and could pass for a refusal."""
    handler = logging.handlers.BufferingHandler(1000)
    logger = logging.getLogger("sandbox_core.network")
    logger.addHandler(handler)
    yield handler.buffer
    logger.removeHandler(handler)
    assert not handler.buffer


@pytest.fixture
def portal():
    with start_blocking_portal() as portal:
        yield portal
        portal.call(portal.stop, True)


@pytest.fixture
def rig(portal, authorities, faults, monkeypatch):
    # Loading the system's roots would take longer than most of these tests.
    paths = ssl.get_default_verify_paths()._replace(openssl_cafile="\0", openssl_capath="\0")
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    monkeypatch.setattr(trust, "_SYSTEM_BUNDLES", ())
    rig = Rig(portal, *authorities)
    yield rig
    rig.close()
