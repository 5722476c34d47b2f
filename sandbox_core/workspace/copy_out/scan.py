"""The first step of copy_out: a bounded list of what the guest says it has, with safe names."""

from collections import deque
from dataclasses import dataclass

from anyio import from_thread, to_thread

from sandbox_core.api.trees import Entry, Listing, Span
from sandbox_core.errors import FirecellError
from sandbox_core.workspace.guest_tree import GuestTree, bad_answer, batches, below, can_name
from sandbox_core.workspace.limits import EntryCounter
from sandbox_core.workspace.paths import Parts, is_safe
from sandbox_core.workspace.patterns import MAX_IGNORE_FILE_BYTES
from sandbox_core.workspace.protection import ProtectionByName
from sandbox_core.workspace.selection import Scope, Selection
from sandbox_core.workspace.streaming import changed_meanwhile
from sandbox_core.workspace.summary import CopySummary, Reason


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


@dataclass(frozen=True)
class Route:
    source: str
    """In the guest, and absolute."""
    destination: Parts
    """From the workspace."""


async def find_source(guest: GuestTree, source: str) -> tuple[str, Entry]:
    """Its absolute path, and what is there."""
    found = await guest.status(source)
    if found.entry is None:
        raise FirecellError(
            "not_found",
            "There is no such `source` in the machine. A relative path starts at the user's home.",
        )
    if found.entry.kind not in ("file", "directory"):
        raise FirecellError("invalid_argument", "`source` must be a regular file or a directory.")
    return found.path, found.entry


class GuestScan:
    def __init__(
        self, route: Route, selection: Selection, protection: ProtectionByName, summary: CopySummary
    ) -> None:
        self.items: list[GuestEntry] = []
        self._route = route
        self._selection = selection
        self._protection = protection
        self._summary = summary
        self._counter = EntryCounter(route.source)
        self._waiting: deque[tuple[Parts, Scope]] = deque()
        self._seen: dict[Parts, bool] = {}
        """Each path, and whether nothing at or below it can be told to be gone."""
        self._listed: dict[Parts, Scope] = {}

    async def walk(self, guest: GuestTree, scope: Scope, honour_gitignore: bool) -> None:
        self._waiting.append(((), scope))
        while self._waiting:
            listings = await guest.list_some(
                below(self._route.source, path) for path, _ in self._waiting
            )
            answered = [(*self._waiting.popleft(), listing) for listing in listings]
            rules = await self._ignore_files(guest, answered) if honour_gitignore else {}
            await to_thread.run_sync(self._take_all, answered, rules)
            await self._summary.advance("entries listed", sum(len(x.entries) for x in listings))

    async def confirm(self, guest: GuestTree) -> None:
        """Raises FirecellError unless all that was wanted is still as it was listed."""
        unseen = {item.path: item for item in self.items}
        counter = EntryCounter(self._route.source)

        def compare(directory: Parts, listing: Listing) -> None:
            for entry in listing.entries:
                item = GuestEntry.of((*directory, entry.name), entry)
                counter.count(item.path, item.target)
                before = unseen.pop(item.path, None)
                if before is None and isinstance(
                    self._judge(item, self._listed[directory]), Reason
                ):
                    continue
                if before != item:
                    raise changed_meanwhile(item.path)

        async for directory, listing in guest.list_all(self._route.source, list(self._listed)):
            await to_thread.run_sync(compare, directory, listing)
        if unseen:
            raise changed_meanwhile(next(iter(unseen)))

    def is_gone(self, path: Parts) -> bool:
        """Whether a file is known not to be there, as opposed to not looked for."""
        if path in self._seen:
            return False
        return not any(self._seen.get(path[:depth]) for depth in range(len(path)))

    async def _ignore_files(
        self, guest: GuestTree, answered: list[tuple[Parts, Scope, Listing]]
    ) -> dict[Parts, bytes]:
        wanted = []
        for directory, scope, listing in answered:
            entry = next((each for each in listing.entries if each.name == ".gitignore"), None)
            path = below(self._route.source, (*directory, ".gitignore"))
            if entry and entry.kind == "file" and not scope.ignored and can_name(path):
                length_bytes = min(entry.size_bytes, MAX_IGNORE_FILE_BYTES + 1)
                wanted.append((directory, Span(path=path, length_bytes=length_bytes)))
        contents = {}
        for batch in batches(wanted, lambda each: (len(each[1].path), each[1].length_bytes)):
            pieces = await guest.get([span for _, span in batch])
            for (directory, span), piece in zip(batch, pieces, strict=True):
                contents[directory] = piece.data[: span.length_bytes]
        return contents

    def _take_all(
        self, answered: list[tuple[Parts, Scope, Listing]], rules: dict[Parts, bytes]
    ) -> None:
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
        verdict = self._judge(item, scope)
        self._seen[path] = is_directory and isinstance(verdict, Reason)
        if isinstance(verdict, Reason):
            self._summary.skip(path, verdict, is_directory)
            return
        self.items.append(item)
        if is_directory:
            self._waiting.append((path, verdict))

    def _judge(self, item: GuestEntry, scope: Scope) -> Scope | Reason:
        if not is_safe(item.path[-1]) or not can_name(below(self._route.source, item.path)):
            return Reason.UNSAFE_NAME
        verdict = self._selection.judge(scope, item.path, item.kind == "directory")
        if isinstance(verdict, Reason):
            return verdict
        if item.kind == "other":
            return Reason.SPECIAL
        # What was copied in is refused later, so that only what has changed is reported.
        if self._selection.is_known(item.path):
            return verdict
        return self._protection.refusal(self._route.destination + item.path, item.kind) or verdict
