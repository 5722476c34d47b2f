"""The way of every call through the daemon: is it allowed, carry it out, put it on record."""

import logging
import time
from typing import Any

from policies.limits import Refusal
from policies.network.reach import NeedsApproval
from sandbox_core.api import Caller, Request, Result, trees
from sandbox_core.api.daemon import RemoveTenant
from sandbox_core.api.files import ReadFile
from sandbox_core.api.jobs import Exec, ReadJob, SendToJob
from sandbox_core.api.machines import DestroyMachine, GetMachine, ListMachines
from sandbox_core.api.networks import ExposePort, SetEgress
from sandbox_core.api.saving import DeleteSavedState, SuspendMachine
from sandbox_core.audit.auditor import Auditor
from sandbox_core.audit.redaction import arguments_of
from sandbox_core.errors import ApprovalNeededError, FirecellError, HostFaultError
from sandbox_core.guest.agent.protocol import RefusedError
from sandbox_core.machines import lifetimes
from sandbox_core.machines.guests import GUEST_FAULTS, describe_fault
from sandbox_core.machines.host_disk import is_for_want_of_room, too_full
from sandbox_core.machines.refusals import explain_refusal
from sandbox_core.machines.tenants import Policies
from sandbox_core.operations import OPERATIONS, Call

logger = logging.getLogger(__name__)

# Of a command that never ran. It costs its caller nothing, so it must not cost the log much.
_MAX_REFUSED_COMMAND_CHARS = 500


async def dispatch(call: Call, request: Request[Any]) -> Result:
    """Raises FirecellError."""
    daemon = call.daemon
    is_recorded = await admit_to_log(
        daemon.services.auditor, daemon.policies, call.tenant, call.caller, request
    )
    started, outcome = time.monotonic(), "cancelled"
    try:
        result = await _carry_out(call, request)
        outcome = "ok"
    except FirecellError as error:
        outcome = error.code
        raise
    finally:
        for machine in call.machines:
            machine.calls.discard(call)
        if is_recorded:
            _record(call, request, outcome, time.monotonic() - started)
    if not isinstance(request, trees.Step | trees.BeginCopy):  # Nobody reads the notes of those.
        for machine in call.machines:
            notes, machine.notes = machine.notes, []
            notes += [] if machine.destroyed else lifetimes.warnings(machine.row, time.time())
            if notes:
                result = result.model_copy(update={"notes": notes + result.notes})
    return result


async def admit_to_log(
    auditor: Auditor, policies: Policies, tenant: str, caller: Caller, request: Request[Any]
) -> bool:
    """Whether the call is to be recorded. Raises FirecellError if it must be, and cannot."""
    if not request.audited or caller.operator:
        return request.audited
    source = caller.who if caller.is_narrowed else None
    if policies.latest(tenant) is None or not auditor.has_room(tenant, source):
        await policies.if_any(tenant, hosted=caller.hosted)
    if _only_takes_away(request):
        return auditor.has_room(tenant, source)
    if not (_only_reads(request) and auditor.can_keep_until_written(tenant, source)):
        auditor.check_room(tenant, source)
    return True


def _only_takes_away(request: Request[Any]) -> bool:
    """These contain a machine or empty a disk, so they work while the audit log has no room."""
    match request:
        case SetEgress(allow=[]) | ExposePort(close=True) | SendToJob(signal="KILL", stdin=""):
            return True
    return isinstance(request, ListMachines | SuspendMachine | DestroyMachine | DeleteSavedState)


def _only_reads(request: Request[Any]) -> bool:
    """These get work out of a machine, so they go on while the audit log cannot be written."""
    if isinstance(request, trees.BeginCopy):
        return request.tool == "copy_out"
    return isinstance(request, ReadFile | ReadJob | GetMachine)


async def _carry_out(call: Call, request: Request[Any]) -> Result:
    if (tool := request.tool_needed()) is not None:
        call.caller.check_tool(tool)
    try:
        if isinstance(request, RemoveTenant):
            return await OPERATIONS[type(request)](call, request)
        with (
            call.daemon.under_way.call(call.tenant),
            call.daemon.node.serving(request, call.caller),
        ):
            return await OPERATIONS[type(request)](call, request)
    except FirecellError:
        raise
    except Exception as error:
        raise _translate(call, error) from error


def call_fields(
    caller: Caller, request: Request[Any], outcome: str, duration_s: float, job: str | None = None
) -> dict[str, Any]:
    fields = {
        "who": caller.who,
        "operation": request.tool if isinstance(request, trees.BeginCopy) else request.operation,
        "arguments": arguments_of(request) or None,
        "job": job,
        "outcome": outcome,
        "duration_ms": round(duration_s * 1000),
    }
    if isinstance(request, Exec) and job is None:  # Otherwise the job's own record has it.
        fields["command"] = request.command[:_MAX_REFUSED_COMMAND_CHARS]
        fields["command_length"] = len(request.command)
    return fields


def _record(call: Call, request: Request[Any], outcome: str, duration_s: float) -> None:
    fields = call_fields(call.caller, request, outcome, duration_s, call.job)
    fields["approved"] = call.approved or None
    if call.machines:
        call.machines[0].trail.record("call", **fields)
    else:
        whose = {"tenant": call.tenant, "machine": getattr(request, "machine", None)}
        call.daemon.services.auditor.record("call", whose | fields)


def _translate(call: Call, error: Exception) -> FirecellError:
    if isinstance(error, NeedsApproval) and call.may_be_approved:
        return ApprovalNeededError(str(error), error.entries)
    if isinstance(error, Refusal):
        return FirecellError(error.code, str(error))
    if isinstance(error, RefusedError):
        return explain_refusal(error)
    logger.error("A call failed", exc_info=error)
    if is_for_want_of_room(error):
        return FirecellError("limit_reached", too_full().message)
    if isinstance(error, GUEST_FAULTS):
        what = f"The machine failed: {describe_fault(error)}. Try again, or run `firecell doctor`."
    else:
        log = call.daemon.services.home.log
        what = f"firecell met a fault of its own. The details are in {log}."
    return HostFaultError("machine_failed", what)
