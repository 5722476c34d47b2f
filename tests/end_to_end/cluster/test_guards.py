"""What guests and strangers cannot reach, and what Ray never sees."""

import json
import secrets
import subprocess
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from benchmarks.ray_hosts import HEAD, ray_environment
from sandbox_core.api.cluster import DrainNode
from tests.support.cluster import TENANT, RayHost
from tests.support.homes import FIRECELL, open_home
from tests.support.hosted import eventually, serve
from tests.support.island import open_island
from tests.support.servers import open_servers
from tests.support.world import API, dial

pytestmark = pytest.mark.slow

RAY = f"ray.example.com:{HEAD.partition(':')[2]}"


@pytest.fixture
def servers(cluster):
    with open_servers(cluster.island, cluster.coordinator.path.parent) as servers:
        yield servers


def test_a_guest_reaches_ray_only_if_the_operator_pins_it(cluster, acme, servers):
    def reach():
        # Ray's server speaks first, with the 9 bytes that begin a frame of HTTP/2.
        return acme.ok("POST", f"{machine}/exec", command=f"{dial(RAY)} && head -c9 <&3 | wc -c")

    servers.names.add(RAY.partition(":")[0])
    egress = f'[egress]\nallow = ["*", "{RAY}"]\n'
    cluster.set_policy(more=egress)
    machine = acme.create(egress=["*", RAY])
    denied = reach()
    assert (denied["stdout"].strip() in ("", "0"), denied["effects"]["hosts_denied"]) == (
        True,
        [RAY],
    )
    cluster.set_policy(more=f'{egress}[upstream]\npin = {{ "{RAY}" = "127.0.0.1" }}')
    assert reach()["stdout"] == "9\n"


def test_credentials_work_after_a_move_and_no_secret_passes_through_ray(cluster, acme, servers):
    secret, typed = secrets.token_hex(16), secrets.token_hex(16)
    (cluster.coordinator.path.parent / "secret").write_text(secret)
    cluster.set_policy(
        more=f"""
        [egress]
        allow = ["{API}"]
        [upstream]
        ca_file = '{servers.ca_file}'
        pin = {{ "{API}" = "127.0.0.1" }}
        [credentials.api]
        provider = "static"
        from_file = '{cluster.coordinator.path.parent}/secret'
        env = "TOKEN"
        hosts = ["{API}"]
        """
    )
    machine = acme.create(egress=[API])
    # As a process has, which loaded the proxy's certificate before the move.
    acme.run(machine, f"echo {typed} > typed; cp $NODE_EXTRA_CA_CERTS trusted")
    assert cluster.ask(cluster.coordinator, DrainNode(name=cluster.node_of(machine).name)).moved
    curl = (
        f'curl -sS --cacert trusted --capath /none -H "Authorization: Bearer $TOKEN" https://{API}/'
    )
    output = acme.run(machine, f"cat typed; {curl}", credentials=["api"])
    assert output == f"{typed}\nhello from {API}\n"
    assert servers.requests[-1].headers["Authorization"] == f"Bearer {secret}"

    home = cluster.coordinator.home
    key_lines = [
        path.read_text().splitlines()
        for path in (home.authority(TENANT), home.coordinator / "key.pem")
    ]
    certificate = key_lines[1][-3]
    texts = {secret, typed, acme.token, certificate, *(lines[2] for lines in key_lines)}
    found = {text for data in what_ray_keeps(cluster) for text in texts if text.encode() in data}
    assert found == {certificate}


def what_ray_keeps(cluster):
    """Its files, and the memory of its head and of each raylet, which has the object store."""
    yield from (path.read_bytes() for path in cluster.directory.rglob("*") if path.is_file())
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.name() in ("gcs_server", "raylet"):
                yield from memory_of(Path(f"/proc/{process.pid}"))


