"""One `firecell serve` with two tenants. Each tenant's first machine costs a boot."""

import pytest

from tests.support.homes import open_home
from tests.support.hosted import serve, set_policy


@pytest.fixture(scope="session")
def served(no_process_is_left):
    with open_home() as sandbox, serve(sandbox) as served:
        yield served


def _tenant(served, name):
    client = served.tenant(name)
    yield client
    set_policy(served.sandbox, name)
    served.sandbox.print_log()
    client.destroy_all()
    for each in client.ok("GET", "/v1/snapshots")["snapshots"]:
        client.ok("DELETE", f"/v1/snapshots/{each['name']}")
    assert served.faults() == []


@pytest.fixture
def acme(served):
    yield from _tenant(served, "acme")


@pytest.fixture
def globex(served):
    yield from _tenant(served, "globex")


@pytest.fixture(params=["local", "remote"])
def where(request, served, acme, monkeypatch):
    """The arguments for a `Firecell` of acme's."""
    monkeypatch.setenv("FIRECELL_HOME", str(served.sandbox.path))
    monkeypatch.setenv("no_proxy", "*")
    return (
        {"tenant": "acme"} if request.param == "local" else {"url": served.url, "token": acme.token}
    )
