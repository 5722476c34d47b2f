"""Doing several things at once."""

from collections.abc import Awaitable, Callable

import anyio

Work = Callable[[], Awaitable[object]]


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
