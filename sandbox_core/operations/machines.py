"""Making, listing and ending machines."""

import json
import time

from anyio import to_thread

from policies.limits import Limits, Refusal
from policies.network.allowlist import Allowlist
from policies.network.reach import Reach
from policies.policy import Policy
from sandbox_core.api import Caller
from sandbox_core.api import machines as api
from sandbox_core.errors import FirecellError
from sandbox_core.images import base, custom
from sandbox_core.machines import lifetimes
from sandbox_core.machines.guests import Guest
from sandbox_core.machines.naming import Wanted
from sandbox_core.machines.offspring import start_guests
from sandbox_core.machines.registry import Birth, Entry, Retry
from sandbox_core.machines.supply import Order
from sandbox_core.machines.templates import TEMPLATE_MARK
from sandbox_core.operations.base import Call, operation
from sandbox_core.store.tables import SavedRow, load_jobs
from sandbox_core.vmm.bundle import Manifest, Size
from sandbox_core.vmm.vmm import BOUNDARIES


@operation
async def create_isolated_machine(call: Call, request: api.CreateMachine) -> api.MachineInfo:
    call.caller.check_whole_tenant("create another")
    retry = Retry.of(request.request_id, request, call.caller)
    notes: list[str] = []
    async with call.daemon.registry.made_before(call.tenant, retry) as earlier:
        (entry,) = earlier or await _create(call, request, retry, notes)
    call.machines.append(entry.machine)
    notes += call.policy_notes()
    return entry.info().model_copy(update={"notes": notes})


@operation
async def create_service(call: Call, request: api.CreateService) -> api.MachineInfo:
    check_may_make_service(call.caller)
    return await create_isolated_machine(call, request)


def check_may_make_service(caller: Caller) -> None:
    if not caller.operator:
        raise Refusal("Only the operator can make a service: `firecell machine new --service`.")


async def _create(
    call: Call, request: api.CreateMachine, retry: Retry | None, notes: list[str]
) -> list[Entry]:
    daemon, policy = call.daemon, await call.policy()
    limits, proxy = policy.limits, daemon.network.proxy
    if request.persistent:
        limits.check_persistent()
    lifetime_s = lifetimes.NEVER if request.persistent else limits.lifetime_s(request.lifetime_s)
    if request.from_snapshot is None:
        row, size = None, size_wanted(request, limits)
    else:
        row = daemon.saved_states.get(call.tenant, None, request.from_snapshot)
        size = snapshot_size(request, row, limits)
    reach = _reach(call, request, policy, json.loads(row.egress_ceiling) if row else None)
    wanted = Wanted.of(request, call.caller)
    with daemon.registry.reserve(call.tenant, wanted, size, limits) as (name,):
        if row is None:
            if await daemon.supply.boundary(call.tenant, call.progress) == "emulated":
                limits.check_emulated()
            notes += await proxy.settings.prepare(request.egress)  # @apt needs the image built.
            setup = await proxy.guest_setup(call.tenant)
            order = Order(call.tenant, request.image or base.NAME, size, setup)
            guests = {name: await daemon.supply.new_guest(order, name, call.progress)}
            daemon.services.spare_memory.prepare_for(guests[name].bundle)
            mark, jobs = TEMPLATE_MARK, []
        else:
            notes += await proxy.settings.prepare(request.egress)
            guests = await _from_snapshot(call, row, name, limits)
            mark, jobs = row.bundle, load_jobs(row.jobs)
        birth = Birth(time.time() + lifetime_s, mark, jobs, reach, call.caller.who)
        return await daemon.registry.add(call.tenant, guests, birth, retry)


def _reach(
    call: Call, request: api.CreateMachine, policy: Policy, inherited: list[str] | None
) -> Reach:
    """A snapshot keeps its machine's ceiling, or saving one would be a way round it."""
    ceiling = inherited if request.egress_ceiling is None else request.egress_ceiling
    if inherited is not None and not all(map(Allowlist(inherited).covers, ceiling or ())):
        raise Refusal(
            "`egress_ceiling` is beyond that of the snapshot, which is fixed: "
            f"{', '.join(inherited) or 'nothing'}. Keep within it, or leave it out."
        )
    reach = Reach(
        ceiling=None if ceiling is None else tuple(dict.fromkeys(ceiling)),
        service=isinstance(request, api.CreateService),
    )
    return reach.with_egress(request.egress, policy, call.tenant, call.approved)


