"""The last step of copy_out: fetching what was decided on, and writing it.

All is fetched to one nameless file first. So a machine that changes, fails or is restored in the
meantime leaves the host's files as they were.
"""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from anyio import from_thread, to_thread

from sandbox_core.api.trees import MAX_BATCH_BYTES
from sandbox_core.errors import limit_reached
from sandbox_core.workspace import limits
from sandbox_core.workspace.compare.records import BaseRecords
from sandbox_core.workspace.copy_out.links import is_safe_link
from sandbox_core.workspace.copy_out.scan import GuestEntry, GuestScan
from sandbox_core.workspace.copy_out.staging import place_file, place_link, remove
from sandbox_core.workspace.host_tree import HostTree
from sandbox_core.workspace.paths import Parts
from sandbox_core.workspace.protection import Protection
from sandbox_core.workspace.summary import INCOMPLETE, CopySummary, Reason

# What even an empty directory takes of a disk.
_BLOCK_BYTES = 4096
# These concern one path. Any other error, such as a full disk, ends the copy.
_PATH_ERRORS = (errno.EACCES, errno.EPERM, errno.EINVAL, errno.EILSEQ, errno.ENAMETOOLONG)
_NOT_DELETED = (
    f"{INCOMPLETE}. What is in `deleted` is still on the host, since it may have become something "
    "that did not come out. Name in `exclude` what is skipped or in conflict, and copy again."
)


@dataclass(frozen=True, slots=True)
class PlannedWrite:
    item: GuestEntry
    expected: os.stat_result | None = None
    """What the host had there when it was decided to replace that."""
    replaced: str | None = None
    """Its fingerprint."""


@dataclass(frozen=True, slots=True)
class PlannedRemoval:
    path: Parts
    expected: os.stat_result
    fingerprint: str


@dataclass(frozen=True)
class HostWriter:
    """What is not async blocks."""

    scan: GuestScan
    tree: HostTree
    destination: Parts
    protection: Protection
    bases: BaseRecords
    summary: CopySummary

    async def write(self, writes: list[PlannedWrite], removals: list[PlannedRemoval]) -> None:
        """Removals come last, so that a renamed file is never missing under both names."""
        if writes:
            await self._write(writes)
        elif removals:
            await self.scan.confirm()
        await to_thread.run_sync(self._remove, removals)

    async def _write(self, writes: list[PlannedWrite]) -> None:
        await to_thread.run_sync(self._check_room, writes)
        # Backwards, so that the spool can be cut shorter as each file is written from its end.
        files = {each.item: each for each in reversed(writes) if each.item.kind == "file"}
        with await to_thread.run_sync(self.tree.nameless_file, self.destination) as spool:
            fetched = [files[item] for item in await self._fetch(files, spool)]
            await self.scan.confirm()
            await to_thread.run_sync(self._write_files, fetched[::-1], spool)
        await to_thread.run_sync(self._write_the_rest, writes)

    def _check_room(self, writes: list[PlannedWrite]) -> None:
        sizes = [write.item.size_bytes for write in writes]
        limits.check_size(sum(sizes))
        needed_bytes = sum(sizes) + max(sizes) + len(writes) * _BLOCK_BYTES
        # Less is asked of a small copy, which may be how work is rescued from a full disk.
        needed_bytes += min(needed_bytes, limits.MIN_FREE_BYTES)
        if self.tree.free_bytes(self.destination) < needed_bytes:
            raise limit_reached(
                f"This copy needs {needed_bytes} free bytes on the host's disk, so nothing was "
                "copied. Copy less, or ask the user to make room."
            )

    async def _fetch(self, files: Iterable[GuestEntry], spool: IO[bytes]) -> list[GuestEntry]:
        """Returns those that could be read."""
        fetched, held = [], bytearray()
        async for file, first in self.scan.starts(files):
            if first.problem is not None:
                self.summary.skip(file.path, Reason.UNREADABLE)
                continue
            async with self.scan.content(file, first) as content:
                async for data in content:
                    held += data
                    if len(held) >= MAX_BATCH_BYTES:
                        await self._spool(held, spool)
            fetched.append(file)
        await self._spool(held, spool)
        return fetched

    async def _spool(self, held: bytearray, spool: IO[bytes]) -> None:
        await to_thread.run_sync(spool.write, held)
        await self.summary.advance("bytes copied", len(held))
        held.clear()

    def _write_files(self, writes: list[PlannedWrite], spool: IO[bytes]) -> None:
        start = spool.tell()
        for write in writes:
            item = write.item
            start -= item.size_bytes
            spool.seek(start)
            path = self.destination + item.path
            with self._writing(item.path):
                placed = place_file(self.tree, path, spool, item.executable, write.expected)
                self._record(write, placed)
            spool.truncate(start)

    def _write_the_rest(self, writes: list[PlannedWrite]) -> None:
        tree, destination = self.tree, self.destination
        for item in (write.item for write in writes if write.item.kind == "directory"):
            with self._writing(item.path), tree.directory(destination + item.path, make=True):
                pass
        # Last, since a link is judged by the directories that it passes through.
        for write in (write for write in writes if write.item.kind == "link"):
            path, target = write.item.path, write.item.target
            with self._writing(path):
                if is_safe_link(tree, self.protection, destination, path, target):
                    placed = place_link(tree, destination + path, target, write.expected)
                    self._record(write, placed)
                else:
                    self.summary.skip(path, Reason.UNSAFE_LINK)

    def _has_left_something_behind(self) -> bool:
        """If so, it may be a deleted file under a new name."""
        known = self.bases.known()
        known |= {path[:depth] for path in known for depth in range(1, len(path))}
        is_conflict = any(map(self.scan.has, self.summary.conflicts))
        return is_conflict or not known.issuperset(self.summary.refused)

    def _remove(self, removals: list[PlannedRemoval]) -> None:
        if removals and self._has_left_something_behind():
            self.summary.notes.append(_NOT_DELETED)
            for removal in removals:
                self.summary.deleted(removal.path)
            return
        for removal in removals:
            path = removal.path
            with self._writing(path):
                if not remove(self.tree, self.destination + path, removal.expected):
                    self.summary.conflict(path)
                    continue
                self.summary.deleted(path)
                self.bases.record_removal(path, removal.fingerprint)
                while (path := path[:-1]) and not self.scan.has(path):
                    with (
                        suppress(OSError),
                        self.tree.directory(self.destination + path[:-1]) as above,
                    ):
                        os.rmdir(path[-1], dir_fd=above)

    def _record(self, write: PlannedWrite, fingerprint: str | None) -> None:
        item = write.item
        if fingerprint is not None:
            self.summary.wrote_on_host(item.path, item.size_bytes)
            self.bases.record_out(item.path, fingerprint, write.replaced)
        else:
            self.summary.conflict(item.path)

    @contextmanager
    def _writing(self, path: Parts) -> Iterator[None]:
        from_thread.check_cancelled()
        try:
            yield
        except NotADirectoryError:
            self.summary.conflict(path)
        except OSError as error:
            if error.errno not in _PATH_ERRORS or not path:
                raise
            self.summary.skip(path, Reason.UNWRITABLE)
