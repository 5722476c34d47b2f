"""copy_out as a tar stream. The host writes the archive, so a guest chooses only what is in it."""

import hashlib
import tarfile
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import PurePosixPath

from anyio import to_thread

from sandbox_core.api.copies import CopiedOut
from sandbox_core.api.hosted import OfferDownload
from sandbox_core.concurrency.progress import Progress, ignore_progress
from sandbox_core.errors import policy_denied
from sandbox_core.workspace import limits
from sandbox_core.workspace.compare.records import NO_HOST_PATH, BaseRecords
from sandbox_core.workspace.compare.three_way import file_fingerprint, link_fingerprint
from sandbox_core.workspace.copy_out.links import end_of_link
from sandbox_core.workspace.copy_out.scan import GuestEntry, GuestScan, find_source
from sandbox_core.workspace.guest_tree import GuestTree
from sandbox_core.workspace.paths import Parts, is_safe, joined
from sandbox_core.workspace.protection import ProtectionByName
from sandbox_core.workspace.selection import Scope, Selection
from sandbox_core.workspace.summary import CopySummary, Reason

_PROTECTION = ProtectionByName()


@dataclass(frozen=True)
class TarArchive:
    scan: GuestScan
    items: list[GuestEntry]
    account: CopiedOut
    bases: BaseRecords
    changed_only: bool

    async def stream(self) -> AsyncGenerator[bytes]:
        """Raises FirecellError rather than leave out, or mix versions of, a file that changes."""
        for directory in self._of_kind("directory"):
            yield _header(directory)
        async with aclosing(self.scan.starts(self._of_kind("file"))) as starts:
            async for file, first in starts:
                yield _header(file)
                digest = hashlib.sha256()
                async with self.scan.content(file, first) as content:
                    async for data in content:
                        digest.update(data)
                        yield data
                self._record(file, file_fingerprint(digest.hexdigest(), file.executable))
                yield bytes(-file.size_bytes % tarfile.BLOCKSIZE)
        # Links come last, so that no extractor can be led to write through one.
        for link in self._of_kind("link"):
            yield _header(link)
            self._record(link, link_fingerprint(link.target))
        await self.scan.confirm()
        yield bytes(2 * tarfile.BLOCKSIZE)
        await self.bases.save(CopySummary(ignore_progress))

    def _of_kind(self, kind: str) -> Iterator[GuestEntry]:
        return (item for item in self.items if item.kind == kind)

    def _record(self, item: GuestEntry, fingerprint: str) -> None:
        """The caller has this version now, so their next upload may replace it."""
        base = self.bases.of(item.path)
        if (self.changed_only or base.copied_in) and fingerprint != base.common:
            self.bases.record_out(item.path, fingerprint, base.common)


def _header(item: GuestEntry) -> bytes:
    member = tarfile.TarInfo(joined(item.path))
    member.type = {"file": tarfile.REGTYPE, "link": tarfile.SYMTYPE}.get(item.kind, tarfile.DIRTYPE)
    member.size, member.linkname, member.mtime = item.size_bytes, item.target, int(time.time())
    member.mode = 0o644 if item.kind == "file" and not item.executable else 0o755
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8")


async def plan(
    guest: GuestTree, request: OfferDownload, progress: Progress = ignore_progress
) -> TarArchive:
    root, entry = await find_source(guest, request.source)
    summary, changed_only = CopySummary(progress), request.changed_only
    is_tree = entry.kind == "directory"
    if not is_tree:
        root, name = str(PurePosixPath(root).parent), PurePosixPath(root).name
        if not is_safe(name) or _PROTECTION.refusal((name,), "file"):
            raise policy_denied(
                "`source` has the name of a secret, or one that a host's tools would act on "
                "unasked. Copy it to another name in the machine first."
            )
        items = [GuestEntry.of((name,), entry)]
    bases = await BaseRecords.load(guest, root, NO_HOST_PATH)
    scan = GuestScan(guest, root, _PROTECTION, (), summary)
    if is_tree:
        known = await to_thread.run_sync(_copied_in, bases) if changed_only else set()
        selection = await to_thread.run_sync(Selection, (), (), request.exclude, known)
        items = await scan.walk(selection, Scope(), honour_gitignore=changed_only)
        for path in await to_thread.run_sync(lambda: list(scan.gone(known))):
            summary.deleted(path)
    directories = {item.path for item in items if item.kind == "directory"}
    if changed_only:
        found = await scan.fingerprints(items, lambda path: bases.of(path).copied_in)
        items = await to_thread.run_sync(_changed, items, found, bases)
    items = await to_thread.run_sync(_safe, items, directories, summary)
    # Asked now, since a stream that has begun has no way to say what it leaves out.
    starts = scan.starts((item for item in items if item.kind == "file"), max_bytes=0)
    unreadable = {file.path async for file, first in starts if first.problem is not None}
    for item in items:
        if item.path in unreadable:
            summary.skip(item.path, Reason.UNREADABLE)
        elif item.kind != "directory":
            summary.wrote(item.size_bytes)
    items = [item for item in items if item.path not in unreadable]
    limits.check_size(summary.size_bytes)
    return TarArchive(scan, items, summary.copied_out(), bases, changed_only)


def _copied_in(bases: BaseRecords) -> set[Parts]:
    return {path for path in bases.project_files() if bases.of(path).copied_in}


def _changed(
    items: list[GuestEntry], fingerprints: dict[Parts, str | None], bases: BaseRecords
) -> list[GuestEntry]:
    same = {path for path, now in fingerprints.items() if now and now == bases.of(path).copied_in}
    return [item for item in items if item.kind != "directory" and item.path not in same]


def _safe(
    items: list[GuestEntry], directories: set[Parts], summary: CopySummary
) -> list[GuestEntry]:
    kept = []
    for item in items:
        reason = _PROTECTION.refusal(item.path, item.kind)
        if reason is None and item.kind == "link":
            end = end_of_link(item.path, item.target, directories.__contains__)
            if end is None or not _PROTECTION.allows_link_to(end):
                reason = Reason.UNSAFE_LINK
        if reason is None:
            kept.append(item)
        else:
            summary.skip(item.path, reason, item.kind == "directory")
    return sorted(kept, key=lambda item: item.path)
