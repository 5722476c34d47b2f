"""Making, listing and ending machines."""

import json
import time

from anyio import to_thread

from policies.limits import Limits, Refusal
from policies.network.allowlist import Allowlist
from policies.network.permissions import NetworkPermissions, RunPermissions, check_presets
from policies.policy import Policy
from sandbox_core.api import Caller
from sandbox_core.api import machines as api
from sandbox_core.api.daemon import IdentifyMachine
from sandbox_core.api.runs import CreateRun, ReleaseRun
from sandbox_core.api.trees import MachineIdentity
from sandbox_core.daemon.call import Call, handlers
from sandbox_core.daemon.delegates import as_delegated
from sandbox_core.engines.bundle import Manifest, Size
from sandbox_core.errors import invalid_argument
from sandbox_core.home import Home
from sandbox_core.images import base, custom
from sandbox_core.machines import lifetimes, replacing, variables
from sandbox_core.machines.host_network import HostNetwork
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.naming import Wanted
from sandbox_core.machines.provisioning.provisioner import Provisioner
from sandbox_core.machines.provisioning.templates import TEMPLATE_MARK, GuestSpec
from sandbox_core.machines.registry import Birth, Registry, Retry
from sandbox_core.machines.saved_states import SavedStates
from sandbox_core.network.proxy import Proxy
from sandbox_core.store.tables import SavedRow, load_jobs


@handlers.add
async def create_machine(
    call: Call,
    request: api.CreateMachine | api.CreateService | CreateRun,
    registry: Registry,
    states: SavedStates,
    provisioner: Provisioner,
    proxy: Proxy,
) -> api.MachineInfo:
    check_may_create(request, call.caller)
    retry = Retry.of(request.request_id, request, call.caller)
    async with registry.made_before(call.tenant, retry) as earlier:
        if earlier:
            return _created(call, earlier[0], [])
        policy = await call.policy()
        limits, name = policy.limits, request.from_snapshot
        lifetime_s = _lifetime_s(request, limits)
        snapshot = None if name is None else states.get(call.tenant, None, name)
        size = (
            snapshot_size(request, snapshot, limits) if snapshot else size_wanted(request, limits)
        )
        permissions = _permissions(call, request, policy, snapshot)
        env = variables.wanted(request, snapshot)
        with registry.reserve(call.tenant, Wanted.of(request, call.caller), size, limits) as names:
            image, engine, notes = request.image or base.NAME, None, list[str]()
            if not snapshot:
                engine, notes = await provisioner.engine_for(
                    call.tenant, image, limits, call.progress, persistent=request.persistent
                )
            notes += await proxy.settings.prepare(request.egress)  # @apt needs the image built.
            setup = await proxy.guest_setup(call.tenant)
            notes += variables.warnings(request.env, setup, policy)
            if snapshot:
                saved, allow_root = states.bundle(snapshot), limits.allow_root
                try:
                    guests = await provisioner.guests_from(
                        saved, names, call.progress, may_boot=True, allow_root=allow_root
                    )
                except FileNotFoundError:
                    states.get(call.tenant, None, snapshot.name)  # It may just have been deleted.
                    raise
                if env:
                    await variables.check_agent(guests[names[0]])
                mark, jobs = snapshot.bundle, load_jobs(snapshot.jobs)
            else:
                spec = GuestSpec(call.tenant, image, size, setup, engine)
                guests = {names[0]: await provisioner.new_guest(spec, names[0], call.progress)}
                mark, jobs = TEMPLATE_MARK, []
            expires_at, who = call.within_run(time.time() + lifetime_s), call.caller.who
            birth = Birth(
                expires_at,
                mark,
                jobs,
                permissions,
                who,
                json.dumps(env),
                json.dumps(request.labels),
            )
            (machine,) = await registry.add(call.tenant, guests, birth, retry)
            return _created(call, machine, notes)


def _created(call: Call, machine: Machine, notes: list[str]) -> api.MachineInfo:
    return call.be_about(machine).info().model_copy(update={"notes": notes + call.policy_notes()})


def _lifetime_s(request: api.CreateMachine, limits: Limits) -> float:
    if not request.persistent:
        return limits.lifetime_s(request.lifetime_s)
    limits.check_persistent()
    return lifetimes.NEVER


def check_may_create(request: api.CreateMachine, caller: Caller) -> None:
    if isinstance(request, api.CreateService) and not caller.operator:
        raise Refusal("Only the operator can make a service: `firecell machine new --service`.")
    if isinstance(request, CreateRun):
        caller.check_operator()
    if caller.delegate_of is None:
        caller.check_whole_tenant("create another")


def _permissions(
    call: Call, request: api.CreateMachine, policy: Policy, snapshot: SavedRow | None
) -> NetworkPermissions:
    """A snapshot keeps its machine's ceiling, or saving one would be a way round it."""
    check_presets(request.egress_ceiling or (), policy)
    inherited = json.loads(snapshot.egress_ceiling) if snapshot else None
    ceiling = inherited if request.egress_ceiling is None else request.egress_ceiling
    if inherited is not None and not all(map(Allowlist(inherited).covers, ceiling or ())):
        raise Refusal(
            "`egress_ceiling` is beyond that of the snapshot, which is fixed: "
            f"{', '.join(inherited) or 'nothing'}. Keep within it, or leave it out."
        )
    permissions = NetworkPermissions(
        ceiling=None if ceiling is None else tuple(dict.fromkeys(ceiling)),
        service=isinstance(request, api.CreateService),
        run=_run_permissions(request, policy) if isinstance(request, CreateRun) else None,
        delegator=call.caller.delegate_of,
    )
    return permissions.with_egress(request.egress, policy, call.tenant, call.approved)


