"""copy_in from a tar stream. Each member goes straight to the machine, never to the host's disk."""

import io
import stat
from collections.abc import AsyncIterator, Sequence
from functools import partial
from tarfile import TarInfo

from anyio import to_thread

from sandbox_core.api.copies import Copied
from sandbox_core.api.trees import MAX_BATCH_BYTES, MAX_MTIME_NS, Part
from sandbox_core.copying.baseline import NO_PLACE, Baseline, file_fingerprint, link_fingerprint
from sandbox_core.copying.git_files import MAX_SCRUBBED_BYTES, scrubber_for
from sandbox_core.copying.guest_tree import GuestTree, below, can_name
from sandbox_core.copying.ledger import Ledger, Reason
from sandbox_core.copying.limits import Census
from sandbox_core.copying.names import Parts
from sandbox_core.copying.secrets import holds_private_key, is_secret
from sandbox_core.copying.selection import Selection
from sandbox_core.copying.streaming import Sender
from sandbox_core.copying.tar_reader import TarReader
from sandbox_core.errors import FirecellError
from sandbox_core.progress import ignore_progress


async def find_destination(guest: GuestTree, destination: str) -> str:
    found = await guest.status(destination)
    if found.entry is not None and found.entry.kind != "directory":
        raise FirecellError(
            "invalid_argument",
            "`destination` must be a directory, or a path that is not yet taken.",
        )
    return found.path


async def unpack(
    guest: GuestTree, destination: str, exclude: Sequence[str], chunks: AsyncIterator[bytes]
) -> Copied:
    root, ledger = await find_destination(guest, destination), Ledger(ignore_progress)
    baseline = Baseline(await guest.records(), root, NO_PLACE)
    selection = await to_thread.run_sync(lambda: Selection((), exclude=exclude))
    try:
        await _Unpacking(guest, root, TarReader(chunks), selection, baseline, ledger).run()
    finally:
        await baseline.save(guest, ledger)
    return ledger.copied()


class _Unpacking:
    def __init__(
        self,
        guest: GuestTree,
        root: str,
        reader: TarReader,
        selection: Selection,
        baseline: Baseline,
        ledger: Ledger,
    ) -> None:
        self._sender = Sender(guest)
        self._root = root
        self._reader = reader
        self._selection = selection
        self._baseline = baseline
        self._ledger = ledger
        self._links: set[Parts] = set()

    async def run(self) -> None:
        census = Census(self._root, "Some of it has been copied.")
        while (member := await self._reader.next_member()) is not None:
            path = tuple(name for name in member.name.split("/") if name not in ("", "."))
            census.count(path, member.linkname)
            if reason := await to_thread.run_sync(self._refusal, member, path):
                self._ledger.skip(path, reason, member.isdir())
            elif member.isdir():
                await self._sender.add(Part(path=below(self._root, path), kind="directory"))
            elif member.issym():
                self._links.add(path)
                link = Part(path=below(self._root, path), kind="link", target=member.linkname)
                fingerprint = link_fingerprint(member.linkname)
                await self._sender.add(link, partial(self._wrote, path, fingerprint, 0))
            else:
                await self._add_file(member, path)
        await self._sender.flush()

    def _refusal(self, member: TarInfo, path: Parts) -> Reason | None:
        is_inside = (
            not member.name.startswith("/") and ".." not in path and (path or member.isdir())
        )
        if not is_inside or not can_name(below(self._root, path)):
            return Reason.UNSAFE_NAME
        # Through a link of its own, an archive could write outside the destination.
        if any(path[:depth] in self._links for depth in range(len(path))):
            return Reason.UNSAFE_LINK
        if is_secret(path):
            return Reason.SECRET
        if self._selection.excludes(path, is_directory=member.isdir()):
            return Reason.EXCLUDED
        if member.islnk():
            return Reason.HARD_LINK
        if member.issym():
            return None if member.linkname and can_name(member.linkname) else Reason.UNSAFE_LINK
        return None if member.isreg() or member.isdir() else Reason.SPECIAL

    async def _add_file(self, member: TarInfo, path: Parts) -> None:
        start = await self._reader.read(MAX_BATCH_BYTES)
        scrub = await to_thread.run_sync(scrubber_for, path, start)
        if holds_private_key(path[-1], start) or (scrub and member.size > MAX_SCRUBBED_BYTES):
            self._ledger.skip(path, Reason.SECRET)
            return
        if scrub is not None:
            content = start + await self._reader.read(MAX_SCRUBBED_BYTES)
            start = await to_thread.run_sync(scrub, content)
            if start != content:
                self._ledger.skip(path, Reason.SCRUBBED)
        held = io.BytesIO(start)

        async def read(size_bytes: int) -> bytes:
            return held.read(size_bytes) or await self._reader.read(size_bytes)

        def on_written(sha256: str, size_bytes: int) -> None:
            self._wrote(
                path, file_fingerprint(sha256, bool(member.mode & stat.S_IXUSR)), size_bytes
            )

        mtime_ns = min(max(int(member.mtime), 0) * 10**9, MAX_MTIME_NS)
        like = Part(path=below(self._root, path), mode=member.mode & 0o777, mtime_ns=mtime_ns)
        await self._sender.add_file(like, read, on_written)

    def _wrote(self, path: Parts, fingerprint: str, size_bytes: int) -> None:
        self._ledger.wrote(size_bytes)
        if ".git" not in path:  # Git's own files never come back, and would fill the baseline.
            self._baseline.record_in(path, fingerprint)
