"""Reading what a process has written to its private mapping of a file. This blocks.

https://docs.kernel.org/admin-guide/mm/pagemap.html
"""

import os
import re
from pathlib import Path

from sandbox_core.system.files import PAGE_BYTES, require_room

_ENTRY_BYTES = 8
_CHUNK_BYTES = 1024 * 1024
# From the top byte of an entry: 1 if the page is present or swapped, and is not the file's.
_IS_PRIVATE = bytes(bool(top & 0xC0 and not top & 0x20) for top in range(256))


def copy_private_pages(pid: int, mapped: Path, target: Path) -> None:
    """Write those pages into `target`, each at its offset. The process must leave them be.

    Raises LookupError unless the process maps the whole file.
    """
    with (
        Path(f"/proc/{pid}/pagemap").open("rb", buffering=0) as pagemap,
        Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory,
        target.open("r+b") as output,
    ):
        for offset, address, length in _mappings(pid, mapped):
            first, count = address // PAGE_BYTES, length // PAGE_BYTES
            entries = _read(pagemap.fileno(), count * _ENTRY_BYTES, first * _ENTRY_BYTES)
            private = entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES].translate(_IS_PRIVATE)
            require_room(target, private.count(1) * PAGE_BYTES)
            for run in re.finditer(b"\1{1,%d}" % (_CHUNK_BYTES // PAGE_BYTES), private):
                start, end = run.start() * PAGE_BYTES, run.end() * PAGE_BYTES
                output.seek(offset + start)
                output.write(_read(memory.fileno(), end - start, address + start))


def private_bytes(pid: int) -> int:
    """All the memory that a process shares with no file, which is at least what it has written."""
    status = Path(f"/proc/{pid}/status").read_bytes()
    return sum(int(kib) * 1024 for kib in re.findall(rb"(?m)^(?:RssAnon|VmSwap):\s*(\d+)", status))


def _read(descriptor: int, length: int, offset: int) -> bytes:
    data = os.pread(descriptor, length, offset)
    if len(data) != length:
        raise LookupError("the process ended while its memory was being read")
    return data


def _mappings(pid: int, mapped: Path) -> list[tuple[int, int, int]]:
    """The file offset, address and length of each part, which together cover the file once."""
    status, parts = mapped.stat(), []
    for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
        span, permissions, offset, _, inode, *path = line.split(maxsplit=5)
        # The device is left out of it, since btrfs and overlayfs report two different ones.
        is_the_file = int(inode) == status.st_ino and mapped.name.encode() in b"".join(path)
        if is_the_file and permissions == b"rw-p":
            start, end = (int(address, 16) for address in span.split(b"-"))
            parts.append((int(offset, 16), start, end - start))
    parts.sort()
    starts = [offset for offset, _, _ in parts]
    ends = [offset + length for offset, _, length in parts]
    if [*starts, status.st_size] != [0, *ends]:
        raise LookupError(f"the process does not map {mapped.name} whole")
    return parts
