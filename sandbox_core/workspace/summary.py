"""The summary of one copy: its progress, and what it did and did not do."""

from collections import Counter, defaultdict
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
    NESTED = "a repository of its own"
    UNSEEN = "changed, but git does not look at it"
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
    Reason.NESTED: "A branch has only a submodule's commit id. Copy out its work separately.",
    Reason.UNSEEN: f"{INCOMPLETE}, since some changes are in no commit. Copy those files by name.",
    Reason.UNREADABLE: f"{INCOMPLETE}, since some paths could not be read.",
    Reason.UNWRITABLE: f"{INCOMPLETE}, since some paths could not be written.",
}
_NO_SWAP = "A directory and a file never replace each other."
# By the list that each explains.
_COPY_OUT_NOTES = {
    "deleted": "What is in `deleted` is gone from the machine. Pass `delete` for the host too.",
    "conflicts": "The host's side of each conflict was kept. Copy out to another directory and "
    f"merge, or use `overwrite` if the user agrees to lose it. {_NO_SWAP}",
}
_BRANCH_NOTES = {
    "protected": "The host's tools may act on what is in `protected` once it is checked out. Tell "
    "the user to read those changes first."
}
_COPY_IN_NOTES = {
    "deleted": "What is in `deleted` is gone from the host, not from the machine.",
    "conflicts": "The machine's side of each conflict was kept. Copy in to another directory and "
    f"merge, or use `overwrite` to lose it, with the commits in a `.git/`. {_NO_SWAP}",
    "tracked_secrets": "`tracked_secrets` were copied, since `.git` holds the same. To keep them "
    'out of a machine, pass `exclude=[".git"]`.',
}


class CopySummary:
    def __init__(self, progress: Progress) -> None:
        self.files = 0
        self.size_bytes = 0
        self.notes: list[str] = []
        self.source_name = "."
        """What to call the source itself, whose path from the source is empty."""
        # `EntryCounter` bounds these.
        self._skipped: dict[Reason, list[str]] = {reason: [] for reason in Reason}
        self._lists: dict[str, list[str]] = defaultdict(list)
        self.refused: list[Parts] = []
        """What was skipped though somebody may have wanted it."""
        self.conflicts: list[Parts] = []
        self._worth_advice: set[Reason] = set()
        self._progress = progress
        self._reported_at = anyio.current_time()
        self._moved: Counter[str] = Counter()

    def wrote(self, size_bytes: int) -> None:
        self.files += 1
        self.size_bytes += size_bytes

    def wrote_on_host(self, path: Parts, size_bytes: int) -> None:
        self.wrote(size_bytes)
        self._lists["written"].append(self._name(path))

    def skip(self, path: Parts, reason: Reason, is_directory: bool = False) -> None:
        self._skipped[reason].append(self._name(path, is_directory))
        if reason is not Reason.PROTECTED or not (path and path[-1] in _ROUTINE):
            self._worth_advice.add(reason)
            if reason not in (Reason.IGNORED, Reason.EXCLUDED):
                self.refused.append(path)

    def deleted(self, path: Parts) -> None:
        self._lists["deleted"].append(self._name(path))

    def conflict(self, path: Parts, is_directory: bool = False) -> None:
        self.conflicts.append(path)
        self._lists["conflicts"].append(self._name(path, is_directory))

    def protected(self, path: Parts) -> None:
        self._lists["protected"].append(self._name(path))

    def tracked_secret(self, path: Parts) -> None:
        self._lists["tracked_secrets"].append(self._name(path))

    async def advance(self, what: str, amount: int) -> None:
        """Add to a running total, such as of `bytes copied`, and now and then report it."""
        self._moved[what] += amount
        if anyio.current_time() - self._reported_at >= _PROGRESS_INTERVAL_S:
            self._reported_at = anyio.current_time()
            await self._progress(f"{self._moved[what]:,} {what}")

    def copied(self) -> Copied:
        fields = self._fields(_COPY_IN_NOTES, "tracked_secrets")
        return Copied(**fields | {"tracked_secrets": fields["tracked_secrets"] or None})

    def copied_out(self, *, suggest_delete: bool = False) -> CopiedOut:
        notes = {k: v for k, v in _COPY_OUT_NOTES.items() if suggest_delete or k != "deleted"}
        return CopiedOut(**self._fields(notes, "written"))

    def branched(self, branch: str, commits: list[str]) -> CopiedOut:
        self._lists["commits"] = commits
        if not commits:
            self.notes.append("The machine had no new work, so the branch gained no commit.")
        return CopiedOut(
            **self._fields(_BRANCH_NOTES, "written", "commits", "protected"), branch=branch
        )

    def _fields(self, list_notes: dict[str, str], *own_lists: str) -> dict[str, Any]:
        lists = {name: self._lists[name] for name in (*own_lists, "deleted", "conflicts")}
        lists["skipped"] = [path for paths in self._skipped.values() for path in paths]
        fields: dict[str, Any] = {"files": self.files, "size_bytes": self.size_bytes}
        reports = []
        for name, paths in lists.items():
            cleaned = [clean_line(path, MAX_LISTED_PATH_CHARS) for path in paths[:MAX_LISTED_PATHS]]
            reports += [report for _, report in cleaned]
            fields[name] = [line for line, _ in cleaned]
            fields[f"more_{name}"] = len(paths) - len(cleaned)
        reasons = (reason for reason, paths in self._skipped.items() for _ in paths)
        fields["skipped"] = [f"{path} ({next(reasons).value})" for path in fields["skipped"]]
        notes = self.notes + [note for why, note in _ADVICE.items() if why in self._worth_advice]
        notes += [note for name, note in list_notes.items() if lists[name]]
        return fields | {"sanitized": Report.total(reports).as_dict(), "notes": notes}

    def _name(self, path: Parts, is_directory: bool = False) -> str:
        return (joined(path) if path else self.source_name) + ("/" if is_directory else "")
