"""Where new machines go, and what holds across all nodes."""

import json
import random
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.ray_hosts import HEAD
from sandbox_core.api.machines import CreateMachine
from sandbox_core.api.reports import GetUsage
from sandbox_core.engines.bundle import MANIFEST
from sandbox_core.errors import FirecellError
from tests.support.clock import scaled
from tests.support.cluster import TENANT
from tests.support.engines import ABLE
from tests.support.hosted import SMALL, eventually, new_token, refusal
from tests.support.workloads import COUNTER
from tests.support.workloads import count_by_rest as count
from tests.support.world import start_server

pytestmark = pytest.mark.slow


def test_fifteen_machines_from_one_snapshot_spread_over_the_nodes(cluster, acme):
    source = acme.create("source")
    acme.run(source, COUNTER)
    secret, _ = count(acme, source, 7)
    acme.ok("POST", f"{source}/snapshots", name="seed")
    holder = cluster.node_of(source)
    near = acme.create(from_snapshot="seed")
    assert cluster.node_of(near) is holder
    for machine in (source, near):
        acme.ok("DELETE", machine)

    with ThreadPoolExecutor(15) as threads:
        machines = list(threads.map(lambda _: acme.create(from_snapshot="seed"), range(15)))
    spread = Counter(map(cluster.node_of, machines))
    assert len(spread) == 3
    assert max(spread.values()) - min(spread.values()) <= 4
    assert [count(acme, machine, n) for n, machine in enumerate(machines)] == [
        (secret, 7 + n) for n in range(15)
    ]
    assert len(acme.names()) == 15
    assert acme.ok("GET", "/v1/usage")["now"]["saved_states"] == 1
    # Only what the others lacked was sent: the snapshot's memory, state, disk and manifest.
    for node in cluster.nodes:
        sent = {path.stat().st_ino for path in node.sandbox.home.imports.glob("?" * 64)}
        (bundle,) = node.sandbox.query("SELECT bundle FROM saved_states")[0]
        names = {
            p.name
            for p in (node.sandbox.home.bundles / bundle).iterdir()
            if p.stat().st_ino in sent
        }
        own = {*ABLE.layout.saved, *ABLE.layout.writable, MANIFEST}
        assert names == (set() if node is holder else own)

    acme.ok("DELETE", "/v1/snapshots/seed")
    assert not any(node.sandbox.query("SELECT * FROM saved_states") for node in cluster.nodes)
    assert count(acme, machines[-1])[0] == secret


def test_forks_stay_with_their_parent_while_there_is_room_and_replace_it_from_anywhere(
    cluster, acme
):
    small = cluster.nodes[0]
    small.sandbox.configure(more="max_awake_memory_mib = 768")
    small.sandbox.cli("daemon", "stop")
    cluster.restore()
    try:
        with cluster.only(small):
            parent = acme.create("parent")
        acme.run(parent, COUNTER)
        secret, _ = count(acme, parent, 3)
        near = acme.ok("POST", f"{parent}/forks", count=2)["machines"]
        far = acme.ok("POST", f"{parent}/forks", count=2, request_id="far")["machines"]
        assert near + far == [f"parent-fork-{number}" for number in (1, 2, 3, 4)]
        assert [cluster.node_of(name) is small for name in near + far] == [True, True, False, False]
        assert acme.ok("POST", f"{parent}/forks", count=2, request_id="far")["machines"] == far
        for name in far:
            assert count(acme, f"/v1/machines/{name}", 1) == (secret, 4)
            assert acme.ok("GET", f"/v1/machines/{name}")["parent"] == "parent"
        token = acme.ok("POST", f"{parent}/tokens")["token"]
        assert cluster.served.rest(token).names() == {"parent", *near, *far}

        too_many = acme.post(f"{parent}/forks", json={"count": 40})
        assert refusal(too_many) == (429, "limit_reached")
        assert "No host of the cluster" in too_many.text

        url = acme.ok("POST", f"{parent}/ports", port=8000)["url"]
        assert refusal(acme.delete(f"/v1/machines/{near[0]}?replace_with={far[0]}"))[0] == 400
        assert cluster.node_of(near[0]) is small
        acme.run(f"/v1/machines/{far[0]}", start_server("127.0.0.1", 8000))
        acme.ok("DELETE", f"{parent}?replace_with={far[0]}")
        assert acme.names() == {"parent", *near, far[1]}
        assert cluster.visit(url).text == f"hello from {far[0]}\n"
        assert [each["left_running"] for each in acme.ok("GET", parent)["jobs"]] == [True, True]
    finally:
        small.sandbox.configure()
        small.sandbox.cli("daemon", "stop")


def test_ray_counts_the_cpus_and_memory_that_machines_hold(cluster, acme):
    """Each node has 2 CPUs in Ray, which stand for 32 vCPUs, and 2 GiB, which stand for 8."""

    def is_placed(**size):
        """It is then refused by its node, which spares booting so large a guest."""
        error = acme.post("/v1/machines", json={"image": "missing", **size}).json()["error"]
        assert error["code"] == "not_found" or "No host of the cluster" in error["message"]
        return error["code"] == "not_found"

    cluster.set_policy("max_vcpus = 32")
    for node in cluster.status().nodes:
        assert node.max_awake_memory_mib > 9 * 1024
    wholes = ({"vcpus": 32}, {"memory_mib": 8 * 1024})
    assert [is_placed(**size) for size in wholes] == [True, True]
    machines = cluster.one_on_each(acme)
    assert [is_placed(**size) for size in wholes] == [False, False]
    acme.ok("POST", f"{machines[1]}/suspend", hibernate=True)
    eventually(lambda: all(is_placed(**size) for size in wholes))