def _run_permissions(request: CreateRun, policy: Policy) -> RunPermissions:
    if unknown := [
        name for name in request.delegated_credentials if name not in policy.credentials
    ]:
        raise Refusal(
            f"A run can delegate only the policy's credentials, and `{unknown[0]}` is not one. It "
            f"offers: {', '.join(policy.credentials) or 'none'}."
        )
    return RunPermissions(
        forwards=tuple(dict.fromkeys(request.forwards)),
        delegate=request.delegate,
        credentials=tuple(request.delegated_credentials),
        holds_work=request.holds_work,
    )


@handlers.add
async def release_run(call: Call, request: ReleaseRun, host: HostNetwork) -> api.MachineResult:
    call.caller.check_operator()
    await host.change(call.find(request.machine).network, lambda each: each.holding_work(False))
    return api.MachineResult(machine=request.machine)


def snapshot_size(request: api.CreateMachine, row: SavedRow, limits: Limits) -> Size:
    manifest = Manifest.model_validate_json(row.manifest)
    for argument, value in {"image": manifest.image, **manifest.size.model_dump()}.items():
        if getattr(request, argument) not in (None, value):
            raise invalid_argument(
                f"Snapshot `{row.name}` has {argument} = {value}, which cannot change. Leave "
                f"`{argument}` out."
            )
    limits.check_size(**manifest.size.model_dump())
    limits.check_boundary(manifest.capabilities.boundary)
    if request.persistent and not manifest.capabilities.keeps_disk:
        raise invalid_argument(
            f"Snapshot `{row.name}` is of a machine on {manifest.backend}, whose files would not "
            "survive a crash. Leave `persistent` out, or save it from a persistent machine."
        )
    return manifest.size


def size_wanted(request: api.CreateMachine, limits: Limits) -> Size:
    size = Size(
        vcpus=request.vcpus or min(api.DEFAULT_VCPUS, limits.max_vcpus),
        memory_mib=request.memory_mib or min(api.DEFAULT_MEMORY_MIB, limits.max_memory_mib),
        disk_gib=request.disk_gib or min(api.DEFAULT_DISK_GIB, limits.max_disk_gib),
    )
    limits.check_size(**size.model_dump())
    return size


@handlers.add
async def list_machines(
    call: Call, request: api.ListMachines, registry: Registry, states: SavedStates, home: Home
) -> api.MachineList:
    policy, notes = await call.policy_if_any()
    snapshots = [row.name for row in states.of(call.tenant, None)]
    images = await to_thread.run_sync(custom.names, home, call.tenant)
    machines = [each.listing(call.caller) for each in registry.visible(call.tenant, call.caller)]
    listed = machine_list(request, call.caller, machines, images, snapshots, policy, notes)
    return listed if (run := call.run()) is None else as_delegated(listed, run)


def machine_list(
    request: api.ListMachines,
    caller: Caller,
    machines: list[api.ListedMachine],
    own_images: list[str],
    snapshots: list[str],
    policy: Policy | None,
    notes: list[str],
) -> api.MachineList:
    return api.MachineList(
        machines=[each for each in machines if request.labels.items() <= each.labels.items()],
        images=list(
            dict.fromkeys([*custom.BUILT_IN, *(own_images if caller.has_whole_tenant else [])])
        ),
        snapshots=snapshots if caller.has_whole_tenant else [],
        credentials=_offered(policy) if policy else [],
        egress_ceiling=list(policy.egress.allow) if policy else [],
        networks=list(policy.networks.allow) if policy else [],
        limits=policy.limits.model_dump(exclude_none=True) if policy else {},
        notes=notes,
    )


@handlers.add
async def get_machine(call: Call, request: api.GetMachine) -> api.ListedMachine:
    return call.look_at(request.machine).listing(call.caller)


@handlers.add
async def identify_machine(call: Call, request: IdentifyMachine) -> MachineIdentity:
    return MachineIdentity(machine_id=call.look_at(request.machine).row.id)


def _offered(policy: Policy) -> list[api.OfferedCredential]:
    shown = {"hosts", "delivery", "methods", "paths"}
    return [
        api.OfferedCredential(name=name, env=list(each.variables), **each.model_dump(include=shown))
        for name, each in policy.credentials.items()
    ]


@handlers.add
async def extend_machine(call: Call, request: api.ExtendMachine) -> api.Extended:
    life, limits = call.find(request.machine).lifecycle, await call.limits()
    if life.is_persistent:
        notes = ["It is persistent, so it never expires."]
        return api.Extended(machine=request.machine, expires_at=None, notes=notes)
    now, before = time.time(), life.row.expires_at
    limits.check_extension(age_s=now - life.row.lineage_created_at, lifetime_s=request.lifetime_s)
    await life.set_expiry(call.within_run(now + request.lifetime_s))
    notes = ["That is SOONER than it was to expire."] if life.row.expires_at < before else []
    expires_at = lifetimes.shown(life.row.expires_at)
    return api.Extended(machine=request.machine, expires_at=expires_at, notes=notes)


@handlers.add
async def destroy_machine(
    call: Call, request: api.DestroyMachine, registry: Registry, host: HostNetwork
) -> api.MachineResult:
    machine = call.find(request.machine)
    if request.replace_with is None:
        await registry.destroy(machine, "asked")
        return api.MachineResult(machine=request.machine)
    fork = call.look_at(request.replace_with)
    call.check_outranks_pause(fork)
    await replacing.replace(registry, machine, fork)
    if machine.holds_work:
        await host.change(fork.network, lambda each: each.holding_work(True))
    notes = [f"`{request.replace_with}` is now called `{request.machine}`."]
    notes += fork.expiry_notes()
    return api.MachineResult(machine=request.machine, notes=notes)
