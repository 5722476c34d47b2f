"""What the operator does to nodes, and to a tenant on all of them."""

from functools import partial

import anyio

from sandbox_core.api import Result
from sandbox_core.api import cluster as api
from sandbox_core.api.daemon import RemoveTenant
from sandbox_core.api.saving import ResumeMachine
from sandbox_core.cluster.coordinator import records
from sandbox_core.cluster.coordinator.call import Call, handlers
from sandbox_core.cluster.coordinator.directory import Placed, Snapshot
from sandbox_core.cluster.coordinator.members import Cluster
from sandbox_core.cluster.coordinator.remote_node import RemoteNode
from sandbox_core.cluster.coordinator.scheduler import or_elsewhere
from sandbox_core.concurrency.tasks import all_of
from sandbox_core.engines.bundle import Manifest
from sandbox_core.errors import FirecellError
from sandbox_core.store import tables

# Each has a machine hibernated for as long as it takes, so more would lengthen every pause.
_MOVES_AT_ONCE = 2
_CREATES_END_S = 240
_POLL_S = 0.2


@handlers.add
async def get_cluster(call: Call, request: api.GetCluster) -> api.ClusterStatus:
    call.caller.check_operator()
    cluster = call.cluster
    await cluster.refresh_all(cluster.directory.reachable())
    problem = cluster.ray.problem
    notes = [f"Ray cannot be reached: {problem}"] if problem else cluster.ray.refusals()
    notes += [
        f"{node.name} cannot use the policy of {tenant}. Its daemon's log says why."
        for node in cluster.directory.reachable()
        for tenant in node.refused_tenants
    ]
    return api.ClusterStatus(
        ray_is_reachable=cluster.ray.is_connected,
        nodes=[_status(cluster, node) for _, node in sorted(cluster.directory.nodes.items())],
        notes=notes,
    )


