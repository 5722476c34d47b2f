"""Status, usage, and what the console shows."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio

from policies.output import clean_line
from policies.policy import Policy
from sandbox_core.api import reports as api
from sandbox_core.api.base import Caller, Rank
from sandbox_core.api.daemon import DaemonStatus, GetStatus
from sandbox_core.audit.auditor import Auditor
from sandbox_core.audit.log import AuditLog
from sandbox_core.daemon.call import BaseCall, Call, handlers
from sandbox_core.errors import not_found
from sandbox_core.machines.capacity import Capacity
from sandbox_core.machines.naming import total_size
from sandbox_core.machines.provisioning.pool import Pool
from sandbox_core.machines.provisioning.readiness import Readiness
from sandbox_core.machines.registry import Registry
from sandbox_core.machines.sanitizing import sanitize_in_thread
from sandbox_core.machines.saved_states import SavedStates
from sandbox_core.tenants.meter import Counter, Meter, this_month
from sandbox_core.tenants.policies import Policies

_MAX_TIMELINE_RECORDS = 500
# Cleaning is slow, and a tenant chooses how much there is to clean.
_MAX_TIMELINE_CHARS = 400_000
_MAX_SHOWN_LINES = 40
_MAX_SHOWN_LINE_CHARS = 1000
_MAX_SHOWN_COMMAND_CHARS = 8192
# Gaps in `seq` would tell a tenant how busy the others are, and a node is named after its host.
_NOT_SHOWN = {"seq", "prev", "tenant", "machine", "machine_id", "from_node", "to_node"}
# A file's time comes from a coarser clock than a machine's birth does.
_CLOCK_SLACK_S = 2


@dataclass(frozen=True)
class HostReports:
    registry: Registry
    saved_states: SavedStates
    meter: Meter
    pool: Pool
    readiness: Readiness
    capacity: Capacity
    auditor: Auditor
    # Timelines are read in turns, so that consoles leave a thread for the results of commands.
    reading: anyio.Lock = field(default_factory=anyio.Lock)

    def status(self) -> DaemonStatus:
        ready = self.readiness.host.result
        return DaemonStatus(
            backend=ready.engine.name if ready else None,
            machines=len(self.registry.machines()),
            pooled=len(self.pool.guests()),
            readiness=self.readiness.host.step,
            awake_memory_mib=self.capacity.awake_mib(),
            max_awake_memory_mib=self.capacity.max_awake_mib,
            audit_is_failing=self.auditor.is_failing,
        )

    def tenants(self, month: str) -> set[str]:
        with_machines = {machine.row.tenant for machine in self.registry.machines()}
        return with_machines | self.meter.tenants(month) | self.saved_states.tenants()

    def usage(self, tenant: str, month: str, policy: Policy | None) -> api.Usage:
        machines = self.registry.machines(tenant)
        saved = [row for row in self.saved_states.rows if row.tenant == tenant]
        now = api.Holdings(
            machines=len(machines),
            awake_machines=len(self.registry.awake(tenant)),
            **total_size([machine.size for machine in machines]),
            saved_states=len(saved),
            saved_bytes=sum(row.size_bytes for row in saved),
        )
        return usage_from(tenant, month, partial(self.meter.amount, tenant, month), now, policy)


def usage_from(
    tenant: str,
    month: str,
    amount: Callable[[Counter], float],
    now: api.Holdings,
    policy: Policy | None,
) -> api.Usage:
    return api.Usage(
        tenant=tenant,
        month=month,
        machine_hours=round(amount("machine_s") / 3600, 6),
        vcpu_hours=round(amount("vcpu_s") / 3600, 6),
        memory_gib_hours=round(amount("memory_mib_s") / 1024 / 3600, 6),
        machines_created=int(amount("machines_created")),
        commands=int(amount("commands")),
        uploaded_bytes=int(amount("uploaded_bytes")),
        now=now,
        limits=policy.limits.model_dump(exclude_none=True) if policy else {},
    )


@handlers.add
async def get_status(call: Call, request: GetStatus, reports: HostReports) -> DaemonStatus:
    return reports.status()


@handlers.add
async def get_usage(call: Call, request: api.GetUsage, reports: HostReports) -> api.Usage:
    call.caller.check_whole_tenant("see the tenant's usage")
    policy, _ = await call.policy_if_any()
    return reports.usage(call.tenant, request.month or this_month(), policy)


@handlers.add
async def list_usage(
    call: Call, request: api.ListUsage, reports: HostReports, policies: Policies
) -> api.UsageList:
    call.caller.check_operator()
    month, usages = request.month or this_month(), []
    for tenant in sorted(reports.tenants(month)):
        policy, _ = await policies.if_any(tenant, hosted=False)
        usages.append(reports.usage(tenant, month, policy))
    return api.UsageList(tenants=usages)


@handlers.add
async def get_overview(
    call: Call, request: api.GetOverview, registry: Registry, reports: HostReports
) -> api.Overview:
    policy, notes = await call.policy_if_any()
    visible = registry.visible(call.tenant, call.caller)
    ids = {machine.row.id for machine in visible}
    machines = [machine.for_the_console(call.caller, ids) for machine in visible]
    closed = [
        api.ClosedMachine(
            machine=each.row.name,
            state=each.lifecycle.shown_state,
            boundary=each.boundary,
            kind=api.kind_of(each.network.permissions),
        )
        for each in registry.machines(call.tenant)
        if each.network.permissions.is_hidden
    ]
    usage = reports.usage(call.tenant, this_month(), policy)
    return overview(call, machines, closed, usage, notes)


def overview(
    call: BaseCall,
    machines: list[api.ShownMachine],
    closed: list[api.ClosedMachine],
    usage: api.Usage,
    notes: list[str],
) -> api.Overview:
    caller = call.caller
    return api.Overview(
        tenant=call.tenant,
        machines=machines,
        closed=closed if caller.rank is Rank.TENANT else [],
        usage=usage if caller.has_whole_tenant else None,
        tools=caller.tools,
        rank=caller.rank,
        notes=notes,
    )


@handlers.add
async def get_timeline(call: Call, request: api.GetTimeline, reports: HostReports) -> api.Timeline:
    row, logs = call.look_at(request.machine).row, [reports.auditor.log]
    check_ancestor(request, call.caller, row.ancestors)
    born_at = row.lineage_created_at if request.ancestor else row.created_at
    async with reports.reading:
        return await sanitize_in_thread(
            timeline, request, request.ancestor or row.id, born_at, logs
        )


def check_ancestor(request: api.GetTimeline, caller: Caller, ancestors: str) -> None:
    """A token for one machine sees nothing of those that came before that machine."""
    seen = ancestors.split()
    if caller.machine_id is not None:
        seen = seen[: seen.index(caller.machine_id) + 1] if caller.machine_id in seen else []
    if request.ancestor and request.ancestor not in seen:
        raise not_found(f"`{request.machine}` was not forked from a machine with that id.")


def timeline(
    request: api.GetTimeline, machine_id: str, created_at: float, logs: Sequence[AuditLog]
) -> api.Timeline:
    """Blocks. `logs` are those of each host that the machine has been on."""
    read_at, records, chars = time.time(), list[dict[str, Any]](), 0
    before = (request.before_time, request.before) if request.before else None
    latest = partial(
        AuditLog.latest, machine_id=machine_id, most=_MAX_TIMELINE_RECORDS + 1, before=before
    )
    if len(logs) == 1:
        since = max(created_at, request.read_at) - _CLOCK_SLACK_S
        found = latest(logs[0], after=request.after, since=since)
    else:  # The record that the caller has last seen must be found again, in any of them.
        since = created_at - _CLOCK_SLACK_S
        found = [record for log in logs for record in latest(log, after="", since=since)]
        found.sort(key=lambda record: record["time"])
    has_earlier = False
    for record in reversed(found):
        if record["hash"] == request.after:
            break
        kept = {name: value for name, value in record.items() if name not in _NOT_SHOWN}
        if len(kept.get("command", "")) > _MAX_SHOWN_COMMAND_CHARS:
            kept |= {"command": kept["command"][:_MAX_SHOWN_COMMAND_CHARS], "is_cut": True}
        chars += len(str(kept))
        if has_earlier := chars > _MAX_TIMELINE_CHARS or len(records) == _MAX_TIMELINE_RECORDS:
            break
        records.append(_cleaned(kept))
    return api.Timeline(
        machine_id=machine_id, read_at=read_at, records=records[::-1], has_earlier=has_earlier
    )


def _cleaned(value: Any) -> Any:
    """The log keeps a command as it was given, with whatever could hide a part of it."""
    if isinstance(value, dict):
        return {name: _cleaned(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_cleaned(each) for each in value]
    if not isinstance(value, str) or (value.isascii() and value.isprintable()):
        return value
    lines = value.split("\n", _MAX_SHOWN_LINES)
    return "\n".join(clean_line(line, _MAX_SHOWN_LINE_CHARS)[0] for line in lines)
