"""Services and exposed ports across nodes, and what no guest may reach."""

import pytest

from sandbox_core.api.cluster import DrainNode
from sandbox_core.api.jobs import Exec
from sandbox_core.api.machines import CreateService, DestroyMachine
from sandbox_core.api.networks import SetNetworks
from tests.support.cluster import TENANT
from tests.support.hosted import SMALL
from tests.support.world import dial, get, start_server

pytestmark = pytest.mark.slow

HOLD = f"{dial('db:80')}; printf 'Upgrade: websocket\\n\\n' >&3; read <&3 && touch held; cat <&3"


def test_a_service_is_reached_from_another_node_for_as_long_as_both_are_on_its_network(
    cluster, acme
):
    def operator(request):
        return cluster.ask(cluster.coordinator, request)

    def reaches():
        return acme.ok("POST", f"{client}/exec", command=get("db"))["stdout"] == "hello from db\n"

    with cluster.only(cluster.nodes[0]):
        operator(CreateService(name="db", **SMALL))
    try:
        operator(Exec(machine="db", command=start_server("0.0.0.0", 80), user="root"))
        operator(SetNetworks(machine="db", networks=["data"]))
        client = cluster.one_on_each(acme)[1]
        assert not reaches()
        assert acme.ok("PUT", f"{client}/networks", networks=["data"])["peers"] == ["db"]
        assert reaches()

        for leaver in ("db", client.rpartition("/")[2]):
            job = acme.ok("POST", f"{client}/exec", command=HOLD, wait_s=0)["job"]
            acme.run(client, "until rm held; do sleep 0.05; done")
            operator(SetNetworks(machine=leaver, networks=[]))
            assert acme.ok("GET", f"{client}/jobs/{job}")["exit_code"] == 1
            assert not reaches()
            operator(SetNetworks(machine=leaver, networks=["data"]))

        assert "acme/db" in operator(DrainNode(name=cluster.nodes[0].name)).moved
        assert reaches()
    finally:
        operator(DestroyMachine(machine="db"))
    assert acme.ok("GET", client)["peers"] == []


def test_every_exposed_port_is_served_by_the_coordinator(cluster, acme):
    machines, urls = cluster.one_on_each(acme)[:2], []
    for machine in machines:
        acme.run(machine, start_server("127.0.0.1", 8000))
        urls.append(acme.ok("POST", f"{machine}/ports", port=8000)["url"])
    greetings = [f"hello from {machine.rpartition('/')[2]}\n" for machine in machines]
    acme.ok("POST", f"{machines[0]}/suspend", hibernate=True)
    assert [cluster.visit(url).text for url in urls] == greetings
    assert not any(node.sandbox.home.ingress_port.exists() for node in cluster.nodes)

    cluster.stop_coordinator()
    cluster.start_coordinator()
    cluster.nodes[0].sandbox.kill_daemon()
    assert cluster.visit(urls[0]).status_code == 502
    assert cluster.visit(urls[1]).text == greetings[1]
    cluster.coordinator.set_policy(tenant=TENANT)
    assert acme.ok("GET", machines[1])["ports"] == {}
    assert cluster.visit(urls[1]).status_code == 404
