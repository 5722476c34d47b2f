"""Losing a node, the coordinator, and Ray's head."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox_core.api.daemon import RemoveTenant
from sandbox_core.errors import FirecellError
from tests.support.cluster import TENANT
from tests.support.hosted import SMALL, eventually, refusal
from tests.support.workloads import COUNTER
from tests.support.workloads import count_by_rest as count

pytestmark = pytest.mark.slow

ONCE = {"command": "echo ran >> log; until [ -e go ]; do sleep 0.1; done", "request_id": "once"}
NOT_READY = (409, "not_ready")


def states(client):
    return [each["state"] for each in client.ok("GET", "/v1/machines")["machines"]]


def test_killing_a_node_the_coordinator_and_the_head_in_turn_loses_nothing(cluster, acme):
    machines = lost, *others = cluster.one_on_each(acme)
    for machine in machines:
        acme.run(machine, COUNTER)
    counts = {machine: count(acme, machine) for machine in machines}

    def check(*some):
        for machine in some:
            counts[machine] = counts[machine][0], counts[machine][1] + 1
            assert count(acme, machine, 1) == counts[machine]

    with ThreadPoolExecutor(1) as thread:
        cut_short = thread.submit(acme.post, f"{lost}/exec", json=ONCE)
        eventually(lambda: acme.ok("POST", f"{lost}/exec", command="cat log")["stdout"])
        cluster.nodes[0].kill()
        assert "may or may not have taken effect" in cut_short.result().text
    assert refusal(acme.post(f"{lost}/exec", json={"command": "true"})) == NOT_READY
    assert acme.ok("GET", lost)["state"] == "unreachable"
    assert sorted(states(acme)) == ["running", "running", "unreachable"]
    assert cluster.coordinator.cli("cluster", "status", check=False).returncode == 1
    check(*others)
    acme.ok("DELETE", acme.create())

    cluster.stop_coordinator(signal.SIGKILL)
    assert "not running" in cluster.operator("machine", "list", check=False).stderr
    cluster.start_coordinator()
    check(*others)
    same_name = {"name": lost.rpartition("/")[2], **SMALL}
    assert refusal(acme.post("/v1/machines", json=same_name)) == (409, "already_exists")
    assert acme.ok("GET", "/v1/usage")["now"]["machines"] == 3

    cluster.nodes[0].start_daemon()
    eventually(lambda: states(acme) == ["running"] * 3)
    acme.run(lost, "touch go")
    assert acme.ok("POST", f"{lost}/exec", **ONCE)["exit_code"] == 0
    assert acme.run(lost, "cat log") == "ran\n"
    check(*machines)

    cluster.head.kill()
    check(*machines)
    eventually(lambda: not cluster.status().ray_is_reachable, 60)
    assert "scheduler" in acme.post("/v1/machines", json=SMALL).text
    cluster.kill_ray()  # Without its head, the rest of Ray ends within a minute.
    cluster.stop_coordinator(signal.SIGKILL)
    cluster.start_coordinator()
    check(*machines)
    (fork,) = acme.ok("POST", f"{lost}/forks")["machines"]
    assert count(acme, f"/v1/machines/{fork}") == counts[lost]

    cluster.restore()
    check(*machines)
    # The new head has been told what each node has.
    assert cluster.node_of(acme.create()) is not cluster.nodes[0]


def test_a_node_that_falls_silent_is_given_up_when_ray_says_so(cluster, acme):
    silent, alive, _ = cluster.nodes
    machine, bystander, _ = cluster.one_on_each(acme)
    job = acme.ok("POST", f"{bystander}/exec", **ONCE, wait_s=0)["job"]
    daemon = silent.sandbox.daemon()
    with ThreadPoolExecutor(2) as threads:
        goes_on = threads.submit(acme.ok, "GET", f"{bystander}/jobs/{job}?wait_s=100")
        daemon.suspend()
        try:
            hanging = threads.submit(acme.post, f"{machine}/exec", json={"command": "true"})
            silent.ray.kill()
            alive.ray.kill()  # Only Ray has died on this one.
            assert refusal(hanging.result()) == NOT_READY
            eventually(
                lambda: any("Ray says that it has died" in line for line in cluster.served.log)
            )
            assert acme.ok("GET", machine)["state"] == "unreachable"
            eventually(lambda: cluster.states()[alive.name] == "outside_ray")
        finally:
            daemon.resume()
        acme.run(bystander, "touch go")
        assert goes_on.result()["exit_code"] == 0
    eventually(lambda: states(acme) == ["running"] * 3)
    assert cluster.node_of(acme.create()) is cluster.nodes[2]


def test_a_create_whose_answer_was_lost_is_not_made_again_elsewhere(cluster, acme):
    # Of a new size, so that it takes a boot, during which the coordinator is stopped.
    size = {"memory_mib": 288, "disk_gib": 1}
    node, wanted = cluster.nodes[2], {"name": "once", "request_id": "lost-answer", **size}
    coordinator = cluster.served.process
    with ThreadPoolExecutor(1) as thread:
        with cluster.only(node):
            thread.submit(acme.post, "/v1/machines", json=wanted)
            eventually(node.sandbox.vmms, 60)
        coordinator.send_signal(signal.SIGSTOP)
        eventually(lambda: "once" in node.machines(), 120)
        node.sandbox.kill_daemon()
        cluster.stop_coordinator(signal.SIGKILL)
    cluster.start_coordinator()
    assert refusal(acme.post("/v1/machines", json=wanted)) == NOT_READY
    assert refusal(acme.post("/v1/machines", json={"name": "once", **SMALL}))[1] == "already_exists"
    assert refusal(acme.get("/v1/machines/once")) == NOT_READY

    node.start_daemon()
    eventually(lambda: acme.post("/v1/machines", json=wanted).is_success)
    assert cluster.node_of("once") is node
    assert acme.names() == {"once"}


def test_a_node_that_loses_power_comes_back_with_what_a_single_host_would(cluster, acme):
    node = cluster.nodes[2]
    cluster.set_policy("allow_persistent = true")
    with cluster.only(node):
        kept, lost = acme.create(persistent=True), acme.create()
    acme.run(kept, "echo written > file; sync")
    vmms = node.sandbox.vmms()
    node.kill()
    for vmm in vmms:
        vmm.kill()
    assert states(acme) == ["unreachable"] * 2
    node.start_daemon()
    eventually(lambda: states(acme) == ["stopped", "failed"])
    assert acme.run(kept, "cat file") == "written\n"
    assert refusal(acme.post(f"{lost}/exec", json={"command": "true"}))[1] == "machine_failed"


def test_what_changes_while_a_node_is_away_holds_when_it_returns(cluster, acme):
    away = cluster.nodes[1]
    machine = cluster.one_on_each(acme)[1]
    acme.ok("POST", f"{machine}/snapshots", name="doomed")
    acme.run(machine, "true", user="root")
    away.sandbox.kill_daemon()
    eventually(lambda: cluster.states()[away.name] == "unreachable")
    assert refusal(acme.post("/v1/machines", json={"from_snapshot": "doomed"})) == NOT_READY
    acme.ok("DELETE", "/v1/snapshots/doomed")
    cluster.set_policy("allow_root = false")
    refused = cluster.coordinator.cli("cluster", "drain", away.name, check=False)
    assert "cannot be reached" in refused.stderr
    with pytest.raises(FirecellError, match=away.name):
        cluster.ask(cluster.coordinator, RemoveTenant())

    away.start_daemon()
    eventually(lambda: not away.sandbox.query("SELECT * FROM saved_states"))
    assert acme.ok("GET", "/v1/snapshots")["snapshots"] == []
    eventually(lambda: acme.ok("GET", machine)["state"] == "running")
    as_root = acme.post(f"{machine}/exec", json={"command": "true", "user": "root"})
    assert refusal(as_root) == (403, "policy_denied")
    acme.run(machine, "true")


def test_a_forgotten_node_frees_its_names_and_keeps_its_usage(cluster, acme):
    gone = cluster.nodes[0]
    with cluster.only(gone):
        acme.create("orphan")
    assert (
        "still answers"
        in cluster.coordinator.cli("cluster", "forget", gone.name, "-y", check=False).stderr
    )
    created = acme.ok("GET", "/v1/usage")["machines_created"]
    gone.sandbox.cli("daemon", "stop")
    cluster.coordinator.cli("cluster", "forget", gone.name, "-y")
    assert (acme.names(), gone.name in cluster.states()) == (set(), False)
    assert acme.ok("GET", "/v1/usage")["machines_created"] == created

    gone.start_daemon()
    eventually(lambda: "has been forgotten" in " ".join(cluster.status().notes), 60)
    assert acme.names() == set()

    # The rest of these tests need it, so it comes back under a new name.
    gone.sandbox.cli("machine", "remove", "--tenant", TENANT, "-y", "orphan")
    gone.sandbox.cli("daemon", "stop")
    shutil.rmtree(gone.sandbox.home.node)
