"""copy_out as a tar stream. The host writes the archive, so a guest chooses only what is in it."""

import hashlib
import tarfile
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import PurePosixPath

from anyio import to_thread

from sandbox_core.api.copies import CopiedOut
from sandbox_core.api.trees import MAX_BATCH_BYTES, Span
from sandbox_core.concurrency.progress import Progress, ignore_progress
from sandbox_core.errors import FirecellError
from sandbox_core.workspace import limits
from sandbox_core.workspace.compare.records import NO_HOST_PATH, BaseRecords
from sandbox_core.workspace.compare.three_way import file_fingerprint, link_fingerprint
from sandbox_core.workspace.copy_out.links import end_of_link
from sandbox_core.workspace.copy_out.scan import GuestEntry, GuestScan, Route, find_source
from sandbox_core.workspace.git.layout import git_directory_of
from sandbox_core.workspace.guest_tree import GuestTree, batches, below
from sandbox_core.workspace.paths import Parts, is_safe, joined
from sandbox_core.workspace.protection import ProtectionByName
from sandbox_core.workspace.secrets import is_secret
from sandbox_core.workspace.selection import Scope, Selection
from sandbox_core.workspace.streaming import changed_meanwhile, whole_file
from sandbox_core.workspace.summary import CopySummary, Reason

_PROTECTION = ProtectionByName()
# Links come last, so that no extractor can be led to write through one.
_ORDER = ("directory", "file", "link")


@dataclass(frozen=True)
class TarArchive:
    """Paths are from `root`, in the guest."""

    guest: GuestTree
    root: str
    items: list[GuestEntry]
    account: CopiedOut
    scan: GuestScan | None
    bases: BaseRecords
    changed_only: bool

    async def stream(self) -> AsyncGenerator[bytes]:
        """Raises FirecellError rather than leave out, or mix versions of, a file that changes."""
        for batch in batches(self.items, self._cost):
            files = [item for item in batch if item.kind == "file"]
            pieces = iter(
                await self.guest.get([self._span(item) for item in files]) if files else ()
            )
            for item in batch:
                yield _header(item)
                if item.kind == "link":
                    self._record(item, link_fingerprint(item.target))
                elif item.kind == "file":
                    if (first := next(pieces)).size_bytes != item.size_bytes or first.problem:
                        raise changed_meanwhile(item.path)
                    path, digest = below(self.root, item.path), hashlib.sha256()
                    async with aclosing(whole_file(self.guest, path, first)) as content:
                        async for data in content:
                            digest.update(data)
                            yield data
                    self._record(item, file_fingerprint(digest.hexdigest(), item.executable))
                    yield bytes(-item.size_bytes % tarfile.BLOCKSIZE)
        if self.scan is not None:
            await self.scan.confirm(self.guest)
        yield bytes(2 * tarfile.BLOCKSIZE)
        await self.bases.save(self.guest, CopySummary(ignore_progress))

    def _record(self, item: GuestEntry, fingerprint: str) -> None:
        """The caller has this version now, so their next upload may replace it."""
        history = self.bases.of(item.path)
        if (self.changed_only or history.copied_in) and fingerprint != history.common:
            self.bases.record_out(item.path, fingerprint, history.common)

    def _cost(self, item: GuestEntry) -> tuple[int, int]:
        return len(below(self.root, item.path)), item.size_bytes

    def _span(self, item: GuestEntry) -> Span:
        length_bytes = min(item.size_bytes, MAX_BATCH_BYTES)
        return Span(path=below(self.root, item.path), length_bytes=length_bytes)


def _header(item: GuestEntry) -> bytes:
    member = tarfile.TarInfo(joined(item.path))
    member.type = {"file": tarfile.REGTYPE, "link": tarfile.SYMTYPE}.get(item.kind, tarfile.DIRTYPE)
    member.size, member.linkname, member.mtime = item.size_bytes, item.target, int(time.time())
    member.mode = 0o644 if item.kind == "file" and not item.executable else 0o755
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8")


