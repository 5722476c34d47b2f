"""When a sandbox runs, pauses and ends.

One that is killed on timeout simply expires, so the daemon sees to that. One that is to pause, or
is paused, has all the life that policy allows, and `Lifecycle.run` pauses it when it is due.
"""

import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import datetime

import anyio

from mcp_server.http.auth.principal import Principal
from mcp_server.http.e2b.access import meant_for
from mcp_server.http.e2b.bodies import DEFAULT_TIMEOUT_S
from mcp_server.http.e2b.errors import not_running
from mcp_server.http.e2b.records import Records, SandboxRecord
from mcp_server.http.e2b.visits import Visits
from mcp_server.http.tenant_host import HostFor
from policies.names import is_name
from sandbox_core.api import Caller, Request
from sandbox_core.api.base import ResultT
from sandbox_core.api.daemon import IdentifyMachine
from sandbox_core.api.machines import DestroyMachine, ExtendMachine, GetMachine, MachineInfo
from sandbox_core.api.saving import ResumeMachine, SuspendMachine
from sandbox_core.concurrency.keyed_lock import KeyedLock
from sandbox_core.errors import FirecellError, not_found
from sandbox_core.tenants.policies import Policies

logger = logging.getLogger(__name__)

_TICK_S = 0.5
_AGAIN_S = 60
_UNDO_S = 10
# How often a record is compared with its machine, which others can destroy or extend.
_REVIEW_S = 3600
# For a call to reach the daemon, which counts a lifetime from its own now.
_SLACK_S = 5
_TIMER = Caller(who="e2b:timeout", hosted=True)


@dataclass(eq=False)
class Found:
    """A sandbox as one caller has found it."""

    # Who sees this machine alone.
    principal: Principal
    machine: MachineInfo
    record: SandboxRecord


def first_record(tenant: str, machine_id: str, machine: MachineInfo) -> SandboxRecord:
    """Of a machine that was made by other means."""
    return SandboxRecord(
        tenant=tenant,
        name=machine.machine,
        machine_id=machine_id,
        created_at=machine.created_at,
        template=machine.image,
        started_at=machine.created_at.timestamp(),
        born_at=machine.created_at.timestamp(),
    )


def seconds(moment: datetime | None) -> float | None:
    return None if moment is None else moment.timestamp()


def ends_at(machine: MachineInfo, record: SandboxRecord) -> float | None:
    return min(filter(None, (seconds(machine.expires_at), record.pause_at)), default=None)


