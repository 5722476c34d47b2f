"""What the operator does to nodes, and to a tenant on all of them."""

from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from sandbox_core.api import Result
from sandbox_core.api import cluster as api
from sandbox_core.api.daemon import RemoveTenant
from sandbox_core.api.saving import ResumeMachine
from sandbox_core.cluster.coordinator import records
from sandbox_core.cluster.coordinator.call import CoordinatorCall, handlers
from sandbox_core.cluster.coordinator.directory import Placed, Snapshot
from sandbox_core.cluster.coordinator.members import Members
from sandbox_core.cluster.coordinator.ray_hosts import RayHosts
from sandbox_core.cluster.coordinator.remote_node import RemoteNode, or_elsewhere, refresh_all
from sandbox_core.cluster.coordinator.scheduler import Scheduler
from sandbox_core.cluster.inventory import InventoryMachine
from sandbox_core.concurrency.tasks import all_of
from sandbox_core.engines.bundle import Manifest
from sandbox_core.errors import FirecellError, invalid_argument, not_found, not_ready
from sandbox_core.store import Store, tables
from sandbox_core.tenants.calls import TenantCalls
from sandbox_core.tenants.policies import Policies

# Each has a machine hibernated for as long as it takes, so more would lengthen every pause.
_MIGRATIONS_AT_ONCE = 2
_CREATES_END_S = 240
_POLL_S = 0.2

_Attempt = Callable[[RemoteNode], Awaitable[None]]


@handlers.add
async def get_cluster(
    call: CoordinatorCall, request: api.GetCluster, ray: RayHosts
) -> api.ClusterStatus:
    call.caller.check_operator()
    await refresh_all(call.directory.reachable())
    problem = ray.problem
    notes = [f"Ray cannot be reached: {problem}"] if problem else list(ray.failures.values())
    notes += [
        f"{node.name} cannot use the policy of {tenant}. Its daemon's log says why."
        for node in call.directory.reachable()
        for tenant in node.refused_tenants
    ]
    return api.ClusterStatus(
        ray_is_reachable=ray.is_connected,
        nodes=[_status(ray, node) for _, node in sorted(call.directory.nodes.items())],
        notes=notes,
    )


def _status(ray: RayHosts, node: RemoteNode) -> api.NodeStatus:
    inventory = node.inventory
    states: dict[api.NodeState, bool] = {
        "unreachable": not node.is_reachable,
        "drained": node.is_drained,
        "outside_ray": not (ray.is_connected and node.name in ray.ids()),
        "setting_up": inventory.platform is None,
        "ready": True,
    }
    return api.NodeStatus(
        node=node.name,
        address=node.contact.address,
        state=next(state for state, holds in states.items() if holds),
        backend=inventory.platform.backend if inventory.platform else None,
        machines=[f"{each.tenant}/{each.name}" for each in inventory.machines],
        snapshots=[f"{row.tenant}/{row.name}" for row in inventory.snapshots],
        awake_memory_mib=node.status.awake_memory_mib if node.status and node.is_reachable else 0,
        max_awake_memory_mib=inventory.max_awake_memory_mib,
    )


def _named(call: CoordinatorCall, name: str) -> RemoteNode:
    call.caller.check_operator()
    if (node := call.directory.nodes.get(name)) is None:
        raise not_found(f"There is no node {name}. See `firecell cluster status`.")
    return node


async def _set_drained(store: Store, node: RemoteNode, is_drained: bool) -> None:
    await store.run(records.set_drained, node.name, is_drained)
    node.is_drained = is_drained
    await store.flush()