def memory_of(process):
    with (process / "mem").open("rb", buffering=0) as memory:
        for line in (process / "maps").read_text().splitlines():
            span, permissions = line.split()[:2]
            start, end = (int(each, 16) for each in span.split("-"))
            if permissions.startswith("rw"):
                with suppress(OSError):  # It has just been unmapped.
                    memory.seek(start)
                    yield memory.read(end - start)


def try_to_serve(island, environment):
    """What a new coordinator says when it gives up. It must leave its home a single host's."""
    with open_home() as stranger:
        flags = ("--cluster", HEAD, "--listen", "127.0.0.1:0")
        done = subprocess.run(
            island.command(*FIRECELL, "serve", *flags, cwd="/"),
            env=environment | {"FIRECELL_HOME": str(stranger.path)},
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert (done.returncode, stranger.home.is_coordinator()) == (1, False)
        return done.stderr.rpartition("firecell: ")[2]


def test_a_coordinator_needs_rays_token_and_a_node_has_only_one_coordinator(cluster):
    wrong = cluster.coordinator.environment | {"RAY_AUTH_TOKEN": "0" * 64}
    assert "InvalidAuthToken" in try_to_serve(cluster.island, wrong)
    assert (
        "running already"
        in cluster.coordinator.cli(
            "serve", "--cluster", HEAD, "--listen", "127.0.0.1:0", check=False
        ).stderr
    )
    with open_home() as second:
        second.environment |= cluster.ray_environment
        second.command = cluster.island.command(*FIRECELL, cwd="/")
        with serve(second, "--cluster", HEAD):
            assert (
                second.cli("cluster", "status").stderr.count("belongs to another coordinator") == 3
            )
    assert set(cluster.states().values()) == {"ready"}


def test_a_ray_with_no_authentication_is_refused(cluster):
    with (
        open_island() as island,
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as directory,
    ):
        settings = ray_environment(Path(directory)) | {"RAY_AUTH_MODE": "disabled"}
        head = RayHost(island, Path(directory), cluster.coordinator.environment | settings, None)
        head.start()
        try:
            assert "authentication disabled" in try_to_serve(
                island, cluster.coordinator.environment | settings
            )
        finally:
            head.kill()


def test_the_coordinator_has_every_nodes_audit_log_and_each_call_once(cluster, acme):
    def shown(*flags):
        return list(
            map(json.loads, cluster.coordinator.cli("audit", "--json", *flags).stdout.splitlines())
        )

    token = json.loads(cluster.coordinator.cli("token", "list", "--json").stdout)["tokens"][-1]
    who, machines = f"token:{token['id']}", cluster.one_on_each(acme)
    for machine in machines:
        acme.run(machine, "true")
    acme.names()
    assert acme.get("/v1/machines/missing").status_code == 404
    expected = Counter(
        [("list_machines", "ok", None), ("get_machine", "not_found", None)]
        + [
            (call, "ok", node.name)
            for call in ("create_isolated_machine", "exec")
            for node in cluster.nodes
        ]
    )

    def calls():
        records = shown("--who", who, "--event", "call")
        return Counter((each["operation"], each["outcome"], each.get("node")) for each in records)

    eventually(lambda: calls() == expected)
    verified = json.loads(cluster.coordinator.cli("audit", "verify", "--json").stdout)
    assert verified["nodes"].keys() >= {node.name for node in cluster.nodes}
    anchor = verified["nodes"][cluster.nodes[1].name]["hash"]
    cluster.coordinator.cli("audit", "verify", "--anchor", anchor)

    segment = min((cluster.coordinator.home.node_audits / cluster.nodes[1].name).glob("*.jsonl"))
    with segment.open("r+b") as file:
        file.seek(at := file.read().index(b"daemon_started"))
        file.write(b"D")
        file.flush()
        failed = cluster.coordinator.cli("audit", "verify", check=False)
        file.seek(at)
        file.write(b"d")
    assert (failed.returncode, cluster.nodes[1].name in failed.stdout) == (1, True)
