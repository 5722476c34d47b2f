"""Real daemons on loopback, with the test for their coordinator. None of this needs Ray."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack

import anyio
import pytest

from sandbox_core.api import REQUESTS, Caller
from sandbox_core.api.jobs import Exec
from sandbox_core.api.machines import CreateMachine, ListMachines
from sandbox_core.api.reports import GetUsage
from sandbox_core.api.runs import CreateRun
from sandbox_core.api.saving import SaveSnapshot
from sandbox_core.cluster import messages
from sandbox_core.cluster.connection import ConnectRequest
from sandbox_core.cluster.coordinator.remote_node import NodeLostError, RemoteNode
from sandbox_core.cluster.identity import TlsIdentity
from sandbox_core.errors import FirecellError
from sandbox_core.network.authority import Authority
from sandbox_core.network.http import OutageError
from sandbox_core.rpc.client import SocketHost
from sandbox_core.system.addresses import Address
from tests.support.engines import BACKEND, STATE
from tests.support.homes import open_home
from tests.support.workloads import COUNTER

pytestmark = pytest.mark.anyio

SMALL = {"memory_mib": 256, "disk_gib": 1}


async def ask(sandbox, request):
    return await SocketHost(sandbox.home).call("local", request, caller=Caller(operator=True))


async def join(sandbox, coordinator):
    request = messages.JoinCluster(
        coordinator_certificate=coordinator.certificate, ip_address="127.0.0.1"
    )
    contact = await ask(sandbox, request)
    return RemoteNode(contact, coordinator.dialer(contact))


async def sync(node, configs=None, nodes=None, view=None):
    view = view or (nodes and messages.ClusterView(nodes=nodes))
    fields = {"whole": True, "machine_s_elsewhere": {}, "deleted": []}
    return await node.tell("local", messages.Sync(configs=configs or {}, view=view, **fields))


@pytest.fixture(scope="module")
def coordinator(tmp_path_factory):
    return TlsIdentity.open(tmp_path_factory.mktemp("coordinator"), "coordinator")


@pytest.fixture(scope="module")
def sandbox():
    with open_home() as sandbox:
        yield sandbox


@pytest.fixture
async def node(sandbox, coordinator):
    node = await join(sandbox, coordinator)
    yield node
    node.hang_up()


async def test_each_certificate_opens_only_what_its_role_may(node, coordinator, tmp_path):
    peer, stranger = (TlsIdentity.open(tmp_path / name, name) for name in ("peer", "stranger"))
    as_peer = messages.Contact(name=peer.name, address="127.0.0.1:1", certificate=peer.certificate)
    await sync(node, nodes=[node.contact, as_peer])

    async def refusal(identity, purpose):
        with pytest.raises(OutageError) as refused:
            await identity.dialer(node.contact).dial(ConnectRequest(purpose=purpose, key="unknown"))
        return str(refused.value)

    assert (await node.tell("local", ListMachines())).machines == []
    for identity, purpose in (
        (peer, "calls"),
        (peer, "port"),
        (coordinator, "service"),
        (peer, "transfer"),
    ):
        assert await refusal(identity, purpose) == "its node refused"
    for identity, purpose in ((coordinator, "port"), (peer, "service")):
        assert "has gone" in await refusal(identity, purpose)
    await sync(node, nodes=[node.contact])
    for identity in (stranger, peer):
        with pytest.raises(OSError):  # noqa: PT011 (an alert or a reset, by which comes first)
            await identity.dialer(node.contact).dial(ConnectRequest(purpose="service"))


async def test_a_node_refuses_a_coordinator_of_another_release(node):
    (await node.dialer.dial(ConnectRequest(purpose="calls"))).close()
    with pytest.raises(OutageError, match="another release"):
        await node.dialer.dial(ConnectRequest(purpose="calls", version=1))


async def test_only_the_operator_sends_what_is_meant_for_a_node(sandbox, node):
    request = messages.ReadAudit(segment="", offset_bytes=0, tail=b"")
    assert not (await ask(sandbox, request)).has_diverged
    with pytest.raises(FirecellError, match="Only the operator"):
        await SocketHost(sandbox.home).call("local", request)


async def test_a_node_takes_no_run(sandbox, node):
    with pytest.raises(FirecellError, match="does not take runs"):
        await ask(sandbox, CreateRun(forwards=[5432]))


async def test_a_node_answers_each_of_its_requests_about_what_it_does_not_have(node):
    tried = {messages.JoinCluster, messages.Sync, messages.ReadAudit}  # By the tests above.

    async def tell(request):
        tried.add(type(request))
        return await node.tell("local", request)

    await sync(node, nodes=[node.contact])
    for request, why in (
        (messages.OfferTransfer(ticket="t", kind="machine", name="absent"), "absent"),
        (messages.OfferTransfer(ticket="t", kind="snapshot", name="absent"), "absent"),
        (messages.OfferForks(ticket="t", machine="absent"), "absent"),
        (messages.FetchTransfer(ticket="t", source=node.contact), "could not be copied"),
        (messages.StartForks(ticket="t"), "has restarted"),
        (messages.HandOver(ticket="t", node="other"), "has expired"),
    ):
        with pytest.raises(FirecellError, match=why):
            await tell(request)
    assert not (await tell(messages.CommitTransfer(ticket="t"))).is_committed
    for request in (messages.EndTransfer(ticket="t"), messages.WakePort(label="absent")):
        assert (await tell(request)).notes == []
    assert tried == {each for each in REQUESTS.values() if each.__module__ == messages.__name__}


async def test_a_coordinator_calls_no_node_that_shows_another_certificate(
    node, coordinator, tmp_path
):
    expected = node.contact.model_copy(
        update={"certificate": TlsIdentity.open(tmp_path, "other").certificate}
    )
    with pytest.raises(NodeLostError) as lost:
        await RemoteNode(expected, coordinator.dialer(expected)).tell("local", ListMachines())
    assert (lost.value.was_sent, "CERTIFICATE_VERIFY_FAILED" in lost.value.cause) == (False, True)


async def test_a_burst_of_calls_gets_through_beside_strangers_who_say_nothing(node):
    answers = []

    async def call(number):
        answers.append((number, (await node.tell(f"t{number % 5}", GetUsage())).tenant))

    with ExitStack() as strangers:
        for _ in range(100):
            strangers.enter_context(socket.create_connection(Address.parse(node.contact.address)))
        async with anyio.create_task_group() as tasks:
            for number in range(300):
                tasks.start_soon(call, number)
    assert sorted(answers) == [(number, f"t{number % 5}") for number in range(300)]


async def test_a_node_keeps_the_addresses_that_no_guest_may_reach_until_it_is_told_others(
    sandbox, node
):
    async def stored_after(addresses):
        view = messages.ClusterView(ip_addresses=addresses)
        await sync(node, view=view)
        return json.loads((sandbox.home.node / "membership.json").read_text())["view"][
            "ip_addresses"
        ]

    assert await stored_after(["192.0.2.1"]) == ["192.0.2.1"]
    assert await stored_after([]) == ["192.0.2.1"]
    assert await stored_after(["192.0.2.2"]) == ["192.0.2.2"]


async def test_a_policy_that_a_node_cannot_use_leaves_its_tenant_with_none(node, tmp_path):
    async def limits_under(policy):
        configs = messages.TenantConfig(policy=policy, authority=(tmp_path / "ca").read_bytes())
        report = await sync(node, {"acme": configs})
        return report.refused_tenants, (await node.tell("acme", ListMachines())).limits.get(
            "machines"
        )

    Authority.open(tmp_path / "ca")
    assert await limits_under(b"[limits]\nmachines = 7") == ([], 7)
    assert await limits_under(b"[limits]\nmachines = 1\na_later_limit = 1") == (["acme"], None)
    assert await limits_under(b"[limits]\nmachines = 2") == ([], 2)
    # It is for the coordinator to judge whether a file has lost its end.
    assert await limits_under(b'extends = "locked"\nlimits.machines = 3') == ([], 3)
    assert await limits_under(b'extends = "locked"\n') == ([], 50)


async def test_a_node_listens_again_after_a_restart_and_only_for_its_own_coordinator(
    sandbox, node, tmp_path
):
    await node.tell("local", ListMachines())
    sandbox.kill_daemon()
    with pytest.raises(NodeLostError):
        await node.tell("local", ListMachines())
    with pytest.raises(FirecellError, match="another coordinator"):
        await join(sandbox, TlsIdentity.open(tmp_path, "coordinator"))
    await node.tell("local", ListMachines())


@pytest.mark.slow
async def test_a_snapshot_is_refused_if_it_is_damaged_or_would_not_load(
    home, sandbox, node, coordinator
):
    await ask(home, CreateMachine(name="source", **SMALL))
    await ask(home, SaveSnapshot(machine="source", name="seed"))
    with pytest.raises(FirecellError, match=r"policy\.toml"):
        await join(home, coordinator)
    home.home.policy("local").unlink()
    with pytest.raises(FirecellError, match=r"last-good-policies/local\.toml"):
        await join(home, coordinator)
    (home.home.last_good_policies / "local.toml").unlink()
    source = await join(home, coordinator)
    for each in (source, node):
        await sync(each, nodes=[source.contact, node.contact])
    ((bundle,),) = home.query("SELECT bundle FROM saved_states")
    state = home.home.bundles / bundle / STATE
    state.chmod(0o600)

    async def send(ticket, meanwhile=lambda: None):
        await source.tell(
            "local", messages.OfferTransfer(ticket=ticket, kind="snapshot", name="seed")
        )
        meanwhile()
        await node.tell("local", messages.FetchTransfer(ticket=ticket, source=source.contact))
        return (await node.tell("local", messages.CommitTransfer(ticket=ticket))).is_committed

    with ExitStack() as stack:
        stack.callback(source.hang_up)
        whole = state.read_bytes()
        with pytest.raises(FirecellError, match="not what had been sent"):
            await send("damaged", lambda: state.write_bytes(whole[:-1] + b"?"))
        assert not (
            await node.tell("local", messages.CommitTransfer(ticket="damaged"))
        ).is_committed
        assert list(sandbox.home.bundles.glob("*")) == []
        state.write_bytes(whole)

        rename = "UPDATE saved_states SET manifest = replace(manifest, ?, ?)"
        for old, new in ((BACKEND, "firecracker"), ("firecracker", BACKEND)):
            home.cli("daemon", "stop")
            home.query(rename, old, new)
            home.cli("daemon", "start")
            if new == "firecracker":
                with pytest.raises(FirecellError, match="VMMs differ"):
                    await send("unfit")
        assert await send("whole")
    await ask(sandbox, CreateMachine(name="copy", from_snapshot="seed"))
    assert (await ask(sandbox, Exec(machine="copy", command="hostname"))).stdout == "copy\n"


@pytest.mark.slow
@pytest.mark.lane
async def test_a_machine_moves_with_its_processes(coordinator):
    with open_home() as one, open_home() as other, ExitStack() as stack:
        source, target = [await join(each, coordinator) for each in (one, other)]
        for each in (source, target):
            stack.callback(each.hang_up)
            await sync(each, nodes=[source.contact, target.contact])
        await ask(one, CreateMachine(name="mover", **SMALL))
        await ask(one, Exec(machine="mover", command=COUNTER))
        count = Exec(machine="mover", command="echo 1 > ask; read a < answer; echo $a")
        secret, _ = (await ask(one, count)).stdout.split()
        for each, step in (
            (source, messages.OfferTransfer(ticket="t", kind="machine", name="mover")),
            (target, messages.FetchTransfer(ticket="t", source=source.contact)),
            (source, messages.HandOver(ticket="t", node=target.name)),
            (target, messages.CommitTransfer(ticket="t")),
            (source, messages.EndTransfer(ticket="t", is_committed=True)),
        ):
            await each.tell("local", step)
        assert (await ask(other, count)).stdout.split() == [secret, "2"]
        assert (one.vmms(), one.stray_bundles()) == ([], set())


def test_nothing_but_its_driver_imports_ray():
    program = """
import importlib, pkgutil, sys
sys.modules["ray"] = None  # With which importing it fails.
for package in map(importlib.import_module, ("mcp_server", "sandbox_core.cluster")):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        try:
            module.name.endswith("__main__") or importlib.import_module(module.name)
        except ImportError:
            print(module.name)
import sandbox_core.daemon.startup
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == ["sandbox_core.cluster.coordinator.ray_driver"]


def test_a_host_tells_of_its_public_addresses_on_every_interface():
    program = """
from pyroute2 import IPRoute
from sandbox_core.cluster.coordinator.join_actor import public_addresses
with IPRoute(groups=0) as links:
    links.link("set", index=1, state="up")
    for address in ("11.0.0.7", "10.0.0.7"):
        links.addr("add", index=1, address=address, prefixlen=32)
print(*public_addresses())
"""
    in_a_namespace = ["unshare", "--map-root-user", "--net", sys.executable, "-c", program]
    assert subprocess.check_output(in_a_namespace, text=True).split() == ["11.0.0.7"]
