"""The last step of copy_out: fetching what was decided on, and writing it.

All is fetched to one nameless file first. So a machine that changes, fails or is restored in the
meantime leaves the host's files as they were.
"""

import errno
import hashlib
import os
from collections.abc import Iterator
from contextlib import aclosing, closing, contextmanager
from dataclasses import dataclass
from typing import IO

from anyio import from_thread, to_thread

from sandbox_core.api.trees import MAX_BATCH_BYTES, Span
from sandbox_core.errors import FirecellError
from sandbox_core.workspace import limits
from sandbox_core.workspace.baseline import Baseline
from sandbox_core.workspace.guest_tree import GuestTree, batches, below
from sandbox_core.workspace.history import file_fingerprint, link_fingerprint
from sandbox_core.workspace.host_tree import HostTree
from sandbox_core.workspace.ledger import Ledger, Reason
from sandbox_core.workspace.links import is_safe_link
from sandbox_core.workspace.protection import Protection
from sandbox_core.workspace.staging import StagedFile, place_link
from sandbox_core.workspace.streaming import changed_meanwhile, whole_file
from sandbox_core.workspace.survey import Item, Route, Survey

# What even an empty directory takes of a disk.
_BLOCK_BYTES = 4096
# These concern one path. Any other error, such as a full disk, ends the copy.
_PATH_ERRORS = (errno.EACCES, errno.EPERM, errno.EINVAL, errno.EILSEQ, errno.ENAMETOOLONG)


@dataclass(frozen=True, slots=True)
class Order:
    item: Item
    expected: os.stat_result | None = None
    """What the host had there when it was decided to replace that."""
    replaced: str | None = None
    """Its fingerprint."""


@dataclass(frozen=True)
class Delivery:
    """What is not async blocks."""

    route: Route
    tree: HostTree
    guest: GuestTree
    protection: Protection
    baseline: Baseline
    ledger: Ledger

    async def carry_out(self, orders: list[Order], survey: Survey | None) -> None:
        if not orders:
            return
        await to_thread.run_sync(self._check_room, orders)
        # Backwards, so that the spool can be cut shorter as each file is written from its end.
        files = [order for order in reversed(orders) if order.item.kind == "file"]
        with await to_thread.run_sync(self.tree.nameless_file, self.route.destination) as spool:
            fetched = []
            for batch in batches(files, self._cost):
                fetched += await self._fetch(batch, spool)
            if survey is not None:
                await survey.confirm(self.guest)
            await to_thread.run_sync(self._write_all, fetched[::-1], spool)
        await to_thread.run_sync(self._make_directories, orders)
        # Last, since a link is judged by the directories that it passes through.
        await to_thread.run_sync(self._make_links, orders)

    def _check_room(self, orders: list[Order]) -> None:
        sizes = [order.item.size_bytes for order in orders]
        limits.check_size(sum(sizes))
        needed_bytes = sum(sizes) + max(sizes) + len(orders) * _BLOCK_BYTES
        # Less is asked of a small copy, which may be how work is rescued from a full disk.
        needed_bytes += min(needed_bytes, limits.MIN_FREE_BYTES)
        if self.tree.free_bytes(self.route.destination) < needed_bytes:
            raise FirecellError(
                "limit_reached",
                f"This copy needs {needed_bytes} free bytes on the host's disk, so nothing was "
                "copied. Copy less, or ask the user to make room.",
            )

    def _cost(self, order: Order) -> tuple[int, int]:
        return len(below(self.route.source, order.item.path)), order.item.size_bytes

    async def _fetch(self, batch: list[Order], spool: IO[bytes]) -> list[Order]:
        """Those that could be read. Only what was listed is taken, so the check of sizes holds."""
        spans = [
            Span(
                path=below(self.route.source, order.item.path),
                length_bytes=min(MAX_BATCH_BYTES, order.item.size_bytes),
            )
            for order in batch
        ]
        fetched, held = [], bytearray()
        for order, span, first in zip(batch, spans, await self.guest.get(spans), strict=True):
            item = order.item
            if first.problem is not None:
                self.ledger.skip(item.path, Reason.UNREADABLE)
                continue
            if first.size_bytes != item.size_bytes or item.version not in ("", first.version):
                raise changed_meanwhile(item.path)
            async with aclosing(whole_file(self.guest, span.path, first)) as pieces:
                async for data in pieces:
                    held += data
                    if len(held) >= MAX_BATCH_BYTES:
                        await self._spool(held, spool)
            fetched.append(order)
        await self._spool(held, spool)
        return fetched

    async def _spool(self, held: bytearray, spool: IO[bytes]) -> None:
        await to_thread.run_sync(spool.write, held)
        await self.ledger.advance("bytes copied", len(held))
        held.clear()

    def _write_all(self, orders: list[Order], spool: IO[bytes]) -> None:
        start = spool.tell()
        for order in orders:
            item, digest = order.item, hashlib.sha256()
            start -= item.size_bytes
            spool.seek(start)
            path = self.route.destination + item.path
            with self._writing(item), closing(StagedFile(self.tree, path, item.executable)) as file:
                from_thread.check_cancelled()
                while data := spool.read(MAX_BATCH_BYTES):
                    digest.update(data)
                    file.write(data)
                fingerprint = file_fingerprint(digest.hexdigest(), item.executable)
                self._record(order, file.commit(order.expected), fingerprint)
            spool.truncate(start)

    def _make_directories(self, orders: list[Order]) -> None:
        for item in (order.item for order in orders if order.item.kind == "directory"):
            from_thread.check_cancelled()
            path = self.route.destination + item.path
            with self._writing(item), self.tree.directory(path, make=True):
                pass

    def _make_links(self, orders: list[Order]) -> None:
        destination = self.route.destination
        for order in (order for order in orders if order.item.kind == "link"):
            from_thread.check_cancelled()
            path, target = order.item.path, order.item.target
            if not is_safe_link(self.tree, self.protection, destination, path, target):
                self.ledger.skip(path, Reason.UNSAFE_LINK)
                continue
            with self._writing(order.item):
                placed = place_link(self.tree, destination + path, target, order.expected)
                self._record(order, placed, link_fingerprint(target))

    def _record(self, order: Order, placed: bool, fingerprint: str) -> None:
        item = order.item
        if placed:
            self.ledger.wrote_on_host(item.path, item.size_bytes)
            self.baseline.record_out(item.path, fingerprint, order.replaced)
        else:
            self.ledger.conflict(item.path)

    @contextmanager
    def _writing(self, item: Item) -> Iterator[None]:
        try:
            yield
        except NotADirectoryError:
            self.ledger.conflict(item.path)
        except OSError as error:
            if error.errno not in _PATH_ERRORS or not item.path:
                raise
            self.ledger.skip(item.path, Reason.UNWRITABLE)
