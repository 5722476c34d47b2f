"""One cluster for all these tests. Each leaves every node running, ready and empty."""

import pytest

from tests.support.cluster import TENANT, open_cluster
from tests.support.hosted import eventually


@pytest.fixture(scope="session")
def shared_cluster(no_process_is_left):
    with open_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.set_policy()
    return shared_cluster


@pytest.fixture
def acme(cluster):
    with cluster.rest(TENANT) as client:
        yield client
        for node in cluster.nodes:
            node.sandbox.print_log()
        cluster.restore()
        client.destroy_all()
        for each in client.ok("GET", "/v1/snapshots")["snapshots"]:
            client.ok("DELETE", f"/v1/snapshots/{each['name']}")
    assert cluster.served.faults() == []
    for node in cluster.nodes:
        assert node.machines() == set()
        eventually(lambda: not node.sandbox.stray_bundles())  # noqa: B023 (called at once)
        assert node.sandbox.query("SELECT * FROM saved_states") == []
        assert '"traceback"' not in node.sandbox.home.log.read_text()