def snapshot_size(request: api.CreateMachine, row: SavedRow, limits: Limits) -> Size:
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
    return manifest.size


async def _from_snapshot(call: Call, row: SavedRow, name: str, limits: Limits) -> dict[str, Guest]:
    saved = call.daemon.saved_states.bundle(row)
    try:
        return await start_guests(
            call.daemon.services,
            saved,
            [name],
            call.progress,
            may_boot=True,
            allow_root=limits.allow_root,
        )
    except FileNotFoundError:
        # Says so if it has just been deleted.
        call.daemon.saved_states.get(call.tenant, None, row.name)
        raise


def size_wanted(request: api.CreateMachine, limits: Limits) -> Size:
    size = Size(
        vcpus=request.vcpus or min(api.DEFAULT_VCPUS, limits.max_vcpus),
        memory_mib=request.memory_mib or min(api.DEFAULT_MEMORY_MIB, limits.max_memory_mib),
        disk_gib=request.disk_gib or min(api.DEFAULT_DISK_GIB, limits.max_disk_gib),
    )
    limits.check_size(**size.model_dump())
    return size


@operation
async def list_machines(call: Call, request: api.ListMachines) -> api.MachineList:
    policy, notes = await call.policy_if_any()
    snapshots = [row.name for row in call.daemon.saved_states.of(call.tenant, None)]
    images = await to_thread.run_sync(custom.names, call.daemon.services.home, call.tenant)
    entries = call.daemon.registry.visible(call.tenant, call.caller)
    machines = [listed(call, entry) for entry in entries]
    return machine_list(call.caller, machines, images, snapshots, policy, notes)


def machine_list(
    caller: Caller,
    machines: list[api.ListedMachine],
    own_images: list[str],
    snapshots: list[str],
    policy: Policy | None,
    notes: list[str],
) -> api.MachineList:
    return api.MachineList(
        machines=machines,
        images=[*custom.BUILT_IN, *([] if caller.machine_id else own_images)],
        snapshots=[] if caller.machine_id else snapshots,
        credentials=_offered(policy) if policy else [],
        egress_ceiling=list(policy.egress.allow) if policy else [],
        networks=list(policy.networks.allow) if policy else [],
        limits=policy.limits.model_dump(exclude_none=True) if policy else {},
        notes=notes,
    )


@operation
async def get_machine(call: Call, request: api.GetMachine) -> api.ListedMachine:
    return listed(call, call.look_at(request.machine))


def listed(call: Call, entry: Entry) -> api.ListedMachine:
    row, info = entry.machine.row, entry.info()
    return api.ListedMachine(
        **dict(info) | {"notes": info.notes + lifetimes.warnings(row, time.time())},
        jobs=entry.jobs.listing(),
        checkpoints=[each.name for each in entry.checkpoints()],
        parent=None if row.id == call.caller.machine_id else row.parent,
        service=entry.link.reach.service,
        networks=entry.link.networks(),
        peers=list(entry.link.peers()),
        ports=call.daemon.network.urls(entry.link) if call.caller.may_use("expose_port") else {},
    )


def _offered(policy: Policy) -> list[api.OfferedCredential]:
    shown = {"hosts", "delivery", "methods", "paths"}
    return [
        api.OfferedCredential(name=name, env=list(each.variables), **each.model_dump(include=shown))
        for name, each in policy.credentials.items()
    ]


@operation
async def extend_machine(call: Call, request: api.ExtendMachine) -> api.Extended:
    machine, limits = call.find(request.machine).machine, await call.limits()
    if machine.persistent:
        notes = ["It is persistent, so it never expires."]
        return api.Extended(machine=machine.name, expires_at=None, notes=notes)
    now, before = time.time(), machine.row.expires_at
    limits.check_extension(
        age_s=now - machine.row.lineage_created_at, lifetime_s=request.lifetime_s
    )
    await machine.set_expiry(now + request.lifetime_s)
    notes = ["That is SOONER than it was to expire."] if machine.row.expires_at < before else []
    expires_at = lifetimes.shown(machine.row.expires_at)
    return api.Extended(machine=machine.name, expires_at=expires_at, notes=notes)


@operation
async def destroy_machine(call: Call, request: api.DestroyMachine) -> api.MachineResult:
    await call.daemon.registry.destroy(call.find(request.machine), "asked")
    return api.MachineResult(machine=request.machine)
