"""Forks, checkpoints, snapshots and suspending."""

import json
import time
from datetime import UTC, datetime

from anyio import to_thread

from sandbox_core.api import saving as api
from sandbox_core.machines import transitions
from sandbox_core.machines.guests import remove_bundle
from sandbox_core.machines.naming import Wanted
from sandbox_core.machines.offspring import start_guests
from sandbox_core.machines.registry import Birth, Entry, Retry
from sandbox_core.machines.services import Services
from sandbox_core.operations.base import Call, operation
from sandbox_core.store.tables import JobRow, SavedRow, dump_jobs, load_jobs, put_jobs
from sandbox_core.vmm.bundle import Bundle, Manifest


@operation
async def fork(call: Call, request: api.Fork) -> api.Forks:
    retry = Retry.of(request.request_id, request, call.caller)
    async with call.daemon.registry.made_before(call.tenant, retry) as earlier:
        children = earlier or await _fork(call, request, retry)
    return api.Forks(machines=[child.machine.name for child in children], parent=request.machine)


async def _fork(call: Call, request: api.Fork, retry: Retry | None) -> list[Entry]:
    parent, services = await parent_of_forks(call, request.machine), call.daemon.services
    wanted, limits = Wanted.of(request, call.caller), await call.limits()
    with call.daemon.registry.reserve(call.tenant, wanted, parent.size, limits) as names:
        saved, jobs = await save_for_forks(services, parent)
        try:
            guests = await start_guests(services, saved, names, call.progress, may_boot=False)
        finally:
            await remove_bundle(saved)
        birth = Birth.by_fork(parent.latest_row(), saved.name, jobs, call.caller.who)
        birth = birth._replace(stand_ins=parent.link.gateway.stand_ins)
        return await call.daemon.registry.add(call.tenant, guests, birth, retry)


async def parent_of_forks(call: Call, machine: str) -> Entry:
    parent, limits = await call.use(machine), await call.limits()
    limits.check_size(**parent.size.model_dump())
    if parent.machine.persistent:
        limits.check_persistent()
    return parent


async def save_for_forks(services: Services, parent: Entry) -> tuple[Bundle, list[JobRow]]:
    """A bundle, which the caller owns, and the jobs that run in it."""
    with parent.jobs.copying():
        async with parent.machine.locked():
            await parent.machine.awake_guest()
            await transitions.require_installed_vmm(services, parent.machine)
            saved = await transitions.save(services, parent.machine, parent.marks(), durable=False)
            return saved.bundle, parent.jobs.rows(saved.jobs)


@operation
async def checkpoint(call: Call, request: api.Checkpoint) -> api.CheckpointResult:
    entry = await call.use(request.machine)
    await _save(call, entry, entry.machine.row.id, request.name)
    return api.CheckpointResult(machine=request.machine, name=request.name)


@operation
async def save_snapshot(call: Call, request: api.SaveSnapshot) -> api.SavedResult:
    entry = await call.use(request.machine)
    call.caller.check_whole_tenant("save a snapshot")
    await _save(call, entry, None, request.name)
    return api.SavedResult(name=request.name)


async def _save(call: Call, entry: Entry, machine_id: str | None, name: str) -> None:
    states, limits = call.daemon.saved_states, await call.limits()
    with entry.jobs.copying():
        async with entry.machine.locked():
            row = SavedRow(
                bundle="",
                tenant=call.tenant,
                machine_id=machine_id,
                name=name,
                manifest="",
                jobs="",
                # It will be at least this large. Refusing now spares the copy.
                size_bytes=await to_thread.run_sync(entry.machine.bundle.saved_bytes),
                created_at=0,
                egress_ceiling=json.dumps(entry.link.reach.ceiling),
            )
            states.check_room(row, limits, call.caller.grant)
            saved = await transitions.save(
                call.daemon.services, entry.machine, entry.marks(), durable=True
            )
            try:
                row = row._replace(
                    bundle=saved.bundle.name,
                    manifest=entry.machine.row.manifest,
                    jobs=dump_jobs(entry.jobs.rows(saved.jobs)),
                    size_bytes=await to_thread.run_sync(saved.bundle.saved_bytes),
                    created_at=time.time(),
                )
                await states.publish(row, limits, call.caller.grant)
            except BaseException:
                await remove_bundle(saved.bundle)
                raise


@operation
async def restore_checkpoint(call: Call, request: api.RestoreCheckpoint) -> api.CheckpointResult:
    entry, states = await call.use(request.machine), call.daemon.saved_states
    with entry.jobs.outside_rollback():
        async with entry.machine.locked():
            row = states.get(call.tenant, entry.machine.row.id, request.name)
            jobs = load_jobs(row.jobs)
            entry.jobs.end_loans()
            await transitions.go_back(
                call.daemon.services,
                entry.machine,
                states.bundle(row),
                also=lambda db: put_jobs(db, entry.machine.row.id, jobs),
            )
            entry.jobs.on_going_back()
        await entry.jobs.take_on(jobs)
    return api.CheckpointResult(
        machine=request.machine, name=request.name, notes=[transitions.NETWORK_NOTE]
    )


@operation
async def delete_saved_state(call: Call, request: api.DeleteSavedState) -> api.SavedResult:
    states = call.daemon.saved_states
    if request.machine is None:
        call.caller.check_whole_tenant("delete a snapshot")
        await states.remove(states.get(call.tenant, None, request.name))
    else:
        machine = call.find(request.machine).machine
        async with machine.locked():
            await states.remove(states.get(call.tenant, machine.row.id, request.name))
    return api.SavedResult(name=request.name)


@operation
async def suspend_machine(call: Call, request: api.SuspendMachine) -> api.Suspended:
    entry = call.find(request.machine)
    async with entry.machine.locked():
        if request.hibernate:
            await transitions.hibernate(call.daemon.services, entry.machine, entry.marks())
        else:
            await transitions.pause(entry.machine)
        return api.Suspended(machine=request.machine, state=entry.machine.state)


@operation
async def resume_machine(call: Call, request: api.ResumeMachine) -> api.Suspended:
    machine = (await call.use(request.machine)).machine
    await machine.wake()
    return api.Suspended(machine=request.machine, state=machine.state)


@operation
async def list_snapshots(call: Call, request: api.ListSnapshots) -> api.SnapshotList:
    call.caller.check_whole_tenant("list snapshots")
    rows = call.daemon.saved_states.of(call.tenant, None)
    return api.SnapshotList(snapshots=list(map(snapshot_info, rows)))


def snapshot_info(row: SavedRow) -> api.SnapshotInfo:
    manifest = Manifest.model_validate_json(row.manifest)
    return api.SnapshotInfo(
        name=row.name,
        image=manifest.image,
        **manifest.size.model_dump(),
        size_bytes=row.size_bytes,
        created_at=datetime.fromtimestamp(int(row.created_at), UTC),
    )
