"""Looking at, arranging and watching files. Each request is the guest's action of that name."""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar, cast

import anyio

from sandbox_core.api import Request, Result
from sandbox_core.api import paths as api
from sandbox_core.daemon.call import Call, handlers
from sandbox_core.guest.client import ANSWER_TIMEOUT_S, Agent
from sandbox_core.machines.guest_files import GuestFiles
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.state import SUSPENDED

_T = TypeVar("_T")


@handlers.add
async def look(call: Call, request: api.StatFile | api.ListDirectory) -> Result:
    machine = await call.use(request.machine, request.user)
    files = GuestFiles(machine.supervisor, request.user)
    return await files.carry_out(cast(Request[Result], request), once=False)


@handlers.add
async def change(
    call: Call, request: api.MakeDirectory | api.MovePath | api.RemovePath | api.SetAttributes
) -> Result:
    machine = await call.use(request.machine, request.user)
    with machine.jobs.outside_rollback():
        files = GuestFiles(machine.supervisor, request.user)
        return await files.carry_out(cast(Request[Result], request), once=True)


@handlers.add
async def create_watch(call: Call, request: api.CreateWatch) -> api.CreatedWatch:
    machine, watch = await call.use(request.machine, request.user), secrets.token_hex(8)
    await GuestFiles(machine.supervisor, request.user).start_watch(request, watch)
    return api.CreatedWatch(watch=watch)


@dataclass(frozen=True)
class _WithoutWaking:
    machine: Machine

    async def ask(self, call: Callable[[Agent], Awaitable[_T]], *, while_held: bool = False) -> _T:
        return await self.machine.supervisor.ask(call, wake=False)


@handlers.add
async def read_watch(call: Call, request: api.ReadWatch) -> api.WatchEvents:
    machine = call.look_at(request.machine)
    (await call.limits()).check_boundary(machine.boundary)
    is_suspended = machine.lifecycle.state in SUSPENDED
    with anyio.move_on_after(request.wait_s + (0 if is_suspended else 2 * ANSWER_TIMEOUT_S)):
        files = GuestFiles(_WithoutWaking(machine), "agent")
        return await files.carry_out(request, once=request.offset is None)
    return api.WatchEvents(events=[], next_offset=request.offset or 0)


@handlers.add
async def remove_watch(call: Call, request: api.RemoveWatch) -> Result:
    """One that is left in a suspended machine makes way when its place is needed."""
    machine = call.look_at(request.machine)
    if machine.lifecycle.state not in SUSPENDED:
        with anyio.move_on_after(2 * ANSWER_TIMEOUT_S):
            await GuestFiles(_WithoutWaking(machine), "agent").carry_out(request, once=True)
    return Result()
