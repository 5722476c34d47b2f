"""copy_in from a tar stream. Each member goes straight to the machine, never to the host's disk."""

import hashlib
import io
import stat
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from tarfile import TarInfo

from anyio import to_thread

from sandbox_core.api.copies import Copied
from sandbox_core.api.hosted import OfferUpload
from sandbox_core.api.trees import MAX_BATCH_BYTES, MAX_MTIME_NS, Part, PathStatus
from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.errors import invalid_argument
from sandbox_core.workspace.compare.records import NO_HOST_PATH
from sandbox_core.workspace.compare.three_way import Action, file_fingerprint, link_fingerprint
from sandbox_core.workspace.copy_in.destination import GuestDestination
from sandbox_core.workspace.git import index as git_index
from sandbox_core.workspace.git import layout as git_layout
from sandbox_core.workspace.git.config import MAX_SCRUBBED_BYTES, scrubber_for
from sandbox_core.workspace.guest_tree import GuestTree
from sandbox_core.workspace.limits import EntryCounter, over_limit
from sandbox_core.workspace.paths import Parts, below, can_name
from sandbox_core.workspace.secrets import holds_private_key, is_secret
from sandbox_core.workspace.selection import Selection
from sandbox_core.workspace.streaming import Read, read_parts
from sandbox_core.workspace.summary import CopySummary, Reason
from sandbox_core.workspace.tar.reader import TarReader

_PARTLY = "Some of it has been copied."
_HIDDEN = (
    "Git tracks some of what was left out or changed, and in the machine overlooks those files. "
    "`.git` still holds them: to keep them out of a machine, leave that out too."
)


async def find_destination(guest: GuestTree, destination: str) -> PathStatus:
    found = await guest.status(destination)
    if found.entry is not None and found.entry.kind != "directory":
        raise invalid_argument(
            "`destination` must be a directory, or a path that is not yet taken."
        )
    return found


async def unpack(guest: GuestTree, request: OfferUpload, chunks: AsyncIterator[bytes]) -> Copied:
    found = await find_destination(guest, request.destination)
    summary = CopySummary(ignore_progress)
    selection = await to_thread.run_sync(lambda: Selection((), exclude=request.exclude))
    destination = GuestDestination(guest, found, summary, request.overwrite)
    async with destination.receiving(NO_HOST_PATH):
        destination.bases.record_tree()
        # In batches, since most of them will come again.
        await destination.look(destination.recorded())
        await _Unpacking(TarReader(chunks), selection, destination, summary).run()
    return summary.copied()


