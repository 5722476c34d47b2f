"""The steps that copies are made of."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

from anyio import to_thread

from sandbox_core.api import Result
from sandbox_core.api import trees as api
from sandbox_core.audit.auditor import Auditor
from sandbox_core.daemon.call import Call, handlers
from sandbox_core.engines.bundle import BASELINE, DELIVERIES, Bundle
from sandbox_core.errors import FirecellError
from sandbox_core.guest.client import Agent
from sandbox_core.machines import baseline
from sandbox_core.machines.guest_files import GuestFiles
from sandbox_core.machines.machine import Machine

_T = TypeVar("_T")


@dataclass(frozen=True)
class _Generation:
    """A machine repeats a request that a restore cuts short, so each attempt is checked."""

    machine: Machine
    generation: str | None

    async def ask(self, call: Callable[[Agent], Awaitable[_T]], *, while_held: bool = False) -> _T:
        async def attempt(agent: Agent) -> _T:
            if self.generation not in (None, self.machine.lifecycle.generation):
                raise FirecellError(
                    "not_ready",
                    f"Machine `{self.machine.row.name}` was restored, rolled back, restarted or "
                    "moved during the copy, which is therefore incomplete. Copy again.",
                )
            return await call(agent)

        return await self.machine.supervisor.ask(attempt, while_held=while_held)


@asynccontextmanager
async def _files(
    call: Call, step: api.FileStep[Any], *, writes: bool = False
) -> AsyncIterator[GuestFiles]:
    machine = await call.use(step.machine, step.user)
    with machine.jobs.outside_rollback() if writes or step.generation else nullcontext():
        yield GuestFiles(_Generation(machine, step.generation), step.user)


@handlers.add
async def begin_copy(call: Call, request: api.BeginCopy) -> api.Begun:
    machine = await call.use(request.machine, request.user)
    return api.Begun(machine_id=machine.row.id, generation=machine.lifecycle.generation)


@handlers.add
async def end_copy(call: Call, request: api.EndCopy, auditor: Auditor) -> Result:
    """Also for a machine that has been destroyed meanwhile."""
    whose = {"tenant": call.tenant, "who": call.caller.who}
    auditor.record("copy_ended", whose | request.model_dump())
    return Result()


@handlers.add
async def stat_path(call: Call, request: api.StatPath) -> api.PathStatus:
    async with _files(call, request) as files:
        return await files.stat(request.path)


@handlers.add
async def list_directories(call: Call, request: api.ListDirectories) -> api.Listings:
    async with _files(call, request) as files:
        return await files.list_directories(request.paths, request.skip)


@handlers.add
async def digest_files(call: Call, request: api.DigestFiles) -> api.Digests:
    async with _files(call, request) as files:
        return await files.digest(request.paths)


@handlers.add
async def get_files(call: Call, request: api.GetFiles) -> api.Pieces:
    async with _files(call, request) as files:
        return await files.get(request.spans)


@handlers.add
async def put_files(call: Call, request: api.PutFiles) -> Result:
    async with _files(call, request, writes=True) as files:
        await files.put(request.upload, request.parts)
    return Result()


@handlers.add
async def remove_files(call: Call, request: api.RemoveFiles) -> Result:
    async with _files(call, request, writes=True) as files:
        await files.remove(request.versions, request.keep)
    return Result()


@handlers.add
async def write_part(call: Call, request: api.WritePart) -> Result:
    async with _files(call, request, writes=True) as files:
        await files.write_part(
            request.upload, request.path, request.offset_bytes, request.data, request.last, None
        )
    return Result()


@handlers.add
async def discard_upload(call: Call, request: api.DiscardUpload) -> Result:
    async with _files(call, request) as files:
        await files.discard(request.upload, request.path)
    return Result()


async def _with_bundle(machine: Machine, work: Callable[[Bundle], _T]) -> _T:
    async with machine.supervisor.locked():
        return await to_thread.run_sync(work, machine.supervisor.bundle)


@handlers.add
async def get_baseline(call: Call, request: api.GetBaseline) -> api.Baseline:
    def read(bundle: Bundle) -> api.Baseline:
        return api.Baseline(
            records=baseline.read(bundle / BASELINE), deliveries=baseline.read(bundle / DELIVERIES)
        )

    return await _with_bundle(call.find(request.machine), read)


@handlers.add
async def update_baseline(call: Call, request: api.UpdateBaseline) -> Result:
    machine = call.find(request.machine)

    def update(bundle: Bundle) -> None:
        baseline.update(bundle / DELIVERIES, request.deliveries)
        if request.generation in (None, machine.lifecycle.generation):
            baseline.update(bundle / BASELINE, request.records)

    await _with_bundle(machine, update)
    return Result()
