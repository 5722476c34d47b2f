"""A FUSE filesystem that is one file: https://man7.org/linux/man-pages/man4/fuse.4.html

The libraries for this need libfuse and a compiler, and own the process's loop. One file of a fixed
size takes only these few requests. The kernel frames them, so a VMM chooses no more than their
offsets, lengths and data.
"""

import errno
import mmap
import os
import stat
import struct
from collections.abc import Callable
from contextlib import suppress

from sandbox_core.engines.layers.block_map import BLOCK_BYTES
from sandbox_core.engines.layers.layered_file import LayeredFile
from sandbox_core.guest.agent import libc
from sandbox_core.system.files import PUNCH_HOLE

DEVICE = "/dev/fuse"

_MAX_WRITE_BYTES = 1024 * 1024
# What the kernel reads around each page that a guest's memory lacks.
_READ_AHEAD_BYTES = 64 * 1024
_VERSION = (7, 31)
_FEATURES = 1 | 1 << 5 | 1 << 22  # ASYNC_READ, BIG_WRITES, MAX_PAGES
_DIRECT_IO, _KEEP_CACHE = 1, 2
_SETS_SIZE = 1 << 3
_FOREVER_S = 2**32
_UNANSWERED = (2, 36, 42)  # FORGET, INTERRUPT, BATCH_FORGET

_REQUEST = struct.Struct("<IIQ24x")  # Its length, its kind and its id.
_REPLY = struct.Struct("<IiQ")  # Its length, an error and the request's id.
_INIT = struct.Struct("<IIIIHHIIH34x")
_ATTRIBUTES = struct.Struct("<Q8xQQ44xIIII4xI4x")
_NEW_ATTRIBUTES = struct.Struct("<I12xQ")
_OPENED = struct.Struct("<8xI4x")
_TRANSFER = struct.Struct("<8xQI20x")
_WRITTEN = struct.Struct("<I4x")
_FALLOCATE = struct.Struct("<8xQQI")
_STATFS = struct.Struct("<40xIII28x")


def mount(target: str) -> int:
    """Cover the file `target`. It answers only while a `FuseFile` has the returned descriptor."""
    device = os.open(DEVICE, os.O_RDWR | os.O_NONBLOCK)
    owner = f"user_id={os.geteuid()},group_id={os.getegid()}"
    # Under root a VMM is another user. No other user has this mount in its namespace.
    others = ",allow_other" if os.geteuid() == 0 else ""
    options = f"fd={device},rootmode={stat.S_IFREG:o},{owner}{others}"
    libc.mount("firecell", target, "fuse", libc.MS_NOSUID | libc.MS_NODEV | libc.MS_NOEXEC, options)
    return device


class FuseFile:
    """Only a file that is `mapped` goes through the kernel's cache, since its layers already do."""

    def __init__(self, device: int, file: LayeredFile, *, mapped: bool) -> None:
        self.may_truncate = False
        self._device = device
        self._file = file
        self._open_flags = _KEEP_CACHE if mapped else _DIRECT_IO
        self._buffer = memoryview(mmap.mmap(-1, _MAX_WRITE_BYTES + BLOCK_BYTES, mmap.MAP_PRIVATE))
        self._handlers: dict[int, Callable[[memoryview], bytes | None]] = {
            3: lambda _: self._attributes(file.size_bytes),  # GETATTR
            4: self._set_attributes,
            14: lambda _: _OPENED.pack(self._open_flags),  # OPEN
            15: lambda body: file.read(*_TRANSFER.unpack_from(body)),  # READ
            16: self._write,
            17: lambda _: _STATFS.pack(BLOCK_BYTES, 255, BLOCK_BYTES),  # STATFS
            18: lambda _: None,  # RELEASE
            20: lambda _: file.flush(),  # FSYNC
            26: self._init,
            43: self._fallocate,
        }

    def answer(self) -> None:
        """One request, if there is one."""
        try:
            os.readv(self._device, [self._buffer])
        except (BlockingIOError, FileNotFoundError):
            return
        length, kind, request_id = _REQUEST.unpack_from(self._buffer)
        if kind in _UNANSWERED:
            return
        body, failure = b"", errno.ENOSYS
        try:
            if (handler := self._handlers.get(kind)) is not None:
                body, failure = handler(self._buffer[_REQUEST.size : length]) or b"", 0
        except OSError as error:
            failure = error.errno or errno.EIO
        with suppress(FileNotFoundError):  # Whoever asked has been killed.
            header = _REPLY.pack(_REPLY.size + len(body), -failure, request_id)
            os.writev(self._device, [header, body])

    def _init(self, _: memoryview) -> bytes:
        most_pages = _MAX_WRITE_BYTES // BLOCK_BYTES
        sizes = (_MAX_WRITE_BYTES, 1, most_pages)
        return _INIT.pack(*_VERSION, _READ_AHEAD_BYTES, _FEATURES, 0, 0, *sizes)

    def _attributes(self, size_bytes: int) -> bytes:
        owner = (os.geteuid(), os.getegid())
        mode = stat.S_IFREG | 0o666
        return _ATTRIBUTES.pack(_FOREVER_S, 1, size_bytes, mode, 1, *owner, BLOCK_BYTES)

    def _set_attributes(self, body: memoryview) -> bytes:
        """Only the kernel's idea of the size changes."""
        which, size_bytes = _NEW_ATTRIBUTES.unpack_from(body)
        if not (self.may_truncate and which & _SETS_SIZE):
            raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))
        return self._attributes(min(size_bytes, self._file.size_bytes))

    def _write(self, body: memoryview) -> bytes:
        offset, length = _TRANSFER.unpack_from(body)
        self._file.write(offset, body[_TRANSFER.size :])
        return _WRITTEN.pack(length)

    def _fallocate(self, body: memoryview) -> None:
        offset, length, mode = _FALLOCATE.unpack_from(body)
        if mode != PUNCH_HOLE:
            raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))
        self._file.discard(offset, length)
