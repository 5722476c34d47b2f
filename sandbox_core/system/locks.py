"""Locks between processes, which the kernel releases when their holder dies."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sandbox_core.system.files import opened

_POLL_S = 0.005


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
