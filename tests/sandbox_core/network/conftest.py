import logging
import logging.handlers
import ssl
from contextlib import AsyncExitStack

import pytest
from anyio.from_thread import start_blocking_portal

from sandbox_core.credentials import catalogue
from sandbox_core.credentials.issuer import SecretIssuer
from sandbox_core.credentials.journal import LeaseJournal, LeaseRecord
from sandbox_core.credentials.lease import Lease
from sandbox_core.home import Home
from sandbox_core.network.authority import Authority
from sandbox_core.network.host_settings import settings
from tests.sandbox_core.network.clients import Clients
from tests.sandbox_core.network.fake_provider import Provider, table
from tests.sandbox_core.network.rig import API, OTHER, Rig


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
def rig(request, portal, authorities, faults, monkeypatch):
    # Loading the system's roots would take longer than most of these tests.
    paths = ssl.get_default_verify_paths()._replace(openssl_cafile="\0", openssl_capath="\0")
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    monkeypatch.setattr(settings, "SYSTEM_BUNDLES", ())
    rig = Rig(
        portal,
        *authorities,
        getattr(request, "param", "http/1.1"),
    )
    yield rig
    rig.close()


@pytest.fixture
def clients(rig, tmp_path):
    return Clients(rig, tmp_path)


@pytest.fixture
def provider(monkeypatch):
    provider = Provider()
    monkeypatch.setattr(catalogue, "load", lambda name: provider)
    return provider


@pytest.fixture
def new_lease(rig, portal, provider, tmp_path):
    async def no_client(tenant):
        return AsyncExitStack()

    async def make(longest_s):
        names = dict.fromkeys(("id", "provider", "tenant", "machine", "machine_id", "job"), "x")
        wanted = LeaseRecord(**names, credential="api", settings={}, timeout_s=1, in_guest=False)
        minter = SecretIssuer(LeaseJournal(tmp_path), no_client)
        credential = rig.owner.policy().credentials["api"]
        first = await minter.mint(wanted, credential.secret_fields)
        lease = Lease(minter, credential, first, rig.gateway.review_connections)
        lease.end_within(longest_s)
        rig.gateway.leases.add(lease)
        return lease

    def new_lease(keys="", *, allow=(API, OTHER), more="", longest_s=600, written=None):
        rig.allow(*allow, more=more + (written or table(keys)))
        lease = rig.call(make, longest_s)
        portal.start_task_soon(lease.run)
        lease.placeholder = next(iter(lease.variables.values()))
        lease.bearer = f"Authorization: Bearer {lease.placeholder}"
        return lease

    return new_lease
