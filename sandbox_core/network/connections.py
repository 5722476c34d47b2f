"""Accepting connections, and ending those that are no longer allowed."""

import logging
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import anyio

from sandbox_core.network.streams import FairScheduler, Flow

logger = logging.getLogger(__name__)

_ACCEPT_RETRY_S = 0.1


async def accept(listener: socket.socket) -> socket.socket:
    while True:
        try:
            return listener.accept()[0]
        except BlockingIOError:
            await anyio.wait_readable(listener)


async def accept_each(
    accept: Callable[[], Awaitable[socket.socket]],
    handle: Callable[[socket.socket], Awaitable[None]],
    scheduler: FairScheduler,
) -> None:
    """Until cancelled, or `accept` raises ClosedResourceError. Either ends every connection."""

    async def guarded(accepted: socket.socket) -> None:
        with accepted:
            try:
                await handle(accepted)
            except OSError:
                pass  # One end has gone, or has been too slow.
            except Exception:
                logger.exception("A connection was cut by a fault")

    async with anyio.create_task_group() as tasks:
        while not tasks.cancel_scope.cancel_called:
            await scheduler.take()
            try:
                tasks.start_soon(guarded, await accept())
            except anyio.ClosedResourceError:
                tasks.cancel_scope.cancel()
            except OSError:  # Out of descriptors, most likely. That passes.
                await anyio.sleep(_ACCEPT_RETRY_S)


class OpenConnections:
    def __init__(self) -> None:
        self._checks: dict[Flow, Callable[[], bool]] = {}

    @contextmanager
    def hold(self, flow: Flow, is_allowed: Callable[[], bool]) -> Iterator[None]:
        """The block is cancelled when it has been idle for too long, or fails a review."""
        self._checks[flow] = is_allowed
        try:
            with flow.scope:
                yield
        finally:
            del self._checks[flow]

    def review(self) -> None:
        for flow, is_allowed in self._checks.items():
            try:
                allowed = is_allowed()
            except Exception:
                logger.exception("A connection could not be reviewed, and is cut")
                allowed = False
            if not allowed:
                flow.scope.cancel()