async def plan(
    guest: GuestTree, source: str, exclude: Sequence[str], changed_only: bool, progress: Progress
) -> TarArchive:
    (root, entry), summary = await find_source(guest, source), CopySummary(progress)
    is_tree = entry.kind == "directory"
    if not is_tree:
        root, name = str(PurePosixPath(root).parent), PurePosixPath(root).name
        if not is_safe(name) or _PROTECTION.refusal((name,), "file"):
            raise FirecellError(
                "policy_denied",
                "`source` has the name of a secret, or one that a host's tools would act on "
                "unasked. Copy it to another name in the machine first.",
            )
        items = [GuestEntry.of((name,), entry)]
    bases, scan = BaseRecords(await guest.records(), root, NO_HOST_PATH), None
    if is_tree:
        known = await to_thread.run_sync(_copied_in, bases) if changed_only else set()
        selection = await to_thread.run_sync(lambda: Selection((), exclude=exclude, known=known))
        scan = GuestScan(Route(root, ()), selection, _PROTECTION, summary)
        await scan.walk(guest, Scope(), honour_gitignore=changed_only)
        items = scan.items
        await to_thread.run_sync(_list_deleted, known, scan, selection, summary)
    directories = {item.path for item in items if item.kind == "directory"}
    if changed_only:
        items = await _changed(guest, root, items, bases)
    items = await to_thread.run_sync(_safe, items, directories, summary)
    items = await _readable(guest, root, items, summary)
    limits.check_size(summary.size_bytes)
    return TarArchive(guest, root, items, summary.copied_out(), scan, bases, changed_only)


def _copied_in(bases: BaseRecords) -> set[Parts]:
    known = (path for path in bases.known() if git_directory_of(path) is None)
    return {path for path in known if bases.of(path).copied_in}


def _list_deleted(
    known: set[Parts], scan: GuestScan, selection: Selection, summary: CopySummary
) -> None:
    for path in sorted(filter(scan.is_gone, known)):
        if not selection.excludes(path):
            summary.deleted(path)


async def _changed(
    guest: GuestTree, root: str, items: list[GuestEntry], bases: BaseRecords
) -> list[GuestEntry]:
    changed, waiting = [], dict[Parts, tuple[GuestEntry, str]]()

    def sort() -> None:
        for item in items:
            before = bases.of(item.path).copied_in
            if item.kind == "file" and before is not None:
                waiting[item.path] = item, before
            elif item.kind != "directory" and before != link_fingerprint(item.target):
                changed.append(item)

    await to_thread.run_sync(sort)
    async for path, digest in guest.digest_all(root, list(waiting)):
        item, before = waiting[path]
        if digest is None or file_fingerprint(digest, item.executable) != before:
            changed.append(item)
    return changed


def _safe(
    items: list[GuestEntry], directories: set[Parts], summary: CopySummary
) -> list[GuestEntry]:
    kept = []
    for item in items:
        reason = _PROTECTION.refusal(item.path, item.kind)
        if reason is None and item.kind == "link":
            end = end_of_link(item.path, item.target, directories.__contains__)
            if end is None or _PROTECTION.refusal(end, "directory") or is_secret(end):
                reason = Reason.UNSAFE_LINK
        if reason is None:
            kept.append(item)
        else:
            summary.skip(item.path, reason, item.kind == "directory")
    return sorted(kept, key=lambda item: (_ORDER.index(item.kind), item.path))


async def _readable(
    guest: GuestTree, root: str, items: list[GuestEntry], summary: CopySummary
) -> list[GuestEntry]:
    """Asked now, since a stream that has begun has no way to say what it leaves out."""
    kept = []
    for batch in batches(items, lambda item: (len(below(root, item.path)), 0)):
        spans = [Span(path=below(root, x.path), length_bytes=0) for x in batch if x.kind == "file"]
        pieces = iter(await guest.get(spans) if spans else ())
        for item in batch:
            if item.kind == "file" and next(pieces).problem is not None:
                summary.skip(item.path, Reason.UNREADABLE)
                continue
            kept.append(item)
            if item.kind != "directory":
                summary.wrote(item.size_bytes)
    return kept
