"""What the daemon does as a node of a cluster. Importing this registers it."""

import anyio
from anyio import to_thread

from sandbox_core.api import Result
from sandbox_core.api.saving import Forks
from sandbox_core.cluster import messages
from sandbox_core.cluster.node import reports
from sandbox_core.errors import FirecellError
from sandbox_core.machines.naming import Wanted
from sandbox_core.machines.offspring import start_guests
from sandbox_core.machines.registry import Birth
from sandbox_core.network.http import OutageError
from sandbox_core.operations.base import Call, operation
from sandbox_core.operations.reports import shown
from sandbox_core.operations.saving import parent_of_forks


@operation
async def join_cluster(call: Call, request: messages.JoinCluster) -> messages.Contact:
    call.caller.check_operator()
    return await call.daemon.node.join(request.front_certificate, request.ip_address)


@operation
async def sync(call: Call, request: messages.Sync) -> messages.Report:
    call.caller.check_operator()
    return await call.daemon.node.sync(request)


@operation
async def survey(call: Call, request: messages.Survey) -> messages.Surveyed:
    entries = call.daemon.registry.visible(call.tenant, call.caller)
    return messages.Surveyed(machines=[shown(call, entry, ()) for entry in entries])


@operation
async def read_audit(call: Call, request: messages.ReadAudit) -> messages.AuditPiece:
    call.caller.check_operator()
    return await to_thread.run_sync(reports.read_audit, call.daemon.services.auditor.log, request)


@operation
async def knock(call: Call, request: messages.Knock) -> Result:
    call.caller.check_operator()
    try:
        if (found := call.daemon.network.find_exposed(request.label)) is not None:
            await found[0].wake()
    except OutageError as error:
        return Result(notes=[str(error)])
    return Result()


@operation
async def pack(call: Call, request: messages.Pack) -> messages.Packed:
    call.caller.check_operator()
    node = call.daemon.node
    if request.kind == "snapshot":
        row = call.daemon.saved_states.get(call.tenant, None, request.name)
        await node.departures.offer_snapshot(request.ticket, row)
    else:
        entry, here = call.look_at(request.name), node.identity.name
        earlier = [n for n in node.arrivals.former_nodes.get(entry.machine.row.id, ()) if n != here]
        await node.departures.offer_machine(request.ticket, entry, [*earlier, here])
    return messages.Packed(
        was_running=node.departures.offers[request.ticket].parcel.cargo.was_running
    )


@operation
async def pack_forks(call: Call, request: messages.PackForks) -> Result:
    parent = await parent_of_forks(call, request.machine)
    await call.daemon.node.departures.offer_forks(request.ticket, parent)
    return Result()


@operation
async def fetch(call: Call, request: messages.Fetch) -> Result:
    call.caller.check_operator()
    node = call.daemon.node
    await node.arrivals.fetch(call, node.identity, request.source, request.ticket)
    return Result()


@operation
async def depart(call: Call, request: messages.Depart) -> Result:
    call.caller.check_operator()
    with anyio.CancelScope(shield=True):
        await call.daemon.node.departures.depart(request.ticket, request.node)
    return Result()


@operation
async def arrive(call: Call, request: messages.Arrive) -> messages.Arrival:
    call.caller.check_operator()
    with anyio.CancelScope(shield=True):
        has_arrived = await call.daemon.node.arrivals.arrive(request.ticket)
    return messages.Arrival(has_arrived=has_arrived)


@operation
async def start_forks(call: Call, request: messages.StartForks) -> Forks:
    daemon, grant, limits = call.daemon, call.caller.grant, await call.limits()
    if grant is None or not (fetched := daemon.node.arrivals.fetched.pop(request.ticket, None)):
        raise FirecellError("not_ready", "The host of the forks has restarted. Try again.")
    try:
        parent, (saved,) = fetched.cargo.machine, fetched.bundles
        assert parent is not None
        size = fetched.cargo.manifests()[0].size
        with daemon.registry.reserve(call.tenant, Wanted.granted(grant), size, limits) as names:
            guests = await start_guests(
                daemon.services, saved, names, call.progress, may_boot=False
            )
            birth = Birth.by_fork(parent, saved.name, fetched.jobs, call.caller.who)
            await daemon.registry.add(call.tenant, guests, birth, None)
    finally:
        await fetched.discard()
    return Forks(machines=names, parent=parent.name)


@operation
async def settle(call: Call, request: messages.Settle) -> Result:
    call.caller.check_operator()
    node = call.daemon.node
    with anyio.CancelScope(shield=True):
        await node.departures.settle(request.ticket, has_arrived=request.has_arrived)
        if fetched := node.arrivals.fetched.pop(request.ticket, None):
            await fetched.discard()
    return Result()
