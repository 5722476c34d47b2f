"""The machine's side of copy_in: what is there already, and whether it may be replaced.

A repository is judged whole. Its refs, index and logs make sense only together, so either all of
them are the host's afterwards, or all are still the machine's.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from secrets import token_hex

from anyio import to_thread

from sandbox_core.api.trees import Entry, Part, PathStatus
from sandbox_core.errors import not_ready
from sandbox_core.workspace.compare.records import BaseRecords
from sandbox_core.workspace.compare.three_way import UNKNOWN, Action, link_fingerprint
from sandbox_core.workspace.git import index as git_index
from sandbox_core.workspace.git import layout as git_layout
from sandbox_core.workspace.guest_tree import GuestTree, fits_in_batch
from sandbox_core.workspace.limits import EntryCounter
from sandbox_core.workspace.paths import Parts, below, can_name
from sandbox_core.workspace.streaming import first_piece, whole_file
from sandbox_core.workspace.summary import CopySummary


class GuestDestination:
    """Paths are from the destination. `look` at one before asking about it."""

    def __init__(
        self, guest: GuestTree, found: PathStatus, summary: CopySummary, overwrite: bool
    ) -> None:
        self.root = found.path
        self._guest = guest
        self._root_entry = found.entry
        self._summary = summary
        self._overwrite = overwrite
        self._counter = EntryCounter(found.path, subject="destination")
        self._listings: dict[Parts, dict[str, Entry] | None] = {}
        """None for what cannot be listed."""
        self._fingerprints: dict[Parts, str] = {}
        self._recorded: dict[Parts | None, set[Parts]] = defaultdict(set)
        """By the `.git` directory that they are in."""
        self._upload = token_hex(8)
        self._batch: list[tuple[Parts, Part, str | None]] = []
        self._batch_chars = self._batch_bytes = 0
        self._unfinished: str | None = None

    @asynccontextmanager
    async def receiving(self, source: Path) -> AsyncIterator[None]:
        """Around a copy from `source`. However that ends, the files that arrived are recorded."""
        self.bases = await BaseRecords.load(self._guest, self.root, source)
        if self._root_entry is not None and self._root_entry.kind == "directory":
            await self._list([()])
        is_empty = self._root_entry is None or self._listings.get(()) == {}
        await to_thread.run_sync(self._sort_records, is_empty)
        try:
            yield
            await self.flush()
        finally:
            if self._unfinished is not None:
                await self._guest.discard(self._upload, self._unfinished)
            await self.bases.save(self._summary)

    def _sort_records(self, is_empty: bool) -> None:
        known = self.bases.known()
        if is_empty:  # Whoever removes a whole tree and copies it again wants to start afresh.
            for path in (*known, ()):
                self.bases.forget_in_guest(path)
            return
        for path in known:
            self._recorded[git_layout.git_directory_of(path)].add(path)

    def recorded(self, git_directory: Parts | None = None) -> set[Parts]:
        return self._recorded[git_directory]

    def entry(self, path: Parts) -> Entry | None:
        return (self._listings.get(path[:-1]) or {}).get(path[-1]) if path else self._root_entry

    def _version(self, path: Parts) -> str:
        return entry.version if (entry := self.entry(path)) else ""

    def fingerprint(self, path: Parts) -> str | None:
        if (entry := self.entry(path)) is None:
            return None
        if entry.kind == "link":
            return link_fingerprint(entry.target or "")
        return self._fingerprints.get(path, UNKNOWN)

    def is_untouched(self, path: Parts) -> bool:
        return self.bases.of(path).guest_is_untouched(self.fingerprint(path))

    def is_blocked(self, path: Parts) -> bool:
        """Whether something that is no directory is in the way."""
        return any(self._listings.get(path[:depth], {}) is None for depth in range(len(path)))

    def action(self, path: Parts, fingerprint: str | None) -> Action:
        """For a file or link. `fingerprint` is None if that is not known yet."""
        entry = self.entry(path)
        if self.is_blocked(path) or (entry is not None and entry.kind == "directory"):
            return Action.CONFLICT
        if entry is not None and git_layout.is_object_store(path):
            return Action.LEAVE
        if fingerprint not in (None, UNKNOWN) and fingerprint == self.fingerprint(path):
            return Action.LEAVE
        if self._overwrite or git_layout.git_directory_of(path) or self.is_untouched(path):
            return Action.WRITE
        return Action.CONFLICT

    def needs_file(self, path: Parts, fingerprint: str | None) -> bool:
        """Whether to write a file or link. If not, the conflict or the match is recorded."""
        action = self.action(path, fingerprint)
        if action is Action.CONFLICT:
            self._summary.conflict(path)
        elif action is Action.LEAVE:
            self._record(path, fingerprint)
        return action is Action.WRITE

    def needs_directory(self, path: Parts) -> bool:
        """Whether to make it. A conflict is recorded."""
        entry = self.entry(path)
        if self.is_blocked(path) if entry is None else entry.kind not in ("directory", "link"):
            self._summary.conflict(path)
            return False
        return entry is None

    def part(self, path: Parts, **fields: object) -> Part:
        """One that replaces only what was judged, so that a later change is not lost either."""
        where = {"path": below(self.root, path), "replaces": self._version(path)}
        return Part.model_validate(where | fields)

    async def send(self, path: Parts, part: Part, fingerprint: str | None = None) -> None:
        """In a batch with others. A file appears, and is recorded, only with its last part."""
        chars, size_bytes = len(part.path) + len(part.target), len(part.data)
        if not fits_in_batch(
            len(self._batch) + 1, self._batch_chars + chars, self._batch_bytes + size_bytes
        ):
            await self.flush()
        self._batch.append((path, part, fingerprint))
        self._batch_chars += chars
        self._batch_bytes += size_bytes
        # The parts of a large file go at once, so that only one file is ever unfinished.
        if part.offset_bytes or not part.last:
            self._unfinished = part.path
            await self.flush()
            if part.last:
                self._unfinished = None

    async def flush(self) -> None:
        batch, self._batch, self._batch_chars, self._batch_bytes = self._batch, [], 0, 0
        if batch:
            await self._guest.put(self._upload, [part for _, part, _ in batch])
        for path, part, fingerprint in batch:
            if part.last and part.kind != "directory":
                self._summary.wrote(part.offset_bytes + len(part.data))
                self._record(path, fingerprint)

    def _record(self, path: Parts, fingerprint: str | None) -> None:
        """Both sides have it now."""
        is_judged = git_layout.is_state(path) or git_layout.git_directory_of(path) is None
        if is_judged and fingerprint and fingerprint != UNKNOWN:
            self.bases.record_in(path, fingerprint)

    async def look(self, paths: Iterable[Parts]) -> None:
        paths = list(paths)
        parents = {path[:-1] for path in paths}
        for depth in range(1, max(map(len, parents), default=0) + 1):
            await self._list({each[:depth] for each in parents if len(each) >= depth})
        waiting = await to_thread.run_sync(lambda: list(filter(self._needs_a_digest, paths)))
        for path in filter(git_layout.is_index, waiting):
            index = await self.index(path)
            self._fingerprints[path] = await to_thread.run_sync(git_index.fingerprint, index)
        entries = ((path, self.entry(path)) for path in waiting if path not in self._fingerprints)
        is_executable = {path: entry.executable for path, entry in entries if entry}
        async for path, fingerprint in self._guest.fingerprints(self.root, is_executable):
            self._fingerprints[path] = fingerprint or UNKNOWN
            await self._summary.advance("files compared", 1)

    def _needs_a_digest(self, path: Parts) -> bool:
        entry = self.entry(path)
        is_file = entry is not None and entry.kind == "file"
        return is_file and path not in self._fingerprints and not git_layout.is_object_store(path)

    async def index(self, path: Parts) -> bytes:
        """Empty if it cannot be read."""
        first = await first_piece(self._guest, below(self.root, path))
        if first.problem is not None or first.size_bytes > git_index.MAX_INDEX_BYTES:
            return b""
        async with aclosing(whole_file(self._guest, below(self.root, path), first)) as pieces:
            return b"".join([piece async for piece in pieces])

    async def _list(self, directories: Iterable[Parts]) -> None:
        waiting = []
        for path in directories:
            if path in self._listings or (entry := self.entry(path)) is None:
                continue
            # A link of the machine's, such as /lib, is followed. One of the project's own is not.
            is_followed = entry.kind == "link" and path not in self.recorded()
            self._listings[path] = None
            if entry.kind == "directory" or is_followed:
                waiting.append(path)
        async for path, listing in self._guest.list_all(self.root, waiting):
            if listing.problem is None:
                for entry in listing.entries:
                    self._counter.count((*path, entry.name), entry.target or "")
                self._listings[path] = {entry.name: entry for entry in listing.entries}
            await self._summary.advance("entries listed", len(listing.entries))

    async def _state_files(self, git_directory: Parts) -> set[Parts]:
        await self.look([git_directory])
        files, level = set(), [git_directory]
        while level:
            await self._list(level)
            paths = [(*each, name) for each in level for name in self._listings.get(each) or ()]
            paths = [x for x in paths if git_layout.is_state(x) and can_name(below(self.root, x))]
            level = [x for x in paths if (entry := self.entry(x)) and entry.kind == "directory"]
            files.update(set(paths) - set(level))
        return files

    async def takes_repository(
        self, git_directory: Parts, offered: Mapping[Parts, str | None]
    ) -> bool:
        """If not, that is reported. `offered` has the host's fingerprints, where they are known."""
        found, recorded = await self._state_files(git_directory), self.recorded(git_directory)
        if self.entry(git_directory) is None and self.entry(git_directory[:-1]) is not None:
            recorded = set()  # Only the repository was removed, so that it can be copied again.
        await self.look(found)

        def has_no_work(path: Parts) -> bool:
            ours = self.fingerprint(path)
            return ours != UNKNOWN and (ours == offered.get(path) or self.is_untouched(path))

        if not self.is_blocked((*git_directory, "HEAD")) and (
            self._overwrite or await to_thread.run_sync(all, map(has_no_work, found | recorded))
        ):
            return True
        self._summary.conflict(git_directory, is_directory=True)
        return False

    async def clear_repository(self, git_directory: Parts, kept: set[Parts]) -> None:
        """Remove what the host's lacks. A leftover branch or `MERGE_HEAD` would still be obeyed."""
        stale = await self._state_files(git_directory) - kept
        if not self.can_remove(stale):
            raise not_ready(
                "This machine is from an earlier release, and cannot replace a repository. Remove "
                "its `.git` with exec, and copy again."
            )
        await self.remove(stale)
        for path in self.recorded(git_directory) - kept:
            self.bases.forget_in_guest(path)

    def can_remove(self, paths: Iterable[Parts]) -> bool:
        return all(map(self._version, paths))

    async def remove(self, paths: Iterable[Parts]) -> None:
        """With the directories that this empties, but for those that make a repository."""
        by_kept: dict[Parts, list[Parts]] = defaultdict(list)
        for path in paths:
            kept = git_layout.git_directory_of(path) or ()
            if kept and "refs" in path:
                kept = path[: path.index("refs") + 1]
            by_kept[kept].append(path)
        for kept, group in by_kept.items():
            versions = {below(self.root, path): self._version(path) for path in group}
            await self._guest.remove(versions, below(self.root, kept))
            for path in group:
                self.bases.forget_in_guest(path)
                for depth in range(len(path), len(kept), -1):
                    self._listings.pop(path[:depth], None)
                    siblings = self._listings[path[: depth - 1]] or {}
                    del siblings[path[depth - 1]]
                    if siblings:
                        break
