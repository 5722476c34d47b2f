"""Forks, checkpoints, snapshots and suspending."""

import json
import time
from contextlib import ExitStack
from datetime import UTC, datetime

from sandbox_core.api import saving as api
from sandbox_core.api.base import Rank
from sandbox_core.daemon.call import Call, handlers
from sandbox_core.daemon.handlers.outputs import Outputs
from sandbox_core.engines.bundle import Manifest
from sandbox_core.engines.guests import remove_bundle
from sandbox_core.errors import policy_denied
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.naming import Wanted
from sandbox_core.machines.provisioning.provisioner import Provisioner
from sandbox_core.machines.registry import Birth, Registry, Retry
from sandbox_core.machines.saved_states import SavedStates
from sandbox_core.machines.saver import NETWORK_NOTE
from sandbox_core.store.tables import SavedRow, dump_jobs, load_jobs, put_jobs


@handlers.add
async def fork(
    call: Call, request: api.Fork, registry: Registry, provisioner: Provisioner
) -> api.Forks:
    retry = Retry.of(request.request_id, request, call.caller)
    async with registry.made_before(call.tenant, retry) as children:
        if not children:
            parent = await parent_of_forks(call, request.machine)
            wanted, limits = Wanted.of(request, call.caller), await call.limits()
            with registry.reserve(call.tenant, wanted, parent.size, limits) as names:
                saved, jobs = await parent.save_for_forks()
                try:
                    guests = await provisioner.guests_from(saved, names, call.progress)
                finally:
                    await remove_bundle(saved)
                birth = Birth.by_fork(parent.latest_row(), saved.name, jobs, call.caller.who)
                birth = birth._replace(
                    fake_ips=parent.network.gateway.fake_ips, by_operator=call.caller.operator
                )
                children = await registry.add(call.tenant, guests, birth, retry)
    return api.Forks(machines=[child.row.name for child in children], parent=request.machine)


async def parent_of_forks(call: Call, name: str) -> Machine:
    parent, limits = await call.use(name), await call.limits()
    limits.check_size(**parent.size.model_dump())
    if parent.lifecycle.is_persistent:
        limits.check_persistent()
    return parent


@handlers.add
async def checkpoint(
    call: Call, request: api.Checkpoint, states: SavedStates
) -> api.CheckpointResult:
    machine = await call.use(request.machine)
    await _save(call, machine, states, machine.row.id, request.name)
    return api.CheckpointResult(machine=request.machine, name=request.name)


@handlers.add
async def save_snapshot(
    call: Call, request: api.SaveSnapshot, states: SavedStates
) -> api.SavedResult:
    machine = await call.use(request.machine)
    call.caller.check_whole_tenant("save a snapshot")
    await _save(call, machine, states, None, request.name)
    return api.SavedResult(name=request.name)


async def _save(
    call: Call, machine: Machine, states: SavedStates, machine_id: str | None, name: str
) -> None:
    limits = await call.limits()
    with machine.jobs.copying():
        async with machine.supervisor.locked():
            row = SavedRow(
                bundle="",
                tenant=call.tenant,
                machine_id=machine_id,
                name=name,
                manifest="",
                jobs="",
                size_bytes=0,
                created_at=0,
                egress_ceiling=json.dumps(machine.network.permissions.ceiling),
                env=machine.row.env,
            )
            states.check_room(row, limits, call.caller.grant)
            saved, jobs = await machine.saver.save(durable=True)
            try:
                row = row._replace(
                    bundle=saved.name,
                    manifest=machine.row.manifest,
                    jobs=dump_jobs(machine.jobs.rows(jobs)),
                    created_at=time.time(),
                )
                await states.publish(row, limits, call.caller.grant)
            except BaseException:
                await remove_bundle(saved)
                raise


@handlers.add
async def restore_checkpoint(
    call: Call, request: api.RestoreCheckpoint, states: SavedStates
) -> api.CheckpointResult:
    machine = await call.use(request.machine)
    with machine.jobs.outside_rollback(), ExitStack() as stack:
        async with machine.supervisor.locked():
            row = states.get(call.tenant, machine.row.id, request.name)
            jobs = load_jobs(row.jobs)
            machine.jobs.revoke_credentials({job.name for job in jobs if not job.left_running})
            stack.enter_context(machine.network.gateway.leases.catching_up())
            await machine.saver.go_back(
                states.bundle(row), lambda db: put_jobs(db, machine.row.id, jobs)
            )
            machine.jobs.on_going_back()
        await machine.jobs.take_on(jobs, by_operator=call.caller.operator)
    return api.CheckpointResult(machine=request.machine, name=request.name, notes=[NETWORK_NOTE])


@handlers.add
async def delete_saved_state(
    call: Call, request: api.DeleteSavedState, states: SavedStates
) -> api.SavedResult:
    if request.machine is None:
        call.caller.check_whole_tenant("delete a snapshot")
        await states.remove(states.get(call.tenant, None, request.name))
    else:
        machine = call.find(request.machine)
        async with machine.supervisor.locked():
            await states.remove(states.get(call.tenant, machine.row.id, request.name))
    return api.SavedResult(name=request.name)


@handlers.add
async def suspend_machine(call: Call, request: api.SuspendMachine) -> api.Suspended:
    machine = call.find(request.machine)
    async with machine.supervisor.locked():
        await (machine.saver.hibernate() if request.hibernate else machine.supervisor.pause())
        return api.Suspended(machine=request.machine, state=machine.lifecycle.shown_state)


@handlers.add
async def pause_machine(call: Call, request: api.PauseMachine, outputs: Outputs) -> api.Suspended:
    if call.caller.rank is Rank.TOOL:
        raise policy_denied("Only a person can pause a machine for good. Use suspend_machine.")
    machine = call.find(request.machine)
    await outputs.keep_for_a_pause(machine)
    async with machine.supervisor.locked():
        await machine.supervisor.pause_until_resumed(max(call.caller.rank, machine.row.pause_rank))
        machine.lifecycle.trail.record("machine_paused", who=call.caller.who, reason="asked")
        return api.Suspended(machine=request.machine, state=machine.lifecycle.shown_state)


@handlers.add
async def resume_machine(call: Call, request: api.ResumeMachine) -> api.Suspended:
    machine = call.find(request.machine)
    async with machine.supervisor.locked():
        if call.find(request.machine).row.pause_rank:  # Again, since it may have risen meanwhile.
            await machine.lifecycle.set_pause_rank(0)
            machine.lifecycle.trail.record("machine_resumed", who=call.caller.who)
    await call.use(request.machine)
    await machine.supervisor.wake()
    return api.Suspended(machine=request.machine, state=machine.lifecycle.shown_state)


@handlers.add
async def list_snapshots(
    call: Call, request: api.ListSnapshots, states: SavedStates
) -> api.SnapshotList:
    call.caller.check_whole_tenant("list snapshots")
    return api.SnapshotList(snapshots=list(map(snapshot_info, states.of(call.tenant, None))))


def snapshot_info(row: SavedRow) -> api.SnapshotInfo:
    manifest = Manifest.model_validate_json(row.manifest)
    return api.SnapshotInfo(
        name=row.name,
        image=manifest.image,
        **manifest.size.model_dump(),
        size_bytes=row.size_bytes,
        created_at=datetime.fromtimestamp(int(row.created_at), UTC),
    )
