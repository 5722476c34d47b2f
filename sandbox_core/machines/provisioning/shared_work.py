"""Slow work that is done once for all the calls that need it."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

import anyio

from sandbox_core.concurrency.progress import Progress
from sandbox_core.concurrency.tasks import Background, Work

_PROGRESS_INTERVAL_S = 5

_Key = TypeVar("_Key")


@dataclass
class _Attempt:
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    ended: anyio.Event = field(default_factory=anyio.Event)
    failure: Exception | None = None


class SharedWork(Generic[_Key]):
    """It goes on if its callers give up, or it might never be seen to its end."""

    def __init__(self, background: Background, step: str) -> None:
        self._background = background
        self._step = step
        self.under_way: dict[_Key, _Attempt] = {}

    async def do(self, key: _Key, work: Work, progress: Progress) -> None:
        """Or wait for what is under way for this key. Each caller gets its failure."""
        if (attempt := self.under_way.get(key)) is None:
            attempt = self.under_way[key] = _Attempt()
            self._background.start_soon(self._run, key, work)
        while not attempt.ended.is_set():
            await progress(self._step)
            with anyio.move_on_after(_PROGRESS_INTERVAL_S):
                await attempt.ended.wait()
        if attempt.failure is not None:
            raise attempt.failure

    async def _run(self, key: _Key, work: Work) -> None:
        try:
            with self.under_way[key].scope:
                await work()
        except Exception as error:
            self.under_way[key].failure = error
        finally:
            self.under_way.pop(key).ended.set()
