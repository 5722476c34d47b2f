"""The agent's ends of a job's standard streams."""

import fcntl
import os
import select
from collections.abc import Callable
from contextlib import suppress

from .loop import Loop
from .protocol import (
    KEPT_HEAD_BYTES,
    KEPT_TAIL_BYTES,
    MAX_PENDING_STDIN_BYTES,
    MAX_UNREAD_BYTES,
    RefusedError,
)

_PIPE_BYTES = 64 * 1024
_FLOOD_PIPE_BYTES = 1024 * 1024


class JobOutput:
    """Reads a stream, and keeps its start, its end, and all that a reader has yet to take."""

    def __init__(self, loop: Loop, descriptor: int | None, on_change: Callable[[], None]) -> None:
        self._loop = loop
        self._descriptor = descriptor
        self._on_change = on_change
        self._read_bytes = _PIPE_BYTES
        self._keeping = True
        self.head = bytearray()
        self.tail = bytearray()
        self.size_bytes = 0
        self.held = False
        self._unread_from: int | None = None
        self._most_unread_bytes = MAX_UNREAD_BYTES
        self._flood_bytes = _FLOOD_PIPE_BYTES
        if descriptor is not None:
            loop.watch(descriptor, select.EPOLLIN, self._on_readable)

    @property
    def ended(self) -> bool:
        return self._descriptor is None

    def stay_within_the_tail(self) -> None:
        """For a job that may be rolled back, after which its reader has only the job's result."""
        self._most_unread_bytes, self._flood_bytes = KEPT_TAIL_BYTES // 2, _PIPE_BYTES

    def keep_from(self, offset: int | None) -> None:
        """Keep all from there on, and have the job wait while that is much."""
        self._unread_from = offset
        unread_bytes = 0 if offset is None else self.size_bytes - offset
        del self.tail[: -max(KEPT_TAIL_BYTES, unread_bytes)]
        self.hold(unread_bytes >= self._most_unread_bytes)

    def hold(self, held: bool) -> None:
        if held != self.held and self._descriptor is not None:
            self._loop.unwatch(self._descriptor)
            if not held:
                self._loop.watch(self._descriptor, select.EPOLLIN, self._on_readable)
        self.held = held

    def _on_readable(self) -> None:
        self.read()
        if self._keeping:
            self._on_change()

    def read(self) -> bool:
        """Read once, and say whether there was anything."""
        if self._descriptor is None:
            return False
        try:
            data = os.read(self._descriptor, self._read_bytes)
        except BlockingIOError:
            return False
        except OSError:  # How a terminal says that its last user has gone.
            data = b""
        if not data:
            self._loop.unwatch(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None
            return False
        if len(data) == _PIPE_BYTES == self._read_bytes < self._flood_bytes:
            self._read_bytes = self._flood_bytes
            with suppress(OSError):
                fcntl.fcntl(self._descriptor, fcntl.F_SETPIPE_SZ, self._flood_bytes)
        if self._keeping:
            self._keep(data)
        return True

    def _keep(self, data: bytes) -> None:
        self.size_bytes += len(data)
        room = KEPT_HEAD_BYTES - len(self.head)
        self.head += data[:room]
        self.tail += memoryview(data)[room:]
        self.keep_from(self._unread_from)

    def catch_up(self) -> None:
        """Take what has been written, also while the job is held."""
        # No pipe or terminal holds more, and a child that writes without pause must not hold us.
        most_bytes = self.size_bytes + _FLOOD_PIPE_BYTES
        while self.size_bytes < most_bytes and self.read():
            pass

    def discard_the_rest(self) -> None:
        """Children left in the background still write here. Closing it would kill them."""
        self._keeping = False

    def free(self) -> None:
        self.discard_the_rest()
        self.head = self.tail = bytearray()


class JobInput:
    """Writes to a job's stdin as fast as the job reads."""

    def __init__(self, loop: Loop, descriptor: int | None) -> None:
        self._loop = loop
        self._descriptor = descriptor
        self._pending = bytearray()
        self._closing = False
        # Called whenever nothing is pending any more.
        self.on_empty: Callable[[], None] = lambda: None

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None and not self._closing

    @property
    def is_empty(self) -> bool:
        return not self._pending

    def write(self, data: bytes, *, close: bool) -> None:
        if data and not self.is_open:
            raise RefusedError("stdin_closed")
        # One write is bounded by its frame, and may be over the limit by a terminal's Ctrl-Ds.
        if self._pending and len(self._pending) + len(data) > MAX_PENDING_STDIN_BYTES:
            raise RefusedError("stdin_full")
        self._pending += data
        self._closing |= close
        self._flush()

    def _flush(self) -> None:
        if self._descriptor is None:
            return
        self._loop.unwatch(self._descriptor)
        try:
            while self._pending:
                del self._pending[: os.write(self._descriptor, self._pending)]
        except BlockingIOError:
            self._loop.watch(self._descriptor, select.EPOLLOUT, self._flush)
            return
        except OSError:
            self._closing = True
        if self._closing:
            self.close()
        else:
            self.on_empty()

    def close(self) -> None:
        self._pending.clear()
        if self._descriptor is not None:
            self._loop.unwatch(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None
        self.on_empty()
