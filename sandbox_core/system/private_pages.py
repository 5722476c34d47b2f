"""Reading what a process has written to its private mapping of a file. This blocks.

https://docs.kernel.org/admin-guide/mm/pagemap.html
"""

import os
import re
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import NamedTuple

from sandbox_core.system.files import PAGE_BYTES

_ENTRY_BYTES = 8
_CHUNK_BYTES = 1024 * 1024
# From the top byte of an entry: 1 if the page is present or swapped, and is not the file's.
_IS_PRIVATE = bytes(bool(top & 0xC0 and not top & 0x20) for top in range(256))


class PrivateRange(NamedTuple):
    offset: int
    address: int
    size_bytes: int


def private_ranges(pid: int, name: str, size_bytes: int) -> list[PrivateRange]:
    """Raises LookupError unless the process maps the whole of a file with that name and size."""
    found = []
    with Path(f"/proc/{pid}/pagemap").open("rb", buffering=0) as pagemap:
        for offset, address, length in _mappings(pid, name, size_bytes):
            first, count = address // PAGE_BYTES, length // PAGE_BYTES
            entries = _read(pagemap.fileno(), count * _ENTRY_BYTES, first * _ENTRY_BYTES)
            private = entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES].translate(_IS_PRIVATE)
            for run in re.finditer(b"\1\1{0,%d}" % (_CHUNK_BYTES // PAGE_BYTES - 1), private):
                start, end = run.start() * PAGE_BYTES, run.end() * PAGE_BYTES
                found.append(PrivateRange(offset + start, address + start, end - start))
    return found


def read_ranges(pid: int, ranges: Iterable[PrivateRange]) -> Generator[tuple[int, bytes]]:
    """Each with its offset in the file. The process must leave them be."""
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        for each in ranges:
            yield each.offset, _read(memory.fileno(), each.size_bytes, each.address)


def peak_bytes(pid: int) -> int:
    """The most memory that a process has had at one time."""
    status = Path(f"/proc/{pid}/status").read_bytes()
    return sum(int(kib) * 1024 for kib in re.findall(rb"(?m)^(?:VmHWM|VmSwap):\s*(\d+)", status))


def _read(descriptor: int, length: int, offset: int) -> bytes:
    data = os.pread(descriptor, length, offset)
    if len(data) != length:
        raise LookupError("the process ended while its memory was being read")
    return data


def _mappings(pid: int, name: str, size_bytes: int) -> list[tuple[int, int, int]]:
    """The file offset, address and length of each part, which together cover the file once."""
    parts = []
    for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
        span, permissions, offset, *_ = line.split()
        if permissions == b"rw-p" and line.endswith(f"/{name}".encode()):
            start, end = (int(address, 16) for address in span.split(b"-"))
            parts.append((int(offset, 16), start, end - start))
    parts.sort()
    starts = [offset for offset, _, _ in parts]
    ends = [offset + length for offset, _, length in parts]
    if [*starts, size_bytes] != [0, *ends]:
        raise LookupError(f"the process does not map {name} whole")
    return parts