@dataclass(eq=False)
class Lifecycle:
    _host_for: HostFor
    _policies: Policies
    _records: Records

    def __post_init__(self) -> None:
        self._locks = KeyedLock[str]()
        self._visits = Visits()

    async def call(self, principal: Principal, request: Request[ResultT]) -> ResultT:
        host = self._host_for(principal)
        return await host.call(principal.tenant, request, caller=principal.caller)

    async def _call_for_any_tool(self, principal: Principal, request: Request[ResultT]) -> ResultT:
        """For what the use of any tool does anyway: finding a machine, and waking it."""
        caller = principal.caller.model_copy(update={"tools": None})
        return await self._host_for(principal).call(principal.tenant, request, caller=caller)

    async def _identify(self, principal: Principal, name: str) -> str:
        if not is_name(name):
            raise not_found("There is no such sandbox. Its id is a machine's name.")
        return (await self._call_for_any_tool(principal, IdentifyMachine(machine=name))).machine_id

    @asynccontextmanager
    async def find(self, principal: Principal, name: str) -> AsyncIterator[Found]:
        """Nobody else pauses it, resumes it or sets its timeout meanwhile."""
        principal = meant_for(principal, machine_id := await self._identify(principal, name))
        async with self._locks.hold(machine_id):
            machine = await self._call_for_any_tool(principal, GetMachine(machine=name))
            record = await self._records.sandbox(machine_id)
            record = record or first_record(principal.tenant, machine_id, machine)
            # A fork that replaces its machine takes that one's name.
            yield Found(principal, machine, record.but(name=name))

    async def keep(self, found: Found) -> None:
        record = found.record
        await self._records.put_sandbox(record, record.pause_at or time.time() + _REVIEW_S)

    async def left_s(self, found: Found) -> int:
        """The longest life that policy still allows it."""
        limits = (await self._policies.current(found.record.tenant)).limits
        return int(limits.max_lifetime_s - (time.time() - found.record.born_at) - _SLACK_S)

    async def set_timeout(self, found: Found, timeout_s: int) -> None:
        lifetime_s, pause_at = timeout_s, None
        if found.record.pauses_on_timeout:
            lifetime_s, pause_at = max(timeout_s, await self.left_s(found)), time.time() + timeout_s
        await self._extend(found, lifetime_s)
        found.record = found.record.but(is_paused=False, pause_at=pause_at, timeout_s=timeout_s)
        await self.keep(found)

    async def connect(self, found: Found, timeout_s: int) -> None:
        """It never shortens the time of one that runs, or fails for want of time."""
        if found.record.is_paused:
            found.principal.caller.check_tool(ExtendMachine.operation)  # Before it is woken.
        if found.machine.state != "running":
            await self._call_for_any_tool(found.principal, ResumeMachine(machine=found.record.name))
        timeout_s = min(timeout_s, await self.left_s(found))
        end = ends_at(found.machine, found.record)
        if found.record.is_paused or (end is not None and end < time.time() + timeout_s):
            await self.set_timeout(found, timeout_s)

    async def pause(self, found: Found) -> None:
        before, suspend = found.record, SuspendMachine(machine=found.record.name, hibernate=True)
        found.principal.caller.check_tool(suspend.operation)
        found.record = before.but(is_paused=True, pause_at=None)
        try:
            # First, or it could expire while it is being saved, or be woken by a request inside it.
            await self.retain(found)
            await self._visits.end(before.machine_id)
            await self.call(found.principal, suspend)
        except BaseException:
            found.record = before
            with anyio.move_on_after(_UNDO_S, shield=True), suppress(FirecellError):
                await self._records.put_sandbox(before, time.time() + _AGAIN_S)
                if (expires_at := seconds(found.machine.expires_at)) is not None:
                    await self._extend(found, max(0, int(expires_at - time.time())))
            raise

    async def retain(self, found: Found) -> None:
        """Set when a paused one expires."""
        wanted_s = await self.left_s(found)
        try:
            await self._extend(found, min(wanted_s, found.record.retention_s or wanted_s))
        except FirecellError as error:
            # It keeps its expiry if the key may not extend it, or a tool forked it from an old one.
            if error.code != "policy_denied" or found.record.retention_s:
                raise
        await self.keep(found)

    async def _extend(self, found: Found, lifetime_s: int) -> None:
        if lifetime_s >= 0:  # Otherwise it is within its last seconds.
            request = ExtendMachine(machine=found.record.name, lifetime_s=max(1, lifetime_s))
            expires_at = (await self.call(found.principal, request)).expires_at
            found.record = found.record.but(expires_at=seconds(expires_at))

    async def kill(self, principal: Principal, name: str) -> None:
        """Without `find`, so that neither its lock nor a full audit log stands in the way."""
        machine_id = await self._identify(principal, name)
        await self.call(meant_for(principal, machine_id), DestroyMachine(machine=name))
        await self._records.forget_sandbox(machine_id)

    async def while_running(
        self, principal: Principal, name: str, work: Callable[[], Awaitable[None]]
    ) -> None:
        """A request inside a sandbox, which a pause keeps out or ends."""
        machine_id = principal.caller.meant_machine_id
        assert machine_id is not None
        while True:
            # Before the record is read, so that no pause can miss it.
            with self._visits.visit(machine_id) as scope:
                record = await self._records.sandbox(machine_id)
                if record is None or not record.is_paused:
                    return await work()
            if scope.cancelled_caught or not (record and record.auto_resume):
                raise not_running(name, "It is paused, until something connects to it")
            await self._resume_by_itself(principal, name)

    async def _resume_by_itself(self, principal: Principal, name: str) -> None:
        try:
            async with self.find(principal, name) as found:
                await self.connect(found, max(found.record.timeout_s, DEFAULT_TIMEOUT_S))
        except FirecellError as error:
            raise not_running(name) if error.code == "not_found" else error from None

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            while True:
                await anyio.sleep(_TICK_S)
                try:
                    due = await self._records.take_due(time.time(), time.time() + _AGAIN_S)
                except Exception:
                    logger.exception("The timeouts of E2B's sandboxes could not be read")
                    await anyio.sleep(_AGAIN_S)
                    continue
                for record in due:
                    tasks.start_soon(self._tend, record)

    async def _tend(self, record: SandboxRecord) -> None:
        """If this fails, the record comes due again."""
        try:
            await self._pause_or_forget(record)
        except FirecellError as error:
            logger.warning("The sandbox %s could not be tended: %s", record.name, error)
        except Exception:
            logger.exception("The sandbox %s could not be tended", record.name)

    async def _pause_or_forget(self, record: SandboxRecord) -> None:
        principal = meant_for(Principal(record.tenant, _TIMER), record.machine_id)
        try:
            async with self.find(principal, record.name) as found:
                is_due = (found.record.pause_at or math.inf) <= time.time()
                await (self.pause if is_due else self.keep)(found)
        except FirecellError as error:
            if error.code != "not_found":
                raise
            # Not before its time, since a cluster may have yet to hear from its node.
            if (record.expires_at or 0) < time.time():
                await self._records.forget_sandbox(record.machine_id)
