"""The last step of copy_out: fetching what was decided on, and writing it."""

import errno
import hashlib
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from anyio import from_thread, to_thread

from sandbox_core.api.trees import MAX_BATCH_BYTES, Piece, Span
from sandbox_core.copying import limits
from sandbox_core.copying.baseline import Baseline, file_fingerprint, link_fingerprint
from sandbox_core.copying.guest_tree import GuestTree, batches, below
from sandbox_core.copying.host_tree import HostTree
from sandbox_core.copying.ledger import Ledger, Reason
from sandbox_core.copying.links import is_safe_link
from sandbox_core.copying.protection import Protection
from sandbox_core.copying.staging import StagedFile, place_link
from sandbox_core.copying.survey import Item, Route
from sandbox_core.errors import FirecellError

# What even an empty directory takes of a disk.
_BLOCK_BYTES = 4096
# These concern one path. Any other error, such as a full disk, ends the copy.
_PATH_ERRORS = (errno.EACCES, errno.EPERM, errno.EINVAL, errno.EILSEQ, errno.ENAMETOOLONG)


@dataclass(frozen=True, slots=True)
class Order:
    item: Item
    expected: os.stat_result | None = None
    """What the host had there when it was decided to replace that."""


@dataclass(frozen=True)
class Delivery:
    """What is not async blocks."""

    route: Route
    tree: HostTree
    guest: GuestTree
    protection: Protection
    baseline: Baseline
    ledger: Ledger

    async def carry_out(self, orders: list[Order]) -> None:
        await to_thread.run_sync(self._check_room, orders)
        files = (order for order in orders if order.item.kind == "file")
        for batch in batches(files, self._cost):
            # A file too large for one request is alone in its batch.
            if batch[0].item.size_bytes > MAX_BATCH_BYTES:
                await self._fetch_large(batch[0])
            else:
                pieces = await self.guest.get([self._span(order.item, 0) for order in batch])
                await to_thread.run_sync(self._write_small, batch, pieces)
                await self.ledger.advance("bytes copied", sum(len(each.data) for each in pieces))
        await to_thread.run_sync(self._make_directories, orders)
        # Last, since a link is judged by the directories that it passes through.
        await to_thread.run_sync(self._make_links, orders)

    def _check_room(self, orders: list[Order]) -> None:
        size_bytes = sum(order.item.size_bytes for order in orders)
        limits.check_size(size_bytes)
        needed_bytes = size_bytes + len(orders) * _BLOCK_BYTES + limits.MIN_FREE_BYTES
        if orders and self.tree.free_bytes(self.route.destination) < needed_bytes:
            raise FirecellError(
                "limit_reached",
                f"These {size_bytes} bytes would leave the host's disk with under "
                f"{limits.MIN_FREE_BYTES} free, so nothing was copied. Copy less, or ask the "
                "user to make room.",
            )

    def _cost(self, order: Order) -> tuple[int, int]:
        return len(below(self.route.source, order.item.path)), order.item.size_bytes

    def _span(self, item: Item, offset_bytes: int) -> Span:
        return Span(
            path=below(self.route.source, item.path),
            offset_bytes=offset_bytes,
            length_bytes=min(MAX_BATCH_BYTES, item.size_bytes - offset_bytes),
        )

    def _is_sound(self, item: Item, offset_bytes: int, piece: Piece, version: str) -> bool:
        """Only what was listed is written, so the check of sizes holds whatever a guest sends."""
        length_bytes = min(MAX_BATCH_BYTES, item.size_bytes - offset_bytes)
        expected = (item.size_bytes, length_bytes, version)
        if piece.problem is None and (piece.size_bytes, len(piece.data), piece.version) == expected:
            return True
        self.ledger.skip(item.path, Reason.UNSTABLE if piece.problem is None else Reason.UNREADABLE)
        return False

    def _write_small(self, orders: list[Order], pieces: list[Piece]) -> None:
        for order, piece in zip(orders, pieces, strict=True):
            if self._is_sound(order.item, 0, piece, piece.version):
                with self._writing(order.item), closing(self._stage(order.item)) as file:
                    file.write(piece.data)
                    self._commit(order, file, hashlib.sha256(piece.data).hexdigest())

    async def _fetch_large(self, order: Order) -> None:
        item, digest, version = order.item, hashlib.sha256(), None

        def append(data: bytes) -> None:
            digest.update(data)
            file.write(data)

        with self._writing(item), closing(await to_thread.run_sync(self._stage, item)) as file:
            for offset_bytes in range(0, item.size_bytes, MAX_BATCH_BYTES):
                (piece,) = await self.guest.get([self._span(item, offset_bytes)])
                version = piece.version if version is None else version
                if not self._is_sound(item, offset_bytes, piece, version):
                    return
                await to_thread.run_sync(append, piece.data)
                await self.ledger.advance("bytes copied", len(piece.data))
            await to_thread.run_sync(self._commit, order, file, digest.hexdigest())

    def _stage(self, item: Item) -> StagedFile:
        return StagedFile(self.tree, self.route.destination + item.path, item.executable)

    def _commit(self, order: Order, file: StagedFile, sha256: str) -> None:
        fingerprint = file_fingerprint(sha256, order.item.executable)
        self._record(order.item, file.commit(order.expected), fingerprint)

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
                self._record(order.item, placed, link_fingerprint(target))

    def _record(self, item: Item, placed: bool, fingerprint: str) -> None:
        if placed:
            self.ledger.wrote_on_host(item.path, item.size_bytes)
            self.baseline.record_out(item.path, fingerprint)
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
