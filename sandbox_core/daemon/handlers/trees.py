"""The steps that copies are made of."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TypeVar

from anyio import to_thread

from sandbox_core.api import Result
from sandbox_core.api import trees as api
from sandbox_core.audit.auditor import Auditor
from sandbox_core.daemon.call import BaseCall, Call, handlers
from sandbox_core.errors import not_ready
from sandbox_core.guest.client import Agent
from sandbox_core.machines import copy_records, originals
from sandbox_core.machines.guest_files import GuestFiles
from sandbox_core.machines.machine import Machine

_T = TypeVar("_T")
_Reading = api.StatPath | api.ListDirectories | api.DigestFiles | api.GetFiles
_Writing = api.PutFiles | api.RemoveFiles | api.WritePart


@dataclass(frozen=True)
class _Generation:
    """A machine repeats a request that a restore cuts short, so each attempt is checked."""

    machine: Machine
    generation: str | None

    async def ask(self, call: Callable[[Agent], Awaitable[_T]], *, while_held: bool = False) -> _T:
        async def attempt(agent: Agent) -> _T:
            if self.generation not in (None, self.machine.lifecycle.generation):
                raise not_ready(
                    f"Machine `{self.machine.row.name}` was restored, rolled back, restarted or "
                    "moved during the copy, which is therefore incomplete. Copy again."
                )
            return await call(agent)

        return await self.machine.supervisor.ask(attempt, while_held=while_held)


@handlers.add
async def begin_copy(call: Call, request: api.BeginCopy) -> api.Begun:
    machine = await call.use(request.machine, request.user)
    return api.Begun(machine_id=machine.row.id, generation=machine.lifecycle.generation)


@handlers.add
async def end_copy(call: BaseCall, request: api.EndCopy, auditor: Auditor) -> Result:
    """Also for a machine that has been destroyed meanwhile."""
    whose = {"tenant": call.tenant, "who": call.caller.who}
    auditor.record("copy_ended", whose | request.model_dump())
    return Result()


@handlers.add
async def file_step(call: Call, request: _Reading | _Writing | api.DiscardUpload) -> Result:
    machine = await call.use(request.machine, request.user)
    writes = isinstance(request, _Writing)
    with machine.jobs.outside_rollback() if writes or request.generation else nullcontext():
        files = GuestFiles(_Generation(machine, request.generation), request.user)
        result = await files.do(request)
    if isinstance(request, api.PutFiles):
        await _keep_originals(machine, request.parts)
    return result


async def _keep_originals(machine: Machine, parts: list[api.Part]) -> None:
    if texts := list(filter(originals.is_worth_keeping, parts)):
        async with machine.supervisor.locked():
            await to_thread.run_sync(originals.keep, machine.supervisor.bundle, texts)


@handlers.add
async def get_records(call: Call, request: api.GetRecords) -> api.CopyRecords:
    supervisor = call.find(request.machine).supervisor
    async with supervisor.locked():
        return await to_thread.run_sync(copy_records.read, supervisor.bundle)


@handlers.add
async def update_records(call: Call, request: api.UpdateRecords) -> Result:
    machine = call.find(request.machine)
    async with machine.supervisor.locked():
        is_current = request.generation in (None, machine.lifecycle.generation)
        changes = request.records if is_current else {}, request.deliveries
        await to_thread.run_sync(copy_records.update, machine.supervisor.bundle, *changes)
    return Result()
