"""Closing a descriptor on which another task may be waiting."""

import asyncio
from collections.abc import Callable

import anyio


def close_after_waiters(descriptor: int, close: Callable[[], None]) -> None:
    """They get anyio.ClosedResourceError, and `close` is called once they have left.

    As it leaves, anyio's waiter takes that number out of the event loop, whoever has it by then. If
    the number were free meanwhile, its next owner could lose its own wait and never wake.
    """
    anyio.notify_closing(descriptor)
    asyncio.get_running_loop().call_soon(close)
