"""Making, listing and ending machines."""

import anyio.lowlevel

from policies.limits import Limits
from sandbox_core.api import machines as api
from sandbox_core.api.daemon import DaemonStatus, GetStatus
from sandbox_core.errors import FirecellError
from sandbox_core.images import base
from sandbox_core.machines.registry import Entry, Retry
from sandbox_core.operations.base import Call, operation
from sandbox_core.vmm.bundle import Size


@operation
async def create_isolated_machine(call: Call, request: api.CreateMachine) -> api.MachineInfo:
    retry = Retry(request.request_id, request.digest()) if request.request_id else None
    async with call.daemon.registry.made_before(call.tenant, retry) as earlier:
        (entry,) = earlier or [await _create(call, request, retry)]
    notes = call.daemon.policies.notes(call.tenant)
    return entry.machine.info().model_copy(update={"notes": notes})


async def _create(call: Call, request: api.CreateMachine, retry: Retry | None) -> Entry:
    registry, supply = call.daemon.registry, call.daemon.supply
    limits = (await call.daemon.policies.current(call.tenant)).limits
    size = _size(request, limits)
    lifetime_s = limits.lifetime_s(request.lifetime_s)
    if request.image != base.NAME:
        raise FirecellError("not_found", f"There is no image `{request.image}`. Use `{base.NAME}`.")
    with registry.reserve(call.tenant, request.name, limits) as name:
        if await supply.boundary(call.progress) == "emulated":
            limits.check_emulated()
        guest = await supply.new_guest(call.tenant, size, name, call.progress)
        entry = await registry.add(call.tenant, name, guest, lifetime_s, retry)
    try:
        await anyio.lowlevel.checkpoint_if_cancelled()
    except BaseException:
        if retry is None:  # Nobody could ever learn its name.
            await registry.destroy(entry)
        raise
    return entry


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
        limits = (await call.daemon.policies.current(call.tenant)).limits.model_dump()
        notes = call.daemon.policies.notes(call.tenant)
    except FirecellError as error:
        limits, notes = {}, [error.message]
    machines = [
        api.ListedMachine(**dict(entry.machine.info()), jobs=entry.jobs.listing())
        for entry in call.daemon.registry.entries(call.tenant)
    ]
    return api.MachineList(machines=machines, images=[base.NAME], limits=limits, notes=notes)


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
