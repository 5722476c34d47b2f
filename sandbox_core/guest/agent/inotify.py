"""Each name that changes in a directory that is watched. For gVisor, which has no fanotify."""

import os
import select
import struct
from collections.abc import Iterator

from . import libc
from .fanotify import EVENTS, MODIFY, OVERFLOW, FileEvent

_WATCH_FLAGS = 0x01000000 | 0x02000000  # ONLYDIR DONT_FOLLOW
_READ_BYTES = 64 * 1024
_MAX_CHUNKS = 256
# The watch, the mask, what pairs the halves of a move, and the length of the name that follows.
_EVENT = struct.Struct("=iIII")


def raw_events(chunk: bytes) -> Iterator[tuple[int, int, int, str]]:
    """As `_EVENT`, with the name in place of its length."""
    start = 0
    while start < len(chunk):
        watch, mask, cookie, length = _EVENT.unpack_from(chunk, start)
        start += _EVENT.size + length
        yield watch, mask, cookie, os.fsdecode(chunk[start - length : start].rstrip(b"\0"))


class Inotify:
    def __init__(self) -> None:
        self.descriptor = libc.inotify()
        self._poll = select.poll()
        self._poll.register(self.descriptor, select.POLLIN)

    def handle(self, path: str) -> bytes | None:
        """Watch a directory from now on. It has the same watch however it moves."""
        watch = libc.inotify_watch(self.descriptor, path, EVENTS | _WATCH_FLAGS)
        return None if watch is None else struct.pack("=i", watch)

    def take(self) -> list[bytes]:
        chunks: list[bytes] = []
        while self._poll.poll(0) and len(chunks) < _MAX_CHUNKS:
            chunks.append(os.read(self.descriptor, _READ_BYTES))
        return chunks

    @staticmethod
    def events(chunk: bytes) -> Iterator[FileEvent | None]:
        for watch, mask, _, name in raw_events(chunk):
            if mask & OVERFLOW:
                yield None
            elif name:  # What happens to a directory itself is also reported in its parent.
                yield FileEvent(struct.pack("=i", watch), name, bool(mask & MODIFY))