def _status(cluster: Cluster, node: RemoteNode) -> api.NodeStatus:
    inventory = node.inventory
    states: dict[api.NodeState, bool] = {
        "unreachable": not node.is_reachable,
        "drained": node.is_drained,
        "outside_ray": not (cluster.ray.is_connected and cluster.ray.has(node)),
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


def _named(call: Call, name: str) -> RemoteNode:
    call.caller.check_operator()
    if (node := call.cluster.directory.nodes.get(name)) is None:
        raise FirecellError("not_found", f"There is no node {name}. See `firecell cluster status`.")
    return node


async def _set_drained(cluster: Cluster, node: RemoteNode, is_drained: bool) -> None:
    await cluster.store.run(records.set_drained, node.name, is_drained)
    node.is_drained = is_drained
    await cluster.store.flush()


@handlers.add
async def drain_node(call: Call, request: api.DrainNode) -> api.Drained:
    cluster, node = call.cluster, _named(call, request.name)
    if not node.is_reachable:
        raise FirecellError(
            "not_ready",
            f"{node.name} cannot be reached, and only it has its machines. Bring it back.",
        )
    await _set_drained(cluster, node, True)
    with anyio.move_on_after(_CREATES_END_S):
        while cluster.placing.is_starting_on(node):  # noqa: ASYNC110 (no create should pay for it)
            await anyio.sleep(_POLL_S)
    await cluster.refresh(node)
    drained, limiter = api.Drained(moved={}, left={}), anyio.CapacityLimiter(_MOVES_AT_ONCE)

    async def move(placed: Placed) -> None:
        name = f"{placed.machine.tenant}/{placed.machine.name}"
        async with limiter:
            try:
                drained.moved[name] = (await _move(cluster, placed, drained.notes)).name
                await call.progress(f"Moved {name} to {drained.moved[name]}")
            except FirecellError as error:
                if error.code != "not_found":  # Otherwise it has been destroyed meanwhile.
                    drained.left[name] = error.message

    await all_of(*(partial(move, Placed(node, each)) for each in node.inventory.machines))
    others = [each for each in cluster.directory.reachable() if not each.is_drained]
    for tenant in sorted(node.tenants):
        for snapshot in cluster.directory.snapshots(tenant):
            if node in snapshot.nodes and set(others).isdisjoint(snapshot.nodes):
                try:
                    await _copy(call, snapshot, node)
                except FirecellError as error:
                    drained.left[f"snapshot {tenant}/{snapshot.row.name}"] = error.message
        for image in node.inventory.images.get(tenant, ()):
            if not any(image in each.inventory.images.get(tenant, ()) for each in others):
                drained.left[f"image {tenant}/{image}"] = "Build or import it on another node."
    return drained


async def _targets(cluster: Cluster, manifest: Manifest, source: RemoteNode) -> list[RemoteNode]:
    nodes = await cluster.placing.open_nodes()
    if not (nodes := [n for n in nodes if n is not source and n.can_take(manifest, source)]):
        raise FirecellError(
            "not_ready", "No other node has the same processor and VMM, which its memory needs."
        )
    return nodes


async def _move(cluster: Cluster, placed: Placed, notes: list[str]) -> RemoteNode:
    source, machine = placed

    async def attempt(target: RemoteNode) -> RemoteNode:
        if await cluster.shipping.move(placed, target):
            try:
                await target.tell(machine.tenant, ResumeMachine(machine=machine.name))
            except FirecellError as error:
                notes.append(f"{machine.tenant}/{machine.name} stays hibernated. {error.message}")
            await cluster.refresh(target)
        return target

    await cluster.policies.current(machine.tenant)  # Before it is hibernated for nothing.
    nodes = await _targets(cluster, machine.manifest, source)
    count = 1 if machine.is_awake else 0
    return await cluster.placing.on_some_node(nodes, machine.manifest.size, count, attempt)


async def _copy(call: Call, snapshot: Snapshot, source: RemoteNode) -> None:
    """So that the node can go for good."""

    async def attempt(target: RemoteNode) -> None:
        with or_elsewhere():
            await call.cluster.shipping.copy(snapshot, target, call.progress)

    manifest = Manifest.model_validate_json(snapshot.row.manifest)
    nodes = await _targets(call.cluster, manifest, source)
    await call.cluster.placing.on_some_node(nodes, manifest.size, 0, attempt)


@handlers.add
async def undrain_node(call: Call, request: api.UndrainNode) -> Result:
    await _set_drained(call.cluster, _named(call, request.name), False)
    return Result()


@handlers.add
async def forget_node(call: Call, request: api.ForgetNode) -> Result:
    node = _named(call, request.name)
    if node.is_reachable:
        await call.cluster.refresh(node)
    if node.is_reachable:
        raise FirecellError(
            "invalid_argument", f"{node.name} still answers. Drain it, and stop its daemon first."
        )
    await call.cluster.forget(node)
    return Result()


@handlers.add
async def remove_tenant(call: Call, request: RemoveTenant) -> Result:
    call.caller.check_operator()
    cluster, tenant = call.cluster, call.tenant
    async with cluster.under_way.barring(tenant):
        knowing = cluster.usage.nodes(tenant) | {claim.node for claim in cluster.claims.of(tenant)}
        for node in cluster.directory.nodes.values():
            # Or its machines would come back, to be a later tenant's of this name.
            if not node.is_reachable and (tenant in node.tenants or node.name in knowing):
                raise FirecellError(
                    "not_ready",
                    f"The node {node.name} has something of this tenant's, and cannot be reached. "
                    "Run this again when it is back, or after `firecell cluster forget`.",
                )
        await cluster.configs.forget(tenant)
        for node in cluster.directory.reachable():
            await node.call(tenant, request, call.progress, call.caller)
            await cluster.refresh(node)
        for syncing in cluster.syncing.values():
            syncing.forget(tenant)
        cluster.usage.forget(tenant)
        await cluster.store.run(tables.remove_tenant, tenant)
    return Result()
