"""Locks between processes, which the kernel releases when their holder dies."""

import errno
import fcntl
import math
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import anyio

from sandbox_core.concurrency.progress import Progress
from sandbox_core.errors import not_ready
from sandbox_core.system.files import opened

_POLL_S = 0.005
_TURN_POLL_S = 0.2


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Yield whether the lock on `path` was taken. It is held until the block ends."""
    with opened(path, os.O_RDWR | os.O_CREAT) as descriptor:
        taken = False
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = True
        yield taken


@contextmanager
def wait_for_lock(path: Path, timeout_s: float) -> Iterator[None]:
    """Blocks. Raises OSError."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with try_lock(path) as taken:
            if taken:
                yield
                return
        time.sleep(_POLL_S)
    raise OSError(errno.EBUSY, f"another process holds {path}")


@asynccontextmanager
async def take_turn(
    path: Path, timeout_s: float, doing: str, progress: Progress
) -> AsyncIterator[None]:
    """For a step of set-up that another process may be `doing`. Only the wait has a deadline."""
    for attempt in range(math.ceil(timeout_s / _TURN_POLL_S) + 1):
        with try_lock(path) as taken:
            if taken:
                yield
                return
        if attempt == 0:
            await progress(f"Waiting for another process that is {doing}")
        await anyio.sleep(_TURN_POLL_S)
    raise not_ready(
        f"Another process has been {doing} for {timeout_s} s. End it, then run `firecell setup`."
    )
