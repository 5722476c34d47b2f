"""Making, listing and ending machines."""

import secrets
import time

from policies.limits import Limits
from sandbox_core.api import machines as api
from sandbox_core.api.daemon import DaemonStatus, GetStatus
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.protocol import ORIGIN
from sandbox_core.images import base
from sandbox_core.machines.guests import Guest
from sandbox_core.machines.offspring import start_guests
from sandbox_core.machines.registry import Birth, Entry, Retry
from sandbox_core.operations.base import Call, operation
from sandbox_core.store.tables import SavedRow, load_jobs
from sandbox_core.vmm.bundle import Manifest, Size
from sandbox_core.vmm.vmm import BOUNDARIES


@operation
async def create_isolated_machine(call: Call, request: api.CreateMachine) -> api.MachineInfo:
    retry = Retry.of(request.request_id, request)
    async with call.daemon.registry.made_before(call.tenant, retry) as earlier:
        (entry,) = earlier or await _create(call, request, retry)
    call.machines.append(entry.machine)
    notes = call.daemon.policies.notes(call.tenant)
    return entry.machine.info().model_copy(update={"notes": notes})


async def _create(call: Call, request: api.CreateMachine, retry: Retry | None) -> list[Entry]:
    registry, limits = call.daemon.registry, await call.limits()
    lifetime_s = limits.lifetime_s(request.lifetime_s)
    if request.image not in (None, base.NAME):
        raise FirecellError("not_found", f"There is no image `{request.image}`. Use `{base.NAME}`.")
    wanted = (
        iter([request.name]) if request.name else iter(lambda: f"cell-{secrets.token_hex(3)}", "")
    )
    with registry.reserve(call.tenant, wanted, 1, limits, exact=bool(request.name)) as (name,):
        if request.from_snapshot is None:
            size = _size(request, limits)
            if await call.daemon.supply.boundary(call.progress) == "emulated":
                limits.check_emulated()
            guests = {
                name: await call.daemon.supply.new_guest(call.tenant, size, name, call.progress)
            }
            birth = Birth(time.time() + lifetime_s, ORIGIN, [], None)
        else:
            row = call.daemon.saved_states.get(call.tenant, None, request.from_snapshot)
            guests = await _from_snapshot(call, request, row, name, limits)
            birth = Birth(time.time() + lifetime_s, row.bundle, load_jobs(row.jobs), None)
        return await registry.add(call.tenant, guests, birth, retry)


async def _from_snapshot(
    call: Call, request: api.CreateMachine, row: SavedRow, name: str, limits: Limits
) -> dict[str, Guest]:
    manifest = Manifest.model_validate_json(row.manifest)
    for argument, value in {"image": manifest.image, **manifest.size.model_dump()}.items():
        if getattr(request, argument) not in (None, value):
            raise FirecellError(
                "invalid_argument",
                f"Snapshot `{row.name}` has {argument} = {value}, which cannot change. Leave "
                f"`{argument}` out.",
            )
    limits.check_size(**manifest.size.model_dump())
    if BOUNDARIES[manifest.backend] == "emulated":
        limits.check_emulated()
    saved = call.daemon.saved_states.bundle(row)
    try:
        return await start_guests(call.daemon.services, saved, [name], call.progress, may_boot=True)
    except FileNotFoundError:
        call.daemon.saved_states.get(
            call.tenant, None, row.name
        )  # Says if it has just been deleted.
        raise


def _size(request: api.CreateMachine, limits: Limits) -> Size:
    size = Size(
        vcpus=request.vcpus or min(api.DEFAULT_VCPUS, limits.max_vcpus),
        memory_mib=request.memory_mib or min(api.DEFAULT_MEMORY_MIB, limits.max_memory_mib),
        disk_gib=request.disk_gib or min(api.DEFAULT_DISK_GIB, limits.max_disk_gib),
    )
    limits.check_size(**size.model_dump())
    return size


@operation
async def list_machines(call: Call, request: api.ListMachines) -> api.MachineList:
    # Machines can be listed and destroyed whatever state the policy is in.
    try:
        limits = (await call.limits()).model_dump()
        notes = call.daemon.policies.notes(call.tenant)
    except FirecellError as error:
        limits, notes = {}, [error.message]
    machines = [
        api.ListedMachine(
            **dict(entry.machine.info()),
            jobs=entry.jobs.listing(),
            checkpoints=[row.name for row in entry.checkpoints()],
            parent=entry.machine.row.parent,
        )
        for entry in call.daemon.registry.entries(call.tenant)
    ]
    snapshots = [row.name for row in call.daemon.saved_states.of(call.tenant, None)]
    return api.MachineList(
        machines=machines, images=[base.NAME], snapshots=snapshots, limits=limits, notes=notes
    )


@operation
async def destroy_machine(call: Call, request: api.DestroyMachine) -> api.MachineResult:
    await call.daemon.registry.destroy(call.find(request.machine))
    return api.MachineResult(machine=request.machine)


@operation
async def get_status(call: Call, request: GetStatus) -> DaemonStatus:
    return DaemonStatus(
        machines=len(call.daemon.registry.entries()),
        pooled=len(call.daemon.supply.pool),
        readiness=call.daemon.supply.readiness.step,
    )
