"""Listings, usage and what the console shows, from all nodes as one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import anyio

from policies.policy import Policy
from sandbox_core.api import daemon, machines
from sandbox_core.api import reports as api
from sandbox_core.audit.log import AuditLog
from sandbox_core.cluster.coordinator.call import CoordinatorCall, handlers
from sandbox_core.cluster.coordinator.directory import Directory, Placed
from sandbox_core.cluster.coordinator.members import Members
from sandbox_core.cluster.coordinator.remote_node import NodeLostError, RemoteNode, refresh_all
from sandbox_core.cluster.inventory import InventoryMachine
from sandbox_core.concurrency.tasks import all_of
from sandbox_core.daemon.handlers.machines import machine_list
from sandbox_core.daemon.handlers.reports import check_ancestor, overview, timeline, usage_from
from sandbox_core.errors import FirecellError, not_ready
from sandbox_core.home import Home
from sandbox_core.machines import lifetimes
from sandbox_core.machines.naming import total_size
from sandbox_core.machines.sanitizing import sanitize_in_thread
from sandbox_core.tenants.meter import this_month
from sandbox_core.tenants.policies import Policies

_ANSWER_WAIT_S = 10
_UNREACHABLE = "Its host cannot be reached. It is kept, and is back when that returns."


async def describe(call: CoordinatorCall, wanted: Sequence[Placed]) -> list[api.ShownMachine]:
    """Each as its node has it now, or else as `unreachable`. One that has gone is left out."""
    answers: dict[RemoteNode, dict[str, api.ShownMachine]] = {}
    # Nodes are asked as by the console, which a token that may list machines need not allow.
    tools = None if call.caller.tools is None else (*call.caller.tools, api.CONSOLE)
    asking = replace(call, caller=call.caller.model_copy(update={"tools": tools}))
    policy, _ = await call.policy_if_any()

    async def ask(node: RemoteNode) -> None:
        with anyio.move_on_after(_ANSWER_WAIT_S), suppress(NodeLostError):
            overview = await asking.send(node, api.GetOverview())
            answers[node] = {each.machine_id: each for each in overview.machines}

    await all_of(*(partial(ask, node) for node in {each.node for each in wanted}))
    directory, ids, shown = call.directory, {each.machine.id for each in wanted}, []
    now_on = {machine.id: node for node, machine in directory.machines(call.tenant)}
    for placed in wanted:
        node, machine = placed
        if node not in answers or not directory.is_reachable(placed):
            found = _as_last_known(call, machine, "unreachable", policy)
        elif machine.id in answers[node]:
            found = answers[node][machine.id]
        elif now_on.get(machine.id, node) is not node:  # It has just migrated.
            found = _as_last_known(call, machine, "hibernated", policy)
        else:
            continue
        ancestor_id = next((each for each in machine.ancestors.split() if each in ids), None)
        shown.append(found.model_copy(update={"ancestor_id": ancestor_id}))
    return shown


def _as_last_known(
    call: CoordinatorCall,
    machine: InventoryMachine,
    state: machines.MachineState,
    policy: Policy | None,
) -> api.ShownMachine:
    manifest, permissions = machine.manifest, machine.permissions
    return api.ShownMachine(
        machine=machine.name,
        state=state,
        boundary=manifest.capabilities.boundary,
        backend=manifest.backend,
        image=manifest.image,
        **manifest.size.model_dump(),
        egress=permissions.egress(policy) if policy else [],
        egress_ceiling=None if permissions.ceiling is None else list(permissions.ceiling),
        expires_at=lifetimes.shown(machine.expires_at or lifetimes.NEVER),
        persistent=machine.expires_at is None,
        jobs=[],
        checkpoints=list(machine.checkpoints),
        parent=None if machine.id == call.caller.machine_id else machine.parent,
        service=permissions.service,
        networks=machine.networks,
        notes=[_UNREACHABLE] if state == "unreachable" else [],
        machine_id=machine.id,
        ancestor_id=None,
        kind=api.kind_of(permissions),
        labels=machine.own_labels,
        created_at=lifetimes.shown_birth(machine.created_at),
    )


@handlers.add
async def list_machines(
    call: CoordinatorCall, request: machines.ListMachines
) -> machines.MachineList:
    (policy, notes), directory = await call.policy_if_any(), call.directory
    shown = await describe(call, directory.visible(call.tenant, call.caller))
    images = {i for n in directory.nodes.values() for i in n.inventory.images.get(call.tenant, ())}
    return machine_list(
        request,
        call.caller,
        [machines.ListedMachine.model_validate(dict(each)) for each in shown],
        sorted(images),
        [each.row.name for each in directory.snapshots(call.tenant)],
        policy,
        notes,
    )


@handlers.add
async def get_machine(
    call: CoordinatorCall, request: machines.GetMachine
) -> machines.ListedMachine:
    placed = call.find(request.machine)
    with suppress(NodeLostError):
        return await call.on_machine(request.machine, lambda at: call.send(at.node, request))
    policy, _ = await call.policy_if_any()
    last_known = _as_last_known(call, placed.machine, "unreachable", policy)
    return machines.ListedMachine.model_validate(dict(last_known))


def _usage(directory: Directory, tenant: str, month: str, policy: Policy | None) -> api.Usage:
    placed, saved = directory.machines(tenant), directory.saved_states(tenant)
    now = api.Holdings(
        machines=len(placed),
        awake_machines=sum(node.is_reachable and machine.is_awake for node, machine in placed),
        **total_size([machine.manifest.size for _, machine in placed]),
        saved_states=len(saved),
        saved_bytes=sum(size_bytes for size_bytes, _ in saved.values()),
    )
    return usage_from(tenant, month, partial(directory.usage.amount, tenant, month), now, policy)


@handlers.add
async def get_usage(call: CoordinatorCall, request: api.GetUsage) -> api.Usage:
    call.caller.check_whole_tenant("see the tenant's usage")
    policy, _ = await call.policy_if_any()
    # Not at once, or a tenant could keep every node busy by asking.
    await refresh_all(call.directory.nodes_of(call.tenant), at_once=False)
    return _usage(call.directory, call.tenant, request.month or this_month(), policy)


@handlers.add
async def list_usage(
    call: CoordinatorCall, request: api.ListUsage, policies: Policies
) -> api.UsageList:
    call.caller.check_operator()
    month, usages = request.month or this_month(), []
    await refresh_all(call.directory.reachable())
    tenants = call.directory.usage.tenants(month)
    for node in call.directory.nodes.values():
        tenants |= {*node.machines, *(row.tenant for row in node.inventory.snapshots)}
    for tenant in sorted(tenants):
        policy, _ = await policies.if_any(tenant, hosted=False)
        usages.append(_usage(call.directory, tenant, month, policy))
    return api.UsageList(tenants=usages)


@handlers.add
async def get_overview(call: CoordinatorCall, request: api.GetOverview) -> api.Overview:
    policy, notes = await call.policy_if_any()
    shown = await describe(call, call.directory.visible(call.tenant, call.caller))
    closed = [
        api.ClosedMachine(
            machine=machine.name,
            state=machine.state if node.is_reachable else "unreachable",
            boundary=machine.manifest.capabilities.boundary,
            kind=api.kind_of(machine.permissions),
        )
        for node, machine in call.directory.machines(call.tenant)
        if machine.permissions.is_hidden
    ]
    used = _usage(call.directory, call.tenant, this_month(), policy)
    return overview(call, shown, closed, used, notes)


@handlers.add
async def get_timeline(
    call: CoordinatorCall, request: api.GetTimeline, members: Members, home: Home
) -> api.Timeline:
    """From the coordinator's copies of the logs, which have it on each node that it has been on."""
    node, machine = call.find(request.machine)
    check_ancestor(request, call.caller, machine.ancestors)
    if node.is_reachable:
        with anyio.move_on_after(_ANSWER_WAIT_S), suppress(FirecellError, OSError):
            await members.audit_copies[node.name].catch_up()
    names, born_at = {*machine.former_nodes, node.name}, machine.created_at
    if request.ancestor:  # Nothing is kept of where and when it lived.
        names, born_at = set(members.audit_copies), 0
    logs = [AuditLog(home.node_audits / name) for name in names]
    async with members.reading_audit_copies:
        return await sanitize_in_thread(
            timeline, request, request.ancestor or machine.id, born_at, logs
        )


@handlers.add
async def get_status(call: CoordinatorCall, request: daemon.GetStatus) -> daemon.DaemonStatus:
    nodes = call.directory.nodes.values()
    statuses = [node.status for node in nodes if node.is_reachable and node.status]
    if not statuses:
        raise not_ready("No node answers. See `firecell cluster status`.")
    return daemon.DaemonStatus(
        machines=sum(len(node.inventory.machines) for node in nodes),
        pooled=sum(each.pooled for each in statuses),
        readiness=f"{len(statuses)} of {len(nodes)} nodes answer",
        awake_memory_mib=sum(each.awake_memory_mib for each in statuses),
        max_awake_memory_mib=sum(each.max_awake_memory_mib for each in statuses),
        # One node's full disk must not take the whole cluster out of a load balancer.
        audit_is_failing=all(each.audit_is_failing for each in statuses),
    )
