"""Checkpoints and snapshots. A snapshot counts once, however many nodes have a copy."""

import time
from dataclasses import replace
from typing import cast

from policies.limits import Refusal
from sandbox_core.api import Request, Result
from sandbox_core.api import saving as api
from sandbox_core.cluster.coordinator import records
from sandbox_core.cluster.coordinator.call import CoordinatorCall, handlers
from sandbox_core.cluster.coordinator.claims import Claim
from sandbox_core.cluster.coordinator.directory import Placed
from sandbox_core.cluster.coordinator.handlers.forwarding import forward
from sandbox_core.cluster.coordinator.remote_node import AS_COORDINATOR, refresh_all
from sandbox_core.daemon.handlers.saving import snapshot_info
from sandbox_core.machines.refusals import saved_state_exists
from sandbox_core.store import Store


@handlers.add
async def save(
    call: CoordinatorCall, request: api.Checkpoint | api.SaveSnapshot, store: Store
) -> Result:
    is_snapshot = isinstance(request, api.SaveSnapshot)

    async def attempt(placed: Placed) -> Result:
        node, limits = placed.node, await call.limits()
        key = ("" if is_snapshot else placed.machine.id, request.name)
        saved = call.directory.saved_states(call.tenant)
        keys = {*saved, *filter(None, (c.saved_state for c in call.claims.of(call.tenant)))}
        if is_snapshot:
            call.caller.check_whole_tenant("save a snapshot")
        if key in keys:
            raise saved_state_exists("snapshot" if is_snapshot else "checkpoint", request.name)
        limits.check_saved(count=len(keys) + 1, size_bytes=0)  # Only its node can tell its size.
        elsewhere_bytes = sum(size for size, nodes in saved.values() if node not in nodes)
        claim = Claim(tenant=call.tenant, node=node.name, saved_state=key)
        result = await call.send_claimed(
            node, cast(Request[Result], request), claim, elsewhere_bytes
        )
        try:  # Again, since other nodes may have saved meanwhile.
            sizes = [size for size, _ in call.directory.saved_states(call.tenant).values()]
            limits.check_saved(count=0, size_bytes=sum(sizes))
        except Refusal:
            machine = None if is_snapshot else request.machine
            undoing = replace(call, caller=AS_COORDINATOR)
            await delete_saved_state(
                undoing, api.DeleteSavedState(name=request.name, machine=machine), store
            )
            call.is_on_record = False
            raise
        return result

    return await call.on_machine(request.machine, attempt)


@handlers.add
async def delete_saved_state(
    call: CoordinatorCall, request: api.DeleteSavedState, store: Store
) -> Result:
    if request.machine is not None:
        return await forward(call, request)
    call.caller.check_whole_tenant("delete a snapshot")
    now = time.time()
    row, nodes = call.directory.snapshot(call.tenant, request.name)
    # Each node removes its copy at its next sync, however long it is away.
    await store.run(records.add_deleted_snapshot, row.bundle, now)
    call.directory.deleted_snapshots[row.bundle] = now
    await store.flush()
    await refresh_all(node for node in nodes if node.is_reachable)
    return api.SavedResult(name=request.name)


@handlers.add
async def list_snapshots(call: CoordinatorCall, request: api.ListSnapshots) -> api.SnapshotList:
    call.caller.check_whole_tenant("list snapshots")
    snapshots = call.directory.snapshots(call.tenant)
    return api.SnapshotList(snapshots=[snapshot_info(each.row) for each in snapshots])
