"""The machine's side of copy_out: a bounded list of what it says it has, with safe names."""

from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass

from anyio import from_thread, to_thread

from sandbox_core.api.trees import MAX_BATCH_BYTES, Entry, Listing, Piece, Span
from sandbox_core.errors import invalid_argument, not_found
from sandbox_core.workspace.compare.three_way import link_fingerprint
from sandbox_core.workspace.guest_tree import GuestTree, bad_answer, batches
from sandbox_core.workspace.limits import EntryCounter
from sandbox_core.workspace.paths import Parts, below, can_name, is_safe
from sandbox_core.workspace.patterns import MAX_IGNORE_FILE_BYTES
from sandbox_core.workspace.protection import ProtectionByName
from sandbox_core.workspace.selection import Scope, Selection
from sandbox_core.workspace.streaming import changed_meanwhile, whole_file
from sandbox_core.workspace.summary import CopySummary, Reason

_Answered = list[tuple[Parts, Scope, Listing]]


@dataclass(frozen=True, slots=True)
class GuestEntry:
    """A file, link or directory, by its path from the source."""

    path: Parts
    kind: str
    size_bytes: int
    executable: bool
    target: str
    version: str

    @classmethod
    def of(cls, path: Parts, entry: Entry) -> "GuestEntry":
        size_bytes = entry.size_bytes if entry.kind == "file" else 0
        target = (entry.target or "") if entry.kind == "link" else ""
        return cls(path, entry.kind, size_bytes, entry.executable, target, entry.version)


async def find_source(guest: GuestTree, source: str) -> tuple[str, Entry]:
    """Its absolute path, and what is there."""
    found = await guest.status(source)
    if found.entry is None:
        raise not_found(
            "There is no such `source` in the machine. A relative path starts at the user's home.",
            "no_such_file",
        )
    if found.entry.kind not in ("file", "directory"):
        raise invalid_argument("`source` must be a regular file or a directory.")
    return found.path, found.entry


