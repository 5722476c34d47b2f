"""What the daemon does as a node of a cluster. `Node.serving` has checked who is calling."""

import anyio
from anyio import to_thread

from sandbox_core.api import Result
from sandbox_core.api.saving import Forks
from sandbox_core.audit.auditor import Auditor
from sandbox_core.cluster import messages
from sandbox_core.cluster.node import reports
from sandbox_core.cluster.node.node import Node
from sandbox_core.cluster.node.receiver import TransferReceiver
from sandbox_core.cluster.node.sender import TransferSender
from sandbox_core.cluster.node.tenant_configs import ReceivedConfigs
from sandbox_core.daemon.call import Call, Handlers
from sandbox_core.daemon.handlers.saving import parent_of_forks
from sandbox_core.errors import FirecellError
from sandbox_core.machines.host_network import HostNetwork
from sandbox_core.machines.naming import Wanted
from sandbox_core.machines.provisioning.provisioner import Provisioner
from sandbox_core.machines.registry import Birth, Registry
from sandbox_core.machines.saved_states import SavedStates
from sandbox_core.network.http import OutageError
from sandbox_core.tenants.meter import Meter

handlers = Handlers()


@handlers.add
async def join_cluster(call: Call, request: messages.JoinCluster, node: Node) -> messages.Contact:
    return await node.join(request.coordinator_certificate, request.ip_address)


@handlers.add
async def sync(
    call: Call,
    request: messages.Sync,
    node: Node,
    states: SavedStates,
    configs: ReceivedConfigs,
    meter: Meter,
    sync_reports: reports.SyncReports,
) -> messages.SyncReport:
    async with node.changing:
        node.check_member()
        # First, since the rest may need the room.
        for row in [row for row in states.rows() if row.bundle in request.deleted]:
            await states.remove(row)
        refused = [t for t, each in request.configs.items() if not await configs.accept(t, each)]
        if request.view is not None:
            await node.take_view(request.view)
        meter.machine_s_elsewhere = request.machine_s_elsewhere
        return await sync_reports.next(node.claims, refused, whole=request.whole)


@handlers.add
async def read_audit(
    call: Call, request: messages.ReadAudit, auditor: Auditor
) -> messages.AuditPiece:
    return await to_thread.run_sync(reports.read_audit, auditor.log, request)


@handlers.add
async def wake_port(call: Call, request: messages.WakePort, network: HostNetwork) -> Result:
    try:
        if (found := network.find_exposed(request.label)) is not None:
            await found[0].wake()
    except OutageError as error:
        return Result(notes=[str(error)])
    return Result()


@handlers.add
async def offer_transfer(
    call: Call,
    request: messages.OfferTransfer,
    node: Node,
    sender: TransferSender,
    receiver: TransferReceiver,
    states: SavedStates,
) -> messages.Offered:
    if request.kind == "snapshot":
        row = states.get(call.tenant, None, request.name)
        await sender.offer_snapshot(request.ticket, row)
    else:
        machine, here = call.look_at(request.name), node.identity.name
        earlier = [n for n in receiver.former_nodes.get(machine.row.id, ()) if n != here]
        await sender.offer_machine(request.ticket, machine, [*earlier, here])
    return messages.Offered(was_running=sender.offers[request.ticket].header.rows.was_running)


@handlers.add
async def offer_forks(call: Call, request: messages.OfferForks, sender: TransferSender) -> Result:
    parent = await parent_of_forks(call, request.machine)
    await sender.offer_forks(request.ticket, parent)
    return Result()


@handlers.add
async def fetch_transfer(
    call: Call, request: messages.FetchTransfer, node: Node, receiver: TransferReceiver
) -> Result:
    await receiver.fetch(call.tenant, call.progress, node.identity, request.source, request.ticket)
    return Result()


@handlers.add
async def hand_over(call: Call, request: messages.HandOver, sender: TransferSender) -> Result:
    with anyio.CancelScope(shield=True):
        await sender.hand_over(request.ticket, request.node)
    return Result()


@handlers.add
async def commit_transfer(
    call: Call, request: messages.CommitTransfer, receiver: TransferReceiver
) -> messages.Committed:
    with anyio.CancelScope(shield=True):
        is_committed = await receiver.commit(request.ticket)
    return messages.Committed(is_committed=is_committed)


@handlers.add
async def start_forks(
    call: Call,
    request: messages.StartForks,
    receiver: TransferReceiver,
    registry: Registry,
    provisioner: Provisioner,
) -> Forks:
    grant, limits = call.caller.grant, await call.limits()
    if grant is None or not (fetched := receiver.fetched.pop(request.ticket, None)):
        raise FirecellError("not_ready", "The host of the forks has restarted. Try again.")
    try:
        parent, (saved,) = fetched.rows.machine, fetched.bundles
        assert parent is not None
        size = fetched.rows.manifests()[0].size
        with registry.reserve(call.tenant, Wanted.granted(grant), size, limits) as names:
            guests = await provisioner.guests_from(saved, names, call.progress)
            birth = Birth.by_fork(parent, saved.name, fetched.jobs, call.caller.who)
            await registry.add(call.tenant, guests, birth, None)
    finally:
        await fetched.discard()
    return Forks(machines=names, parent=parent.name)


@handlers.add
async def end_transfer(
    call: Call, request: messages.EndTransfer, sender: TransferSender, receiver: TransferReceiver
) -> Result:
    with anyio.CancelScope(shield=True):
        await sender.end(request.ticket, is_committed=request.is_committed)
        await receiver.discard(request.ticket)
    return Result()
