"""Moving machines from one node to another."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox_core.api.cluster import DrainNode
from sandbox_core.api.jobs import Exec
from sandbox_core.cluster import messages
from sandbox_core.errors import MovingError
from tests.support.cluster import TENANT
from tests.support.hosted import audit, eventually
from tests.support.workloads import COUNTER
from tests.support.workloads import count_by_rest as count
from tests.support.world import start_server

pytestmark = pytest.mark.slow

WAITING = "until [ -e go ]; do sleep 0.1; done; echo released"


def test_a_drained_machine_goes_on_elsewhere_with_all_that_it_had(cluster, acme):
    node = cluster.nodes[0]
    with cluster.only(node):
        machine = acme.create("busy", env={"STAGE": "test"}, labels={"team": "search"})
        asleep = acme.create("asleep")
    acme.run(machine, COUNTER)
    secret, _ = count(acme, machine, 5)
    acme.ok("POST", f"{machine}/checkpoints", name="five")
    acme.ok("POST", f"{machine}/snapshots", name="kept")
    acme.run(machine, f"echo new > file; {start_server('127.0.0.1', 8000)}")
    url = acme.ok("POST", f"{machine}/ports", port=8000)["url"]
    ended = acme.ok("POST", f"{machine}/exec", command="echo once | tee -a log", request_id="once")
    acme.ok("POST", f"{asleep}/code", code="kept = 6", language="javascript")
    acme.ok("POST", f"{asleep}/suspend", hibernate=True)
    before = acme.ok("GET", machine)

    with ThreadPoolExecutor(2) as threads:
        waiting = threads.submit(acme.ok, "POST", f"{machine}/exec", command=WAITING, wait_s=600)
        eventually(lambda: acme.ok("GET", machine)["jobs"])
        draining = threads.submit(cluster.coordinator.cli, "cluster", "drain", node.name, "--json")
        job = waiting.result()
        assert job["status"] == "running"
        # This comes while it is on its way, and waits for it.
        assert count(acme, machine, 1) == (secret, 6)
        drained = json.loads(draining.result().stdout)

    assert drained["left"] == {}
    assert drained["moved"] == {
        f"{TENANT}/{n}": cluster.node_of(n).name for n in ("busy", "asleep")
    }
    assert (node.machines(), node.sandbox.vmms()) == (set(), [])
    assert cluster.states()[node.name] == "drained"
    assert acme.ok("GET", asleep)["state"] == "hibernated"
    assert acme.ok("POST", f"{asleep}/code", code="kept * 7", language="js")["result"] == "42"
    assert len(acme.ok("GET", f"{asleep}/contexts")["contexts"]) == 1
    acme.run(machine, "touch go")
    assert acme.ok("GET", f"{machine}/jobs/{job['job']}")["stdout"] == "released\n"
    assert acme.ok("GET", machine) == before
    found = acme.get("/v1/machines", params={"labels": '{"team":"search"}'}).json()["machines"]
    assert [each["machine"] for each in found] == ["busy"]
    assert cluster.visit(url).text == "hello from busy\n"
    again = acme.ok("POST", f"{machine}/exec", command="echo once | tee -a log", request_id="once")
    assert (again["job"], again["stdout"]) == (ended["job"], "once\n")
    assert acme.run(machine, "cat log") == "once\n"
    assert "+new" in acme.ok("GET", f"{machine}/diff?since=five&path=file")["patch"]
    acme.ok("POST", f"{machine}/checkpoints/five/restore")
    assert count(acme, machine) == (secret, 5)

    def events():
        records = acme.ok("GET", "/console/machines/busy/timeline")["records"]
        return [r["event"] for r in records if r["event"].startswith("machine_")]

    eventually(lambda: events() == ["machine_created", "machine_moved", "machine_moved"])
    acme.ok("POST", "/console/machines/busy/pause")
    assert "has paused" in acme.post(f"{machine}/exec", json={"command": "true"}).text
    assert (
        acme.ok("GET", f"/console/machines/busy/jobs/{ended['job']}/output")["stdout"] == "once\n"
    )
    assert acme.ok("POST", "/console/machines/busy/resume")["state"] == "running"
    node.sandbox.cli("daemon", "stop")
    later = acme.create(from_snapshot="kept")
    assert count(acme, later) == (secret, 5)
    assert [acme.run(each, "echo $STAGE") for each in (machine, later)] == ["test\n"] * 2


def test_a_machine_that_cannot_move_runs_on_and_is_reported(cluster, acme):
    node = cluster.nodes[1]
    with cluster.only(node):
        machine = acme.create("undoing")
    command = "until [ -e /tmp/never ]; do sleep 0.1; done"
    job = acme.ok("POST", f"{machine}/exec", command=command, rollback="always", wait_s=0)["job"]
    refused = cluster.coordinator.cli("cluster", "drain", node.name, check=False)
    assert (refused.returncode, "`rollback`" in refused.stderr) == (1, True)
    assert acme.ok("GET", machine)["state"] == "running"
    acme.ok("POST", f"{machine}/jobs/{job}", signal="KILL")
    assert acme.ok("GET", f"{machine}/jobs/{job}")["rolled_back"]
    (fork,) = acme.ok("POST", f"{machine}/forks")["machines"]
    assert cluster.node_of(fork) is not node
    assert list(cluster.ask(cluster.coordinator, DrainNode(name=node.name)).moved) == [
        "acme/undoing"
    ]


def test_a_node_with_a_full_disk_is_passed_over(cluster, acme):
    source, full, roomy = cluster.nodes
    machine, on_full, _ = cluster.one_on_each(acme)
    acme.ok("DELETE", on_full)
    full.sandbox.configure(more=f"min_free_disk_mib = {2**40}")
    full.sandbox.cli("daemon", "stop")
    try:
        cluster.restore()
        drained = cluster.ask(cluster.coordinator, DrainNode(name=source.name))
        assert (list(drained.moved.values()), drained.notes) == ([roomy.name], [])
        assert acme.ok("GET", machine)["state"] == "running"
        assert cluster.node_of(acme.create()) is roomy
        # It was the emptiest, and so was tried first.
        eventually(
            lambda: audit(
                full.sandbox, operation="create_isolated_machine", outcome="limit_reached"
            )
        )
    finally:
        full.sandbox.configure()
        full.sandbox.cli("daemon", "stop")


def test_a_move_that_is_cut_short_at_any_step_leaves_one_whole_machine(cluster, acme):
    """The test takes the coordinator's steps itself, as far as one that then died would have."""
    machine = acme.create("mover")
    acme.run(machine, COUNTER)
    secret, total = count(acme, machine)
    # How many steps are taken, which nodes are then killed, and whether it ends up moved.
    for steps, killed, moves in (
        (2, (), False),
        (3, ("source",), True),
        (3, ("target",), False),
        (4, ("source", "target"), True),
    ):
        source = cluster.node_of(machine)
        nodes = {"source": source, "target": next(n for n in cluster.nodes if n is not source)}
        cluster.stop_coordinator(signal.SIGKILL)
        ticket = f"ticket-{total}"
        for node, request in [
            (source, messages.OfferTransfer(ticket=ticket, kind="machine", name="mover")),
            (nodes["target"], messages.FetchTransfer(ticket=ticket, source=source.contact())),
            (source, messages.HandOver(ticket=ticket, node=nodes["target"].name)),
            (nodes["target"], messages.CommitTransfer(ticket=ticket)),
        ][:steps]:
            cluster.ask(node.sandbox, request)
        for role in killed:
            nodes[role].sandbox.kill_daemon()
            nodes[role].start_daemon()
        with pytest.raises(MovingError):
            cluster.ask(source.sandbox, Exec(machine="mover", command="true"))

        cluster.start_coordinator()
        total += 1
        assert count(acme, machine, 1) == (secret, total)
        eventually(lambda: sum("mover" in node.machines() for node in cluster.nodes) == 1)
        assert cluster.node_of(machine) is nodes["target" if moves else "source"]
        assert sum(len(node.sandbox.vmms()) for node in cluster.nodes) == 1