@handlers.add
async def drain_node(
    call: CoordinatorCall,
    request: api.DrainNode,
    scheduler: Scheduler,
    policies: Policies,
    store: Store,
) -> api.Drained:
    node = _named(call, request.name)
    if not node.is_reachable:
        raise not_ready(
            f"{node.name} cannot be reached, and only it has its machines. Bring it back."
        )
    await _set_drained(store, node, True)
    with anyio.move_on_after(_CREATES_END_S):
        while node.starting:  # noqa: ASYNC110 (no create should pay for it)
            await anyio.sleep(_POLL_S)
    await node.refresh()
    drained, limiter = api.Drained(moved={}, left={}), anyio.CapacityLimiter(_MIGRATIONS_AT_ONCE)

    async def elsewhere(manifest: Manifest, count: int, attempt: _Attempt) -> None:
        if not (targets := await scheduler.targets(manifest, node)):
            raise not_ready("No other node has the same processor and VMM, which its memory needs.")
        await scheduler.on_some_node(targets, manifest.size, count, attempt)

    async def migrate(machine: InventoryMachine) -> None:
        name = f"{machine.tenant}/{machine.name}"

        async def attempt(target: RemoteNode) -> None:
            if await call.migrator.migrate(Placed(node, machine), target):
                try:
                    await target.tell(machine.tenant, ResumeMachine(machine=machine.name))
                except FirecellError as error:
                    drained.notes.append(f"{name} stays hibernated. {error.message}")
                await target.refresh()
            drained.moved[name] = target.name

        async with limiter:
            try:
                await policies.current(machine.tenant)  # Before it is hibernated for nothing.
                await elsewhere(machine.manifest, 1 if machine.is_awake else 0, attempt)
                await call.progress(f"Moved {name} to {drained.moved[name]}")
            except FirecellError as error:
                if error.code != "not_found":  # Otherwise it has been destroyed meanwhile.
                    drained.left[name] = error.message

    async def copy(snapshot: Snapshot, target: RemoteNode) -> None:
        """So that the node can go for good."""
        with or_elsewhere():
            await call.migrator.copy(snapshot, target, call.progress)

    await all_of(*(partial(migrate, each) for each in node.inventory.machines))
    others = [each for each in call.directory.reachable() if not each.is_drained]
    for tenant in sorted(node.tenants):
        for snapshot in call.directory.snapshots(tenant):
            if node in snapshot.nodes and set(others).isdisjoint(snapshot.nodes):
                manifest = Manifest.model_validate_json(snapshot.row.manifest)
                try:
                    await elsewhere(manifest, 0, partial(copy, snapshot))
                except FirecellError as error:
                    drained.left[f"snapshot {tenant}/{snapshot.row.name}"] = error.message
        for image in node.inventory.images.get(tenant, ()):
            if not any(image in each.inventory.images.get(tenant, ()) for each in others):
                drained.left[f"image {tenant}/{image}"] = "Build or import it on another node."
    return drained


@handlers.add
async def undrain_node(call: CoordinatorCall, request: api.UndrainNode, store: Store) -> Result:
    await _set_drained(store, _named(call, request.name), False)
    return Result()


@handlers.add
async def forget_node(call: CoordinatorCall, request: api.ForgetNode, members: Members) -> Result:
    node = _named(call, request.name)
    if node.is_reachable:
        await node.refresh()
    if node.is_reachable:
        raise invalid_argument(f"{node.name} still answers. Drain it, and stop its daemon first.")
    await members.forget(node)
    return Result()


@handlers.add
async def remove_tenant(
    call: CoordinatorCall, request: RemoveTenant, tenant_calls: TenantCalls, store: Store
) -> Result:
    call.caller.check_operator()
    tenant = call.tenant
    async with tenant_calls.barring(tenant):
        knowing = call.directory.usage.nodes(tenant) | {
            claim.node for claim in call.claims.of(tenant)
        }
        for node in call.directory.nodes.values():
            # Or its machines would come back, to be a later tenant's of this name.
            if not node.is_reachable and (tenant in node.tenants or node.name in knowing):
                raise not_ready(
                    f"The node {node.name} has something of this tenant's, and cannot be reached. "
                    "Run this again when it is back, or after `firecell cluster forget`."
                )
        await call.syncer.forget_config(tenant)
        for node in call.directory.reachable():
            await node.call(tenant, request, call.progress, call.caller)
            await node.refresh()
        for node in call.directory.nodes.values():
            node.configs.pop(tenant, None)
            node.new_tenants.discard(tenant)
        call.directory.usage.forget(tenant)
        await store.run(tables.remove_tenant, tenant)
    return Result()
