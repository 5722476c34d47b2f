"""The way of every call, at a daemon or a coordinator: admit it, carry it out, put it on record."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, cast

from policies.limits import Refusal
from policies.network.permissions import NeedsApproval
from sandbox_core.api import Caller, Request, Result, trees
from sandbox_core.api.base import MODEL, ResultT, check_tenant
from sandbox_core.api.code import RunCode, StartCell
from sandbox_core.api.daemon import RemoveTenant
from sandbox_core.api.files import ReadFile
from sandbox_core.api.jobs import ReadJob, RunCommand, SendToJob
from sandbox_core.api.machines import DestroyMachine, GetMachine, ListMachines
from sandbox_core.api.networks import ExposePort, SetEgress
from sandbox_core.api.paths import ListDirectory, StatFile
from sandbox_core.api.reports import StopJob
from sandbox_core.api.saving import DeleteSavedState, PauseMachine, SuspendMachine
from sandbox_core.api.streams import SignalJob
from sandbox_core.audit.auditor import Auditor
from sandbox_core.audit.redaction import arguments_of
from sandbox_core.concurrency.progress import Progress, ignore_progress
from sandbox_core.daemon.call import BaseCall, Handler
from sandbox_core.engines.guests import GUEST_FAULTS, describe_fault
from sandbox_core.errors import (
    ApprovalNeededError,
    FirecellError,
    HostFaultError,
    invalid_argument,
    limit_reached,
)
from sandbox_core.guest.agent.protocol import RefusedError
from sandbox_core.machines.host_disk import is_for_want_of_room, too_full
from sandbox_core.machines.refusals import explain_refusal
from sandbox_core.tenants.calls import TenantCalls
from sandbox_core.tenants.policies import Policies

logger = logging.getLogger(__name__)

# Of a command that never ran. It costs its caller nothing, so it must not cost the log much.
_MAX_REFUSED_COMMAND_CHARS = 500
_AS_A_RUN = " Your policy is narrowed to what your own machine has, which only the user can widen."


@dataclass(eq=False)
class Dispatcher:
    """The `Host` of a process that carries out calls itself."""

    _new_call: Callable[[str, Progress, Caller], BaseCall]
    # A handler for `Request` itself takes what has no other.
    handlers: dict[type[Request[Any]], Handler]
    _policies: Policies
    _auditor: Auditor
    _tenant_calls: TenantCalls
    # For errors.
    _log_name: str

    def __post_init__(self) -> None:
        # Each is entered around every handler, and may refuse the call.
        self.guards: list[Callable[[Request[Any], Caller], AbstractContextManager[None]]] = []

    async def call(
        self,
        tenant: str,
        request: Request[ResultT],
        progress: Progress = ignore_progress,
        caller: Caller = MODEL,
    ) -> ResultT:
        check_tenant(tenant)
        is_recorded = await self._admit_to_log(tenant, caller, request)
        call = self._new_call(tenant, progress, caller)
        started, outcome = time.monotonic(), "cancelled"
        try:
            result = await self._carry_out(call, request)
            outcome = "ok"
        except FirecellError as error:
            outcome = error.code
            raise
        finally:
            call.close()
            if is_recorded and not call.is_on_record:
                self._record(call, request, outcome, time.monotonic() - started)
        # Nobody reads the notes on the steps of a copy.
        if not isinstance(request, trees.Step | trees.BeginCopy) and (notes := call.take_notes()):
            result = result.model_copy(update={"notes": notes + result.notes})
        return cast(ResultT, result)

    async def _admit_to_log(self, tenant: str, caller: Caller, request: Request[Any]) -> bool:
        """Whether the call is to be recorded. Raises FirecellError if it must be, and cannot."""
        if not request.audited or caller.operator:
            return request.audited
        auditor, source = self._auditor, caller.who if caller.is_narrowed else None
        if self._policies.latest(tenant) is None or not auditor.has_room(tenant, source):
            await self._policies.if_any(tenant, hosted=caller.hosted)
        if _only_takes_away(request):
            return auditor.has_room(tenant, source)
        if not (_only_reads(request) and auditor.can_keep_until_written(tenant, source)):
            auditor.check_room(tenant, source)
        return True

    async def _carry_out(self, call: BaseCall, request: Request[Any]) -> Result:
        call.admit(request)
        if (handler := self.handlers.get(type(request)) or self.handlers.get(Request)) is None:
            raise invalid_argument("Only a cluster takes this request.")
        try:
            with ExitStack() as stack:
                if not isinstance(request, RemoveTenant):  # Which ends all of those.
                    stack.enter_context(self._tenant_calls.call(call.tenant))
                for guard in self.guards:
                    stack.enter_context(guard(request, call.caller))
                return await handler(call, request)
        except FirecellError:
            raise
        except Exception as error:
            raise self._translate(call, error) from error

    def _translate(self, call: BaseCall, error: Exception) -> FirecellError:
        if isinstance(error, NeedsApproval) and call.may_be_approved:
            return ApprovalNeededError(str(error), error.entries)
        if isinstance(error, Refusal):
            why = _AS_A_RUN if call.caller.delegate_of and error.code == "policy_denied" else ""
            return FirecellError(error.code, f"{error}{why}")
        if isinstance(error, RefusedError):
            return explain_refusal(error)
        logger.error("A call failed", exc_info=error)
        if is_for_want_of_room(error):
            return limit_reached(too_full().message)
        what = f"firecell met a fault of its own. The details are in {self._log_name}."
        if isinstance(error, GUEST_FAULTS):
            fault = describe_fault(error)
            what = f"The machine failed: {fault}. Try again, or run `firecell doctor`."
        return HostFaultError("machine_failed", what)

    def _record(
        self, call: BaseCall, request: Request[Any], outcome: str, duration_s: float
    ) -> None:
        is_copy = isinstance(request, trees.BeginCopy)
        fields = {
            "who": call.caller.who,
            "operation": cast(trees.BeginCopy, request).tool if is_copy else request.operation,
            "arguments": arguments_of(request) or None,
            "job": call.job,
            "outcome": outcome,
            "duration_ms": round(duration_s * 1000),
            "approved": call.approved or None,
        }
        # If it has started a job, the job's own record has this.
        if call.job is None and isinstance(request, RunCommand | RunCode | StartCell):
            fields["command"] = request.script()[:_MAX_REFUSED_COMMAND_CHARS]
            fields["command_length"] = len(request.script())
        if (trail := call.trail()) is not None:
            trail.record("call", **fields)
        else:
            whose = {"tenant": call.tenant, "machine": getattr(request, "machine", None)}
            self._auditor.record("call", whose | fields)


def _only_takes_away(request: Request[Any]) -> bool:
    """These contain a machine or empty a disk, so they work while the audit log has no room."""
    match request:
        case SetEgress(allow=[]) | ExposePort(close=True) | SendToJob(signal="KILL", stdin=""):
            return True
        case DestroyMachine(replace_with=None) | SignalJob(signal="KILL"):
            return True
    return isinstance(
        request, ListMachines | SuspendMachine | PauseMachine | StopJob | DeleteSavedState
    )


def _only_reads(request: Request[Any]) -> bool:
    """These get work out of a machine, so they go on while the audit log cannot be written."""
    if isinstance(request, trees.BeginCopy):
        return request.tool == "copy_out"
    return isinstance(request, ReadFile | ReadJob | GetMachine | ListDirectory | StatFile)