@dataclass
class GuestScan:
    """Paths are from `root`. `protection` judges them as they would be below `destination`."""

    _guest: GuestTree
    _root: str
    _protection: ProtectionByName
    _destination: Parts
    _summary: CopySummary

    def __post_init__(self) -> None:
        self._items: list[GuestEntry] = []
        self._selection = Selection(())
        self._counter = EntryCounter(self._root)
        self._waiting: deque[tuple[Parts, Scope]] = deque()
        self._seen: dict[Parts, bool] = {}
        """Each path, and whether nothing at or below it can be told to be gone."""
        self._listed: dict[Parts, Scope] = {}

    async def walk(
        self, selection: Selection, scope: Scope, honour_gitignore: bool
    ) -> list[GuestEntry]:
        self._selection = selection
        self._waiting.append(((), scope))
        while self._waiting:
            paths = (below(self._root, path) for path, _ in self._waiting)
            listings = await self._guest.list_some(paths)
            answered = [(*self._waiting.popleft(), listing) for listing in listings]
            rules = await self._ignore_files(answered) if honour_gitignore else {}
            await to_thread.run_sync(self._take_all, answered, rules)
            await self._summary.advance("entries listed", sum(len(x.entries) for x in listings))
        return self._items

    async def confirm(self) -> None:
        """Raises FirecellError unless all that was wanted is still as it was listed."""
        unseen = {item.path: item for item in self._items}
        counter = EntryCounter(self._root)

        def compare(directory: Parts, listing: Listing) -> None:
            for entry in listing.entries:
                item = GuestEntry.of((*directory, entry.name), entry)
                counter.count(item.path, item.target)
                before = unseen.pop(item.path, None)
                if before == item:
                    continue
                if before or not isinstance(self._judge(item, self._listed[directory]), Reason):
                    raise changed_meanwhile(item.path)

        async for directory, listing in self._guest.list_all(self._root, list(self._listed)):
            await to_thread.run_sync(compare, directory, listing)
        if unseen:
            raise changed_meanwhile(next(iter(unseen)))

    def has(self, path: Parts) -> bool:
        return path in self._seen

    def gone(self, known: Iterable[Parts]) -> Iterator[Parts]:
        """Those that are known not to be there, as opposed to not looked for. Blocks."""
        for path in sorted(set(known) - self._seen.keys()):
            from_thread.check_cancelled()
            is_unseen = any(self._seen.get(path[:depth]) for depth in range(len(path)))
            if not is_unseen and not self._selection.excludes(path):
                yield path

    async def fingerprints(
        self, items: list[GuestEntry], is_wanted: Callable[[Parts], object]
    ) -> dict[Parts, str | None]:
        """The guest's word on each link, and on the files that `is_wanted` picks in a thread.

        A lie can hide its own change or fetch an unchanged file. It cannot make a host file
        replaceable, which rests on digests that were computed on the host.
        """
        found: dict[Parts, str | None] = {}
        is_executable: dict[Parts, bool] = {}

        def sort() -> None:
            for item in items:
                from_thread.check_cancelled()
                if item.kind == "link":
                    found[item.path] = link_fingerprint(item.target)
                elif item.kind == "file" and is_wanted(item.path):
                    is_executable[item.path] = item.executable

        await to_thread.run_sync(sort)
        async for path, fingerprint in self._guest.fingerprints(self._root, is_executable):
            found[path] = fingerprint
            await self._summary.advance("files compared", 1)
        return found

    async def starts(
        self, files: Iterable[GuestEntry], max_bytes: int = MAX_BATCH_BYTES
    ) -> AsyncGenerator[tuple[GuestEntry, Piece]]:
        """Each file with its first piece, asked for in batches."""
        spans = (
            (x, Span(path=below(self._root, x.path), length_bytes=min(x.size_bytes, max_bytes)))
            for x in files
        )
        for batch in batches(spans, lambda each: (len(each[1].path), each[1].length_bytes)):
            pieces = await self._guest.get([span for _, span in batch])
            for (file, _), piece in zip(batch, pieces, strict=True):
                yield file, piece

    def content(self, file: GuestEntry, first: Piece) -> aclosing[AsyncGenerator[bytes]]:
        """Only the version that was listed is taken, so a check of the listed sizes holds."""
        is_as_listed = first.size_bytes == file.size_bytes and file.version in ("", first.version)
        if first.problem is not None or not is_as_listed:
            raise changed_meanwhile(file.path)
        return aclosing(whole_file(self._guest, below(self._root, file.path), first))

    async def _ignore_files(self, answered: _Answered) -> dict[Parts, bytes]:
        wanted = []
        for directory, scope, listing in answered:
            entry = next((each for each in listing.entries if each.name == ".gitignore"), None)
            path = (*directory, ".gitignore")
            is_wanted = not scope.ignored and can_name(below(self._root, path))
            if entry and entry.kind == "file" and is_wanted:
                wanted.append(GuestEntry.of(path, entry))
        max_bytes = MAX_IGNORE_FILE_BYTES + 1
        return {
            file.path[:-1]: piece.data[: min(file.size_bytes, max_bytes)]
            async for file, piece in self.starts(wanted, max_bytes)
        }

    def _take_all(self, answered: _Answered, rules: dict[Parts, bytes]) -> None:
        for directory, scope, listing in answered:
            if listing.problem is not None:
                self._seen[directory] = True
                self._summary.skip(directory, Reason.UNREADABLE, is_directory=bool(directory))
                continue
            if directory in rules:
                scope = self._selection.with_rules(scope, directory, rules[directory])
            self._listed[directory] = scope
            for entry in sorted(listing.entries, key=lambda entry: entry.name):
                from_thread.check_cancelled()
                self._take((*directory, entry.name), entry, scope)

    def _take(self, path: Parts, entry: Entry, scope: Scope) -> None:
        item, is_directory = GuestEntry.of(path, entry), entry.kind == "directory"
        self._counter.count(path, item.target)
        # Names that are not UTF-8 may look alike once decoded.
        if path in self._seen and "\N{REPLACEMENT CHARACTER}" not in entry.name:
            raise bad_answer("one name twice in a directory")
        judged = self._judge(item, scope)
        self._seen[path] = is_directory and isinstance(judged, Reason)
        if isinstance(judged, Reason):
            self._summary.skip(path, judged, is_directory)
            return
        self._items.append(item)
        if is_directory:
            self._waiting.append((path, judged))

    def _judge(self, item: GuestEntry, scope: Scope) -> Scope | Reason:
        if not is_safe(item.path[-1]) or not can_name(below(self._root, item.path)):
            return Reason.UNSAFE_NAME
        judged = self._selection.judge(scope, item.path, item.kind == "directory")
        if isinstance(judged, Reason):
            return judged
        if item.kind == "other":
            return Reason.SPECIAL
        # What was copied in is refused later, so that only what has changed is reported.
        if self._selection.is_known(item.path):
            return judged
        return self._protection.refusal(self._destination + item.path, item.kind) or judged
