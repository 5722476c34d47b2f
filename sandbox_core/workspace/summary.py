"""The account of one copy: its progress, and what it did and did not do."""

from collections import Counter
from enum import Enum
from typing import Any

import anyio

from policies.output import Report, clean_line
from sandbox_core.api.copies import Copied, CopiedOut
from sandbox_core.concurrency.progress import Progress
from sandbox_core.workspace.paths import Parts, joined

MAX_LISTED_PATHS = 30
MAX_LISTED_PATH_CHARS = 160
_PROGRESS_INTERVAL_S = 1
# Nearly every project has these, and nobody meant to copy them out.
_ROUTINE = (".git", "__pycache__", "node_modules", ".venv")


class Reason(Enum):
    """Why an entry was skipped. The earlier ones get the room in a list that is cut short."""

    SECRET = "secret"  # noqa: S105
    SCRUBBED = "copied without credentials"
    PROTECTED = "protected"
    NO_REPOSITORY = "not a usable repository"
    UNREADABLE = "unreadable"
    UNWRITABLE = "not writable on the host"
    UNSAFE_NAME = "unsafe name"
    UNSAFE_LINK = "unsafe link"
    HARD_LINK = "a hard link; use tar --hard-dereference"
    SPECIAL = "not a regular file"
    EXCLUDED = "excluded"
    IGNORED = "ignored"


INCOMPLETE = "The copy is incomplete"
_ADVICE = {
    Reason.SECRET: "No argument copies a secret that was skipped.",
    Reason.PROTECTED: (
        "Protected paths are firecell's own, or ones that the host's tools act on unasked. No "
        "argument lifts this: if one has to change, show the user the change."
    ),
    Reason.NO_REPOSITORY: (
        "A `.git` was left out, so git will not work there. Its repository must be one that git "
        "reads on the host, and that is in the source or belongs to it."
    ),
    Reason.UNREADABLE: f"{INCOMPLETE}, since some paths could not be read.",
    Reason.UNWRITABLE: f"{INCOMPLETE}, since some paths could not be written.",
}
_KEPT_ON_THE_HOST = (
    "The host's side of each conflict was kept. Copy out to another directory and merge, or use "
    "`overwrite` if the user agrees to lose it. A directory and a file never replace each other."
)
_KEPT_IN_THE_MACHINE = (
    "The machine's side of each conflict was kept. Copy in to another directory and merge, or use "
    "`overwrite` to lose it, with the commits in a `.git/`. A directory and a file never replace "
    "each other."
)
_TRACKED_SECRETS = (
    "`tracked_secrets` were copied, since `.git` holds the same. To keep them out of a machine, "
    'pass `exclude=[".git"]`.'
)


class _Paths:
    """The first few, and a count of all."""

    def __init__(self) -> None:
        self.first: list[str] = []
        self.count = 0

    def add(self, path: str) -> None:
        self.count += 1
        if len(self.first) < MAX_LISTED_PATHS:
            self.first.append(path)


class CopySummary:
    def __init__(self, progress: Progress) -> None:
        self.files = 0
        self.size_bytes = 0
        self.notes: list[str] = []
        self.source_name = "."
        """What to call the source itself, whose path from the source is empty."""
        self._skipped = {reason: _Paths() for reason in Reason}
        self._worth_advice: set[Reason] = set()
        self._written = _Paths()
        self._deleted = _Paths()
        self._conflicts = _Paths()
        self._tracked_secrets = _Paths()
        self._progress = progress
        self._reported_at = anyio.current_time()
        self._moved: Counter[str] = Counter()

    def wrote(self, size_bytes: int) -> None:
        self.files += 1
        self.size_bytes += size_bytes

    def wrote_on_host(self, path: Parts, size_bytes: int) -> None:
        self.wrote(size_bytes)
        self._written.add(self._name(path))

    def skip(self, path: Parts, reason: Reason, is_directory: bool = False) -> None:
        self._skipped[reason].add(self._name(path) + ("/" if is_directory else ""))
        if reason is not Reason.PROTECTED or not (path and path[-1] in _ROUTINE):
            self._worth_advice.add(reason)

    def deleted(self, path: Parts) -> None:
        self._deleted.add(self._name(path))

    def conflict(self, path: Parts, is_directory: bool = False) -> None:
        self._conflicts.add(self._name(path) + ("/" if is_directory else ""))

    def tracked_secret(self, path: Parts) -> None:
        self._tracked_secrets.add(self._name(path))

    async def advance(self, what: str, amount: int) -> None:
        """Add to a running total, such as of `bytes copied`, and now and then report it."""
        self._moved[what] += amount
        if anyio.current_time() - self._reported_at >= _PROGRESS_INTERVAL_S:
            self._reported_at = anyio.current_time()
            await self._progress(f"{self._moved[what]:,} {what}")

    def copied(self) -> Copied:
        fields = self._fields("tracked_secrets", self._tracked_secrets)
        if self._deleted.count:
            fields["notes"] += ["What is in `deleted` is gone from the host, not from the machine."]
        if self._conflicts.count:
            fields["notes"] += [_KEPT_IN_THE_MACHINE]
        if self._tracked_secrets.count:
            fields["notes"] += [_TRACKED_SECRETS]
        return Copied(**fields | {"tracked_secrets": fields["tracked_secrets"] or None})

    def copied_out(self) -> CopiedOut:
        fields = self._fields("written", self._written)
        if self._deleted.count:
            fields["notes"] += ["What is in `deleted` is gone from the machine, not from the host."]
        if self._conflicts.count:
            fields["notes"] += [_KEPT_ON_THE_HOST]
        return CopiedOut(**fields)

    def _fields(self, own_name: str, own: _Paths) -> dict[str, Any]:
        reports: list[Report] = []

        def show(path: str) -> str:
            line, report = clean_line(path, MAX_LISTED_PATH_CHARS)
            reports.append(report)
            return line

        listed = [(path, why) for why, paths in self._skipped.items() for path in paths.first]
        skipped = [f"{show(path)} ({why.value})" for path, why in listed[:MAX_LISTED_PATHS]]
        fields: dict[str, Any] = {
            "files": self.files,
            "size_bytes": self.size_bytes,
            "skipped": skipped,
            "more_skipped": sum(paths.count for paths in self._skipped.values()) - len(skipped),
        }
        lists = {own_name: own, "deleted": self._deleted, "conflicts": self._conflicts}
        for name, paths in lists.items():
            fields[name] = [show(path) for path in paths.first]
            fields[f"more_{name}"] = paths.count - len(paths.first)
        advice = [text for reason, text in _ADVICE.items() if reason in self._worth_advice]
        return fields | {"sanitized": Report.total(reports).as_dict(), "notes": self.notes + advice}

    def _name(self, path: Parts) -> str:
        return joined(path) if path else self.source_name
