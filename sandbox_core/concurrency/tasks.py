"""Doing several things at once."""

import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup

logger = logging.getLogger(__name__)

Work = Callable[[], Awaitable[object]]

_Arguments = TypeVarTuple("_Arguments")
_T = TypeVar("_T")


class Background:
    """Work that goes on until the process stops. A fault in it is logged, and ends nothing else."""

    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        # From then on a cancelled call is our doing, and not its caller's.
        self.is_stopping = False

    def start_soon(
        self, work: Callable[[*_Arguments], Awaitable[object]], *arguments: *_Arguments
    ) -> None:
        self._tasks.start_soon(_logging_faults, lambda: work(*arguments))

    def repeat(self, chore: Work, interval_s: float) -> None:
        async def loop() -> None:
            while True:
                await anyio.sleep(interval_s)
                await _logging_faults(chore)

        self._tasks.start_soon(loop)


async def _logging_faults(work: Work) -> None:
    try:
        await work()
    except Exception:
        logger.exception("Work in the background failed")


async def finish_in_thread(function: Callable[..., _T], *arguments: object) -> _T:
    """Run blocking clean-up, also when the caller has been cancelled."""
    with anyio.CancelScope(shield=True):
        result = await to_thread.run_sync(function, *arguments)
    return result


async def all_of(*works: Work) -> None:
    """The first failure cancels the others, and is raised as it is, not in a group."""
    await _run(works, first_is_enough=False)


async def first_of(*works: Work) -> Work | None:
    """As `all_of`, but returns the first that ends and cancels the others."""
    return await _run(works, first_is_enough=True)


async def _run(works: tuple[Work, ...], *, first_is_enough: bool) -> Work | None:
    failures: list[Exception] = []
    ended: list[Work] = []

    async def run(work: Work) -> None:
        try:
            await work()
            ended.append(work)
        except Exception as error:
            failures.append(error)
        if failures or first_is_enough:
            tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        for work in works:
            tasks.start_soon(run, work)
    if failures:
        raise failures[0]
    return ended[0] if ended else None