@dataclass
class _Unpacking:
    reader: TarReader
    selection: Selection
    destination: GuestDestination
    summary: CopySummary

    def __post_init__(self) -> None:
        self._links: set[Parts] = set()
        self._sent: set[Parts] = set()
        self._altered: set[Parts] = set()
        """Left out, or scrubbed."""
        self._is_taken: dict[Parts, bool] = {}
        """By the path of each `.git`."""
        self._indexes: dict[Parts, tuple[TarInfo, bytes]] = {}
        """Held back until it is known what was left out."""

    async def run(self) -> None:
        counter = EntryCounter(self.destination.root, _PARTLY)
        while (member := await self.reader.next_member()) is not None:
            path = tuple(name for name in member.name.split("/") if name not in ("", "."))
            counter.count(path, member.linkname)
            if reason := await to_thread.run_sync(self._refusal, member, path):
                self._skip(path, reason, member.isdir())
            elif await self._is_welcome(path):
                await self.destination.look([path])
                await self._add(member, path)
        await self._add_indexes()
        await self.destination.flush()
        for git_directory in self._is_taken:
            if (*git_directory, "HEAD") in self._sent:  # Otherwise it only added to a repository.
                await self.destination.clear_repository(git_directory, kept=self._sent)

    def _skip(self, path: Parts, reason: Reason, is_directory: bool = False) -> None:
        self.summary.skip(path, reason, is_directory)
        self._altered.add(path)

    def _refusal(self, member: TarInfo, path: Parts) -> Reason | None:
        is_inside = (
            not member.name.startswith("/") and ".." not in path and (path or member.isdir())
        )
        if not is_inside or not can_name(below(self.destination.root, path)):
            return Reason.UNSAFE_NAME
        # Through a link of its own, an archive could write outside the destination.
        if any(path[:depth] in self._links for depth in range(len(path))):
            return Reason.UNSAFE_LINK
        if is_secret(path, member.isdir()):
            return Reason.SECRET
        if self.selection.excludes(path, is_directory=member.isdir()):
            return Reason.EXCLUDED
        if member.islnk():
            return Reason.HARD_LINK
        if member.issym():
            return None if member.linkname and can_name(member.linkname) else Reason.UNSAFE_LINK
        return None if member.isreg() or member.isdir() else Reason.SPECIAL

    async def _is_welcome(self, path: Parts) -> bool:
        if (git_directory := git_layout.git_directory_of(path)) is None:
            return True
        if git_directory not in self._is_taken:
            is_taken = await self.destination.takes_repository(git_directory, {})
            self._is_taken[git_directory] = is_taken
        return self._is_taken[git_directory]

    async def _add(self, member: TarInfo, path: Parts) -> None:
        if member.isdir():
            if self.destination.needs_directory(path):
                await self.destination.send(path, self.destination.part(path, kind="directory"))
        elif member.issym():
            self._links.add(path)
            fingerprint = link_fingerprint(member.linkname)
            if link := self._part(path, fingerprint, kind="link", target=member.linkname):
                await self.destination.send(path, link, fingerprint)
        elif git_layout.is_index(path):
            held_bytes = sum(len(index) for _, index in self._indexes.values())
            if held_bytes + member.size > git_index.MAX_INDEX_BYTES:
                raise over_limit(f"has over {git_index.MAX_INDEX_BYTES} bytes of index", _PARTLY)
            self._indexes[path] = member, await self.reader.read(member.size)
        elif (read := await self._without_secrets(member, path)) is not None:
            await self._add_file(member, path, read)

    def _part(self, path: Parts, fingerprint: str | None, **fields: object) -> Part | None:
        """None if the file or link is not to be written."""
        # A later member of the same name replaces the earlier one, as with `tar --append`.
        if path in self._sent:
            return self.destination.part(path, replaces=None, **fields)
        if self.destination.action(path, fingerprint) is not Action.CONFLICT:
            self._sent.add(path)
        is_needed = self.destination.needs_file(path, fingerprint)
        return self.destination.part(path, **fields) if is_needed else None

    async def _without_secrets(self, member: TarInfo, path: Parts) -> Read | None:
        start = await self.reader.read(MAX_BATCH_BYTES)
        scrub = await to_thread.run_sync(scrubber_for, path, start)
        if holds_private_key(path[-1], start) or (scrub and member.size > MAX_SCRUBBED_BYTES):
            self._skip(path, Reason.SECRET)
            return None
        if path[-1] == ".git" and start.startswith(b"gitdir: /"):  # A worktree's, on another host.
            self._skip(path, Reason.NO_REPOSITORY)
            return None
        if scrub is not None:
            content = start + await self.reader.read(MAX_SCRUBBED_BYTES)
            start = await to_thread.run_sync(scrub, content)
            if start != content:
                self._skip(path, Reason.SCRUBBED)
        return partial(self._read, io.BytesIO(start))

    async def _read(self, held: io.BytesIO, size_bytes: int) -> bytes:
        return held.read(size_bytes) or await self.reader.read(size_bytes)

    async def _add_file(
        self, member: TarInfo, path: Parts, read: Read, fingerprint: str | None = None
    ) -> None:
        executable = bool(member.mode & stat.S_IXUSR)
        if path not in self._sent and self.destination.action(path, None) is Action.CONFLICT:
            digest = hashlib.sha256()  # It is none if both sides have the same.
            while data := await read(MAX_BATCH_BYTES):
                digest.update(data)
            fingerprint = file_fingerprint(digest.hexdigest(), executable)
        mtime_ns = min(max(int(member.mtime), 0) * 10**9, MAX_MTIME_NS)
        if not (like := self._part(path, fingerprint, mode=member.mode & 0o777, mtime_ns=mtime_ns)):
            return
        digest = hashlib.sha256()
        async for offset_bytes, data, last in read_parts(read):
            digest.update(data)
            sent = fingerprint or file_fingerprint(digest.hexdigest(), executable)
            fields = {"offset_bytes": offset_bytes, "data": data, "last": last}
            await self.destination.send(path, like.model_copy(update=fields), sent)

    async def _add_indexes(self) -> None:
        for path, (member, given) in self._indexes.items():
            index = await to_thread.run_sync(self._hide_altered, path, given)
            if index != given and _HIDDEN not in self.summary.notes:
                self.summary.notes.append(_HIDDEN)
            fingerprint = await to_thread.run_sync(git_index.fingerprint, index)
            await self._add_file(member, path, partial(self._read, io.BytesIO(index)), fingerprint)

    def _hide_altered(self, path: Parts, index: bytes) -> bytes:
        """So that git in the machine does not take what was left out for deleted."""
        top, inside = path[: path.index(".git")], path[path.index(".git") + 1 : -1]
        top += tuple(name for name in inside if name != "modules")  # A submodule's usual name.
        with suppress(ValueError):
            return git_index.assume_unchanged(index, lambda each: top + each in self._altered)
        return index
