"""Locks between processes, which the kernel releases when their holder dies."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_POLL_S = 0.005


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Yield whether the lock on `path` was taken. It is held until the block ends."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            taken = False
        else:
            taken = True
        yield taken
    finally:
        os.close(descriptor)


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
