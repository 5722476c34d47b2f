"""The kernel's word of each name that changes on a filesystem. See fanotify(7)."""

import os
import select
import struct
from collections.abc import Iterator
from typing import NamedTuple

from . import libc

_INIT_FLAGS = 0x1 | 0x2 | 0x400 | 0x800  # CLOEXEC NONBLOCK REPORT_DIR_FID REPORT_NAME
_MARK_FLAGS = 0x1 | 0x100  # ADD FILESYSTEM
MODIFY = 0x2
# MODIFY ATTRIB CLOSE_WRITE MOVED_FROM MOVED_TO CREATE DELETE. inotify has the same bits.
EVENTS = MODIFY | 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200
_ALSO_DIRECTORIES = 0x40000000
OVERFLOW = 0x4000
_MAX_QUEUED_EVENTS = 65536
_READ_BYTES = 64 * 1024

# The event's length and mask, then, after the header of its record, the length of the handle.
_EVENT = struct.Struct("=I4xQ")
_HANDLE_BYTES = struct.Struct("=36xI4x")


class FileEvent(NamedTuple):
    directory: bytes
    """As `handle` gives it."""
    name: str
    written: bool


class Fanotify:
    def __init__(self, path: str) -> None:
        with open("/proc/sys/fs/fanotify/max_queued_events", "w", encoding="ascii") as file:
            file.write(str(_MAX_QUEUED_EVENTS))
        self.descriptor = libc.fanotify(_INIT_FLAGS, _MARK_FLAGS, EVENTS | _ALSO_DIRECTORIES, path)
        self._poll = select.poll()
        self._poll.register(self.descriptor, select.POLLIN)

    handle = staticmethod(libc.file_handle)

    def take(self) -> list[bytes]:
        """What is queued now. Cheap, and the work is left to `events`."""
        chunks: list[bytes] = []
        # Bounded, since programs on other processors can add to the queue as fast as this.
        while self._poll.poll(0) and len(chunks) < _MAX_QUEUED_EVENTS // 256:
            chunks.append(os.read(self.descriptor, _READ_BYTES))
        return chunks

    @staticmethod
    def events(chunk: bytes) -> Iterator[FileEvent | None]:
        """None means that events were lost."""
        start = 0
        while start < len(chunk):
            length, mask = _EVENT.unpack_from(chunk, start)
            if mask & OVERFLOW:
                yield None
            else:
                handle = start + _HANDLE_BYTES.size
                name = handle + _HANDLE_BYTES.unpack_from(chunk, start)[0]
                text = os.fsdecode(chunk[name : chunk.index(0, name)])
                yield FileEvent(chunk[handle:name], text, bool(mask & MODIFY))
            start += length
