"""Usage, and what the console shows."""

import time
from collections.abc import Callable, Container
from datetime import UTC, datetime
from functools import partial
from typing import Any

from policies.output import clean_line
from policies.policy import Policy
from sandbox_core.api import reports as api
from sandbox_core.audit.chain import Record
from sandbox_core.machines.meter import Counter, this_month
from sandbox_core.machines.naming import total_size
from sandbox_core.machines.registry import Entry
from sandbox_core.machines.sanitizing import sanitize_in_thread
from sandbox_core.operations.base import Call, Daemon, operation
from sandbox_core.operations.machines import listed

MAX_TIMELINE_RECORDS = 500
# Cleaning is slow, and a tenant chooses how much there is to clean.
_MAX_TIMELINE_CHARS = 400_000
_MAX_SHOWN_LINES = 40
_MAX_SHOWN_LINE_CHARS = 1000
_MAX_SHOWN_COMMAND_CHARS = 8192
# Gaps in `seq` would tell a tenant how busy the others are, and a node is named after its host.
_NOT_SHOWN = {"seq", "prev", "tenant", "machine", "machine_id", "from_node", "to_node"}
# A file's time comes from a coarser clock than a machine's birth does.
CLOCK_SLACK_S = 2


def usage_of(daemon: Daemon, tenant: str, month: str, policy: Policy | None) -> api.Usage:
    entries, saved = daemon.registry.entries(tenant), daemon.saved_states.all_of(tenant)
    now = api.Holdings(
        machines=len(entries),
        awake_machines=len(daemon.registry.awake(tenant)),
        **total_size([entry.size for entry in entries]),
        saved_states=len(saved),
        saved_bytes=sum(row.size_bytes for row in saved),
    )
    amount = partial(daemon.services.meter.amount, tenant, month)
    return usage_from(tenant, month, amount, now, policy)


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


@operation
async def get_usage(call: Call, request: api.GetUsage) -> api.Usage:
    call.caller.check_whole_tenant("see the tenant's usage")
    policy, _ = await call.policy_if_any()
    return usage_of(call.daemon, call.tenant, request.month or this_month(), policy)


@operation
async def list_usage(call: Call, request: api.ListUsage) -> api.UsageList:
    call.caller.check_operator()
    daemon, month = call.daemon, request.month or this_month()
    tenants = daemon.services.meter.tenants(month) | daemon.saved_states.tenants()
    tenants |= {entry.link.tenant for entry in daemon.registry.entries()}
    usages = []
    for tenant in sorted(tenants):
        policy, _ = await Call(daemon, tenant, call.progress, call.caller).policy_if_any()
        usages.append(usage_of(daemon, tenant, month, policy))
    return api.UsageList(tenants=usages)


@operation
async def get_overview(call: Call, request: api.GetOverview) -> api.Overview:
    (policy, notes), daemon = await call.policy_if_any(), call.daemon
    entries = daemon.registry.visible(call.tenant, call.caller)
    ids = {entry.machine.row.id for entry in entries}
    machines = [shown(call, entry, ids) for entry in entries]
    # Only those that the caller could find anyway, by joining their network.
    joinable = set(policy.networks.allow if policy else ())
    services = [
        api.ShownService(
            machine=link.name, state=link.machine.state, boundary=link.machine.boundary
        )
        for link in (entry.link for entry in daemon.registry.entries(call.tenant))
        if link.reach.service and joinable.intersection(link.networks())
    ]
    usage = None if call.caller.machine_id else usage_of(daemon, call.tenant, this_month(), policy)
    return api.Overview(
        tenant=call.tenant, machines=machines, services=services, usage=usage, notes=notes
    )


def shown(call: Call, entry: Entry, ids_shown: Container[str]) -> api.ShownMachine:
    row = entry.machine.row
    return api.ShownMachine(
        **dict(listed(call, entry)),
        machine_id=row.id,
        ancestor_id=next((each for each in row.ancestors.split() if each in ids_shown), None),
        created_at=datetime.fromtimestamp(int(row.created_at), UTC),
    )


@operation
async def get_timeline(call: Call, request: api.GetTimeline) -> api.Timeline:
    row, log = call.look_at(request.machine).machine.row, call.daemon.services.auditor.log
    since = max(row.created_at, request.read_at) - CLOCK_SLACK_S

    def find() -> list[Record]:
        return log.latest(row.id, after=request.after, since=since, most=MAX_TIMELINE_RECORDS)

    # In turns, so that consoles leave a thread for the results of commands.
    async with call.daemon.reading_timelines:
        return await sanitize_in_thread(timeline, row.id, find)


def timeline(machine_id: str, find: Callable[[], list[Record]]) -> api.Timeline:
    """Blocks."""
    read_at, records, chars = time.time(), [], 0
    for record in reversed(find()):
        kept = {name: value for name, value in record.items() if name not in _NOT_SHOWN}
        if len(kept.get("command", "")) > _MAX_SHOWN_COMMAND_CHARS:
            kept |= {"command": kept["command"][:_MAX_SHOWN_COMMAND_CHARS], "is_cut": True}
        if (chars := chars + len(str(kept))) > _MAX_TIMELINE_CHARS:
            break
        records.append(_cleaned(kept))
    return api.Timeline(machine_id=machine_id, read_at=read_at, records=records[::-1])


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
