"""Slow work that goes on in the background, however soon those who wait for it give up."""

import logging
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import anyio

from sandbox_core.concurrency.progress import Progress
from sandbox_core.concurrency.tasks import Background
from sandbox_core.errors import FirecellError, HostFaultError

logger = logging.getLogger(__name__)

# Under the minute after which some MCP clients give up on a call.
WAIT_S = 40
_PROGRESS_INTERVAL_S = 1

_T = TypeVar("_T")


class Preparation(Generic[_T]):
    def __init__(
        self,
        work: Callable[[Progress], Awaitable[_T]],
        background: Background,
        what: str,
        command: str,
    ) -> None:
        """`what` says what is going on. The operator can do the same with `command`."""
        self._work = work
        self._background = background
        self._what = what
        self._command = command
        self._attempt: anyio.Event | None = None
        self._result: _T | None = None
        self._failure: str | None = None
        self.step = "Starting"

    @property
    def result(self) -> _T | None:
        return self._result

    def start(self) -> anyio.Event:
        """Begin an attempt unless one is under way. A failed one is not final: `setup` may run."""
        if self._attempt is None or self._attempt.is_set():
            self._attempt, self._result, self._failure = anyio.Event(), None, None
            self._background.start_soon(self._run, self._attempt)
        return self._attempt

    async def wait(self, progress: Progress) -> _T:
        if self._result is not None:
            return self._result
        attempt = self.start()
        with anyio.move_on_after(WAIT_S):
            while not attempt.is_set():
                await progress(self.step)
                with anyio.move_on_after(_PROGRESS_INTERVAL_S):
                    await attempt.wait()
        if self._result is not None:
            return self._result
        raise HostFaultError(
            "not_ready",
            self._failure
            or f"{self._what} {self.step}. Call again, or run `{self._command}` to watch.",
        )

    async def _run(self, attempt: anyio.Event) -> None:
        try:
            self._result = await self._work(self._note)
            self.step = "Ready"
        except Exception as error:
            logger.warning("Not ready: %s", error, exc_info=not isinstance(error, FirecellError))
            message = error.message if isinstance(error, FirecellError) else repr(error)
            if self._command not in message:
                message += f"\nRun `{self._command}`, then call again."
            self._failure = self.step = message
        finally:
            attempt.set()

    async def _note(self, step: str) -> None:
        logger.info("%s", step)
        self.step = step
