"""Forks, checkpoints, snapshots and suspending."""

import itertools
import json
import time
from collections.abc import Iterator
from datetime import UTC, datetime

from anyio import to_thread

from policies.names import MAX_NAME_CHARS
from sandbox_core.api import saving as api
from sandbox_core.errors import FirecellError
from sandbox_core.machines import transitions
from sandbox_core.machines.guests import remove_bundle
from sandbox_core.machines.offspring import start_guests
from sandbox_core.machines.registry import Birth, Entry, Retry
from sandbox_core.operations.base import Call, operation
from sandbox_core.store.tables import SavedRow, dump_jobs, load_jobs, put_jobs
from sandbox_core.vmm.bundle import Manifest


@operation
async def fork(call: Call, request: api.Fork) -> api.Forks:
    retry = Retry.of(request.request_id, request, call.caller)
    async with call.daemon.registry.made_before(call.tenant, retry) as earlier:
        children = earlier or await _fork(call, request, retry)
    return api.Forks(machines=[child.machine.name for child in children], parent=request.machine)


async def _fork(call: Call, request: api.Fork, retry: Retry | None) -> list[Entry]:
    parent, services = await call.use(request.machine), call.daemon.services
    limits = await call.limits()
    limits.check_size(**parent.machine.manifest.size.model_dump())
    if parent.machine.persistent:
        limits.check_persistent()
    wanted = _names(request)
    with call.daemon.registry.reserve(
        call.tenant, wanted, request.count, parent.size, limits, exact=bool(request.name)
    ) as names:
        with parent.jobs.copying():
            async with parent.machine.locked():
                await parent.machine.awake_guest()
                await transitions.require_installed_vmm(services, parent.machine)
                saved = await transitions.save(
                    services, parent.machine, parent.marks(), durable=False
                )
                jobs = parent.jobs.rows(saved.jobs)
        try:
            guests = await start_guests(
                services, saved.bundle, names, call.progress, may_boot=False
            )
        finally:
            await remove_bundle(saved.bundle)
        birth = Birth(
            parent.machine.row.expires_at,
            saved.bundle.name,
            jobs,
            parent.link.reach,
            call.caller.who,
            parent.link,
        )
        return await call.daemon.registry.add(call.tenant, guests, birth, retry)


def _names(request: api.Fork) -> Iterator[str]:
    if request.name and request.count == 1:
        return iter([request.name])
    room = MAX_NAME_CHARS - len("-9999")
    if request.name and len(request.name) > room:
        raise FirecellError(
            "invalid_argument", f"For several copies, keep `name` to {room} characters."
        )
    stem = request.name or request.machine[: room - len("-fork")].rstrip("-") + "-fork"
    return (f"{stem}-{number}" for number in itertools.count(1))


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
            # It will be at least this large. Refusing now spares the copy.
            least_bytes = await to_thread.run_sync(entry.machine.bundle.saved_bytes)
            states.check_room(call.tenant, machine_id, name, limits, least_bytes)
            saved = await transitions.save(
                call.daemon.services, entry.machine, entry.marks(), durable=True
            )
            try:
                row = SavedRow(
                    bundle=saved.bundle.name,
                    tenant=call.tenant,
                    machine_id=machine_id,
                    name=name,
                    manifest=entry.machine.row.manifest,
                    jobs=dump_jobs(entry.jobs.rows(saved.jobs)),
                    size_bytes=await to_thread.run_sync(saved.bundle.saved_bytes),
                    created_at=time.time(),
                    egress_ceiling=json.dumps(entry.link.reach.ceiling),
                )
                await states.publish(row, limits)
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
    snapshots = []
    for row in call.daemon.saved_states.of(call.tenant, None):
        manifest = Manifest.model_validate_json(row.manifest)
        snapshots.append(
            api.SnapshotInfo(
                name=row.name,
                image=manifest.image,
                **manifest.size.model_dump(),
                size_bytes=row.size_bytes,
                created_at=datetime.fromtimestamp(int(row.created_at), UTC),
            )
        )
    return api.SnapshotList(snapshots=snapshots)