CHURN = f"""
import random, time, ray
from sandbox_core.cluster.coordinator.ray_driver import _Reservations
ray.init("{HEAD}")
hosts = [each["NodeID"] for each in ray.nodes() if each["Alive"] and "CPU" in each["Resources"]]
reservations, chance = _Reservations(), random.Random(0)
for vcpus in [1, 0] * 100:
    reservations.follow(dict.fromkeys(hosts, (vcpus, vcpus * 256)))
    time.sleep(chance.random() * 0.004)  # So that removals meet each step of Ray's placing.
while ray.available_resources().get("CPU") != ray.cluster_resources()["CPU"]:
    time.sleep(0.05)
print(len(hosts), "hosts are empty")
"""


def test_loads_that_come_and_go_quickly_leave_nothing_reserved(cluster):
    done = subprocess.run(
        cluster.island.command(sys.executable, "-c", CHURN, cwd="/"),
        env=cluster.coordinator.environment,
        capture_output=True,
        text=True,
        timeout=scaled(60),
    )
    assert "3 hosts are empty" in done.stdout, done.stderr


def test_hours_on_all_nodes_count_together(cluster, acme):
    machines = cluster.one_on_each(acme)

    def used_s():
        return acme.ok("GET", "/v1/usage")["machine_hours"] * 3600

    def states():
        return {each["state"] for each in acme.ok("GET", "/v1/machines")["machines"]}

    limit_s = eventually(lambda: (total_s := used_s()) > 30 and total_s)
    cluster.set_policy(f"machine_hours_per_month = {limit_s / 3600}")
    eventually(lambda: states() == {"hibernated"})
    for node in cluster.nodes:
        assert cluster.ask(node.sandbox, GetUsage()).machine_hours * 3600 < limit_s
    assert refusal(acme.post(f"{machines[0]}/exec", json={"command": "true"}))[1] == "limit_reached"
    cluster.set_policy()
    assert acme.run(machines[0], "echo again") == "again\n"


@pytest.mark.anyio
async def test_mcp_and_the_command_line_act_on_the_whole_cluster(cluster, acme):
    async with cluster.served.mcp(new_token(cluster.coordinator, TENANT)) as tools:
        machines = [await tools.create(name=name, **SMALL) for name in ("one", "two")]
        assert [await each.run("hostname") for each in machines] == ["one\n", "two\n"]
    listed = json.loads(cluster.operator("machine", "list", "--json").stdout)["machines"]
    assert [each["machine"] for each in listed] == ["one", "two"]
    assert cluster.operator("machine", "exec", "two", "--", "cat", input="piped").stdout == "piped"
    assert cluster.coordinator.daemon() is None
    assert acme.get("/healthz").status_code == 200
    table = cluster.coordinator.cli("cluster", "status").stdout
    assert all(node.name in table for node in cluster.nodes)


def test_a_node_makes_machines_only_for_its_coordinator_and_its_operator(cluster, acme):
    node = cluster.nodes[0]
    with pytest.raises(FirecellError, match="at its coordinator"):
        cluster.ask(node.sandbox, CreateMachine(name="twin", **SMALL), operator=False)
    with cluster.only(cluster.nodes[1]):
        twin = acme.create("twin")
    cluster.ask(node.sandbox, CreateMachine(name="twin", **SMALL))
    eventually(lambda: "More than one host" in acme.get(twin).text)
    node.sandbox.cli("machine", "remove", "--tenant", TENANT, "-y", "twin")
    eventually(lambda: acme.get(twin).is_success)


def test_files_are_copied_through_the_coordinator(cluster, acme):
    machine, data = acme.create(), random.Random(0).randbytes(3 * 2**20)
    assert acme.put(f"{machine}/file?path=data", content=data).json()["size_bytes"] == len(data)
    assert acme.get(f"{machine}/file?path=data").content == data


def test_saved_bytes_on_all_nodes_count_together(cluster, acme):
    first, *others = cluster.one_on_each(acme)
    acme.ok("POST", f"{first}/checkpoints", name="one")
    each_mib = acme.ok("GET", "/v1/usage")["now"]["saved_bytes"] // 2**20
    cluster.set_policy(f"max_saved_mib = {each_mib * 5 // 2}")
    with ThreadPoolExecutor(2) as threads:
        answers = list(
            threads.map(lambda m: acme.post(f"{m}/checkpoints", json={"name": "two"}), others)
        )
    refused = [each for each in answers if not each.is_success]
    assert refused
    assert all("max_saved_mib" in each.text for each in refused)
    if len(refused) == 2:  # Each has seen the other.
        acme.ok("POST", f"{others[0]}/checkpoints", name="two")
    assert acme.ok("GET", "/v1/usage")["now"]["saved_states"] == 2
