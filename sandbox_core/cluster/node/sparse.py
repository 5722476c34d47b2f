"""A sparse file as a series of chunks, and their hash. Everything here blocks.

Pages of zeros are left out, so the chunks are the same however a filesystem has laid the file out.
"""

import functools
import hashlib
import os
import struct
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sandbox_core.system.files import PAGE_BYTES, extents, write_at

_WINDOW_BYTES = 1024 * 1024
# A chunk is any number of runs: an offset, a length, and that many bytes.
_RUN = struct.Struct(">QI")
_ZEROS = bytes(PAGE_BYTES)
_REMEMBERED_FILES = 4096


class Summary(NamedTuple):
    size_bytes: int
    chunks_bytes: int
    sha256: str


def chunks(path: Path) -> Generator[bytes]:
    with path.open("rb", buffering=0) as file:
        next_window = 0
        for start, end in extents(file.fileno()):
            first = max(next_window, start - start % _WINDOW_BYTES)
            for window in range(first, end, _WINDOW_BYTES):
                next_window = window + _WINDOW_BYTES
                if chunk := _runs(os.pread(file.fileno(), _WINDOW_BYTES, window), window):
                    yield chunk


def _runs(data: bytes, offset: int) -> bytes:
    parts, start = list[bytes](), None
    for at in range(0, len(data) + PAGE_BYTES, PAGE_BYTES):
        page = data[at : at + PAGE_BYTES]
        if page != _ZEROS[: len(page)]:
            start = at if start is None else start
        elif start is not None:
            run = data[start:at]
            parts += _RUN.pack(offset + start, len(run)), run
            start = None
    return b"".join(parts)


@dataclass(frozen=True)
class _FileVersion:
    """Equal for every name of one file, for as long as that has not changed."""

    path: Path = field(compare=False)
    size_bytes: int
    inode: tuple[int, int]
    changed_ns: int


def summarize(path: Path) -> Summary:
    status = path.stat()
    inode = status.st_dev, status.st_ino
    return _summarize(_FileVersion(path, status.st_size, inode, status.st_mtime_ns))


@functools.lru_cache(_REMEMBERED_FILES)
def _summarize(version: _FileVersion) -> Summary:
    digest, chunks_bytes = hashlib.sha256(version.size_bytes.to_bytes(8)), 0
    for chunk in chunks(version.path):
        digest.update(chunk)
        chunks_bytes += len(chunk)
    return Summary(version.size_bytes, chunks_bytes, digest.hexdigest())


class DamagedError(Exception):
    pass


class Writer:
    """Makes a file from its chunks. If any step raises, the caller must remove the file."""

    def __init__(self, path: Path, expected: Summary) -> None:
        self._expected = expected
        self._digest = hashlib.sha256(expected.size_bytes.to_bytes(8))
        self._left_bytes = expected.chunks_bytes
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)

    def write(self, chunk: bytes) -> None:
        self._digest.update(chunk)
        self._left_bytes -= len(chunk)
        rest = memoryview(chunk)
        while rest:
            if len(rest) < _RUN.size or self._left_bytes < 0:
                raise DamagedError
            offset, length = _RUN.unpack_from(rest)
            run, rest = rest[_RUN.size : _RUN.size + length], rest[_RUN.size + length :]
            if offset + length > self._expected.size_bytes:
                raise DamagedError
            write_at(self._descriptor, run, offset)

    def finish(self) -> None:
        if self._left_bytes or self._digest.hexdigest() != self._expected.sha256:
            raise DamagedError
        os.ftruncate(self._descriptor, self._expected.size_bytes)

    def close(self) -> None:
        os.close(self._descriptor)
