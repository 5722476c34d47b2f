"""Git's index, where git cannot be asked: a guest's must never reach the host's git. No I/O.

The format is in gitformat-index(5).
"""

import hashlib
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from sandbox_core.workspace.compare.three_way import UNKNOWN, content_fingerprint
from sandbox_core.workspace.paths import MAX_PATH_BYTES, Parts

MAX_INDEX_BYTES = 64 * 1024 * 1024

_HEADER = struct.Struct(">4sII")
_MODE_AT, _ID_AT = 24, 40
_ASSUME_UNCHANGED, _EXTENDED = 0x80, 0x40


class _IndexEntry(NamedTuple):
    path: Parts
    meaning: bytes
    """All but its cache of the file's times and inode, which even `git status` rewrites."""
    flags_at: int


def fingerprint(index: bytes) -> str:
    try:
        return content_fingerprint((each.meaning for each in _entries(index)), executable=False)
    except ValueError:
        return UNKNOWN


def lists(index: bytes, wanted: Callable[[Parts], bool]) -> set[Parts]:
    """Raises ValueError."""
    return {entry.path for entry in _entries(index) if wanted(entry.path)}


def assume_unchanged(index: bytes, wanted: Callable[[Parts], bool]) -> bytes:
    """As `git update-index --assume-unchanged`. Raises ValueError."""
    checksum = _checksum_for(index)
    body = bytearray(index[: -checksum.digest_size])
    for entry in _entries(index):
        if wanted(entry.path):
            body[entry.flags_at] |= _ASSUME_UNCHANGED
    if index.startswith(body):
        return index
    checksum.update(body)
    return bytes(body) + checksum.digest()


def _checksum_for(index: bytes) -> "hashlib._Hash":
    is_sha256 = hashlib.sha256(index[:-32]).digest() == index[-32:]
    return hashlib.new("sha256" if is_sha256 else "sha1")


def _entries(index: bytes) -> Iterator[_IndexEntry]:
    id_bytes = _checksum_for(index).digest_size
    if len(index) < _HEADER.size + id_bytes:
        raise ValueError("too short")
    signature, version, count = _HEADER.unpack_from(index)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("not an index")
    start, name, end = _HEADER.size, b"", len(index) - id_bytes
    for _ in range(count):
        flags_at = start + _ID_AT + id_bytes
        if flags_at + 2 >= end:
            raise ValueError("cut short")
        name_at = flags_at + (4 if index[flags_at] & _EXTENDED else 2)
        fields = index[start + _MODE_AT : start + _MODE_AT + 4] + index[start + _ID_AT : name_at]
        if version == 4:  # A name is the last one, less some bytes, and then some more.
            dropped_bytes, name_at = index[name_at], name_at + 1
            if dropped_bytes & 0x80:  # Two bytes are enough for any path.
                dropped_bytes = ((dropped_bytes & 0x7F) + 1 << 7) + index[name_at]
                name_at += 1
            name = name[: len(name) - dropped_bytes]
        name_end = index.index(b"\0", name_at, end)
        name = (name if version == 4 else b"") + index[name_at:name_end]
        if len(name) > MAX_PATH_BYTES:
            raise ValueError("a path is too long")
        path = tuple(name.decode(errors="surrogateescape").split("/"))
        yield _IndexEntry(path, fields + name + b"\0", flags_at)
        start = name_end + 1 if version == 4 else start + (name_end - start + 8 & ~7)
