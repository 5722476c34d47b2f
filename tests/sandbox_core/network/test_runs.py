"""The gateway of a run, and that of a machine which a run has made."""

import pytest

from policies.logins import LOGINS
from policies.network.permissions import RunPermissions
from sandbox_core.guest.agent.protocol import FORWARD_ADDRESS
from sandbox_core.network.gateway import Gateway
from tests.sandbox_core.network.rig import API, PUBLIC, RESET


@pytest.fixture
def run(rig):
    """The rig's machine is one that this has made, and has the same egress."""
    rig.gateway._within = Gateway(rig.proxy, rig.owner, 0)
    return rig.gateway._within


def test_a_forward_finds_a_server_on_ipv6_and_none_on_a_clusters_node(rig):
    rig.allow(run=RunPermissions(forwards=(8080,)))
    rig.uplink.servers["::1", 8080] = rig.server()
    assert rig.fetch(FORWARD_ADDRESS, 8080) == 200
    rig.proxy.uplink.cluster.add(PUBLIC)
    assert rig.fetch(FORWARD_ADDRESS, 8080) == RESET
    assert rig.uplink.dialled == [("127.0.0.1", 8080), ("::1", 8080)]


def test_its_uploads_come_out_of_the_runs_allowance(rig, run):
    rig.allow(API, more="max_upload_mib = 1")
    rig.serve(API)
    assert rig.fetch(API) == 200
    assert run.uploaded_bytes > rig.gateway.uploaded_bytes == 0
    run.uploaded_bytes = 2**20
    assert rig.fetch(API) != 200
    assert "max_upload_mib" in rig.rules_cited


def test_it_cannot_bring_a_key_to_the_host_of_the_runs_login(rig, run):
    login = LOGINS["claude", "api_key"].model_copy(update={"hosts": (API,)})
    rig.allow(API)
    rig.serve(API)
    assert rig.fetch(API, 443, "GET /", "X-Api-Key: another") == 200
    run.leases.guard(login)
    assert rig.fetch(API, 443, "GET /", "X-Api-Key: another") == 403
