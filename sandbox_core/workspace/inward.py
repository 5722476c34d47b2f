"""copy_in. Every decision is made, and every limit checked, before anything is written."""

import stat
from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from secrets import token_hex

import anyio
from anyio import from_thread, to_thread

from sandbox_core.api.copies import Copied, CopyIn
from sandbox_core.api.trees import MAX_BATCH_PATH_CHARS, Part
from sandbox_core.errors import FirecellError
from sandbox_core.workspace import git_index, git_layout
from sandbox_core.workspace.gathering import Files, Gathering, secret_source
from sandbox_core.workspace.git_command import GitError
from sandbox_core.workspace.guest_tree import GuestTree, batches, below
from sandbox_core.workspace.history import Verdict
from sandbox_core.workspace.host_tree import HostTree
from sandbox_core.workspace.landing import Landing
from sandbox_core.workspace.ledger import Ledger
from sandbox_core.workspace.names import Parts
from sandbox_core.workspace.secrets import is_secret
from sandbox_core.workspace.selection import Selection
from sandbox_core.workspace.streaming import changed_meanwhile


async def copy_in(request: CopyIn, tree: HostTree, guest: GuestTree, ledger: Ledger) -> Copied:
    source, is_directory = await to_thread.run_sync(_find_source, tree, request.source)
    found = await guest.status(request.destination)
    if found.entry is not None and (found.entry.kind == "directory") != is_directory:
        raise FirecellError(
            "invalid_argument",
            "One of `source` and `destination` is a directory, and the other is not. "
            "`destination` is the path that `source` gets, so end it with the new name.",
        )
    host_root = tree.path.joinpath(*source)
    landing = await Landing.begin(guest, found, host_root, ledger, request.overwrite)
    gathered = Gathering(tree, source, found.path, ledger, resources := ExitStack())
    try:
        if is_directory:
            await to_thread.run_sync(gathered.whole_tree, request)
            landing.baseline.record_tree()
        else:
            ledger.source_name = source[-1]
            await to_thread.run_sync(gathered.one_file)
        upload = _Upload(request, gathered, landing, ledger)
        await upload.plan()
        await upload.send(guest)
    except GitError:
        raise FirecellError(
            "not_ready",
            "The host's git cannot read a repository in `source`, so nothing was copied. Ask the "
            'user to run `git fsck` there, or pass `exclude=[".git"]`.',
        ) from None
    finally:
        with anyio.CancelScope(shield=True):
            await to_thread.run_sync(resources.close)
        await landing.baseline.save(guest, ledger)
    return ledger.copied()


def _find_source(tree: HostTree, given: str) -> tuple[Parts, bool]:
    source = tree.locate(given, "source")
    mode = status.st_mode if (status := tree.status(source)) else 0
    if is_secret(source, stat.S_ISDIR(mode)):
        raise secret_source()
    if not mode:
        raise FirecellError(
            "not_found",
            f"There is no such `source` in the workspace {tree.path}. "
            f"Give a path from there, or `.` for all of it.",
        )
    if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
        raise FirecellError("invalid_argument", "`source` must be a regular file or a directory.")
    return source, stat.S_ISDIR(mode)


@dataclass(frozen=True)
class _Step:
    path: Parts
    part: Part
    fingerprint: str | None = None
    """Of the file or link that this part completes."""


class _Upload:
    """Paths are from the source. What is not async blocks."""

    def __init__(
        self, request: CopyIn, gathered: Gathering, landing: Landing, ledger: Ledger
    ) -> None:
        self._request = request
        self._gathered = gathered
        self._landing = landing
        self._ledger = ledger
        self._directories: list[Parts] = []
        self._files: Files = {}

    async def plan(self) -> None:
        """Also removes what git would, since that may be in the way of a new file."""
        gathered, landing = self._gathered, self._landing
        gone = await to_thread.run_sync(self._gone_from_host)
        await landing.look([*(x.path for x in gathered.files), *gathered.empty_directories, *gone])
        untouched = await to_thread.run_sync(self._sort_gone, gone)
        files, directories = dict(gathered.files), list(gathered.empty_directories)
        taken, untracked = dict[Parts, set[Parts]](), set[Parts]()
        for git_directory, its_files in gathered.repositories.items():
            offered = {file.path: fingerprint for file, fingerprint in its_files.items()}
            if await landing.takes_repository(git_directory, offered):
                directories += [(*git_directory, name) for name in ("objects", "refs")]
                await landing.look([*offered, *directories[-2:]])
                untracked |= await self._tracked_among(untouched, git_directory)
                taken[git_directory] = set(offered)
                files |= its_files
        for git_directory, paths in taken.items():
            await landing.clear_repository(git_directory, kept=paths)
        await landing.remove(untracked)
        if untracked:
            self._ledger.notes.append(f"Removed {len(untracked)} files that git no longer has.")
        for path in sorted(untouched - untracked):
            self._ledger.deleted(path)
        await to_thread.run_sync(self._decide, files, directories)

    def _gone_from_host(self) -> list[Parts]:
        gathered, selection = self._gathered, Selection((), exclude=self._request.exclude)
        unsent = self._landing.recorded() - {file.path for file in gathered.files}
        tree, source = gathered.tree, gathered.source
        return [
            path
            for path in sorted(unsent)
            if (tree.lacks(source + path) or stat.S_ISDIR(tree.mode(source + path)))
            and self._landing.baseline.history(path).is_shared
            and not selection.excludes(path)
        ]

    def _sort_gone(self, gone: list[Parts]) -> set[Parts]:
        """Those that the machine still has as they were."""
        untouched = set()
        for path in gone:
            entry = self._landing.entry(path)
            if entry is None or entry.kind == "directory":
                self._landing.baseline.forget_in_guest(path)
            elif self._request.overwrite or self._landing.is_untouched(path):
                untouched.add(path)
            else:
                self._ledger.conflict(path)
        return untouched

    async def _tracked_among(self, paths: set[Parts], git_directory: Parts) -> set[Parts]:
        """By the machine's index. Left behind, they would come back with the next `git add`."""
        top, landing = git_directory[:-1], self._landing
        if paths and landing.entry((*git_directory, "index")) and landing.can_remove(paths):
            index = await landing.index((*git_directory, "index"))
            with suppress(ValueError):
                found = await to_thread.run_sync(git_index.lists, index, lambda x: top + x in paths)
                return {top + path for path in found}
        return set()

    def _decide(self, files: Files, directories: list[Parts]) -> None:
        for path in directories:
            verdict = self._landing.directory_verdict(path)
            if verdict is Verdict.WRITE:
                self._directories.append(path)
            elif verdict is Verdict.CONFLICT:
                self._ledger.conflict(path)
        for file, fingerprint in files.items():
            from_thread.check_cancelled()
            verdict = self._landing.verdict(file.path, fingerprint)
            if verdict is Verdict.WRITE:
                self._files[file] = fingerprint
            elif verdict is Verdict.CONFLICT:
                self._ledger.conflict(file.path)
            else:
                self._landing.record(file.path, fingerprint)

    async def send(self, guest: GuestTree) -> None:
        upload, unfinished = token_hex(8), None
        try:
            with closing(self._steps()) as steps:
                groups = batches(steps, _cost)
                while batch := await to_thread.run_sync(lambda: next(groups, None)):
                    parts = [step.part for step in batch]
                    unfinished = parts[0].path
                    await guest.put(upload, parts)
                    if parts[0].last:
                        unfinished = None
                    for step in batch:
                        if step.fingerprint is not None:
                            self._ledger.wrote(step.part.offset_bytes + len(step.part.data))
                            self._landing.record(step.path, step.fingerprint)
                    await self._ledger.advance("bytes copied", sum(len(p.data) for p in parts))
        finally:
            await guest.give_up(upload, unfinished)

    def _steps(self) -> Generator[_Step]:
        root = self._landing.root
        for path in self._directories:
            yield _Step(path, Part(path=below(root, path), kind="directory", mode=0o755))
        for file, inspected in self._files.items():
            like = Part(path=below(root, file.path), replaces=self._landing.version(file.path))
            try:
                for part, sent in file.parts(like):
                    is_index = sent is not None and git_layout.is_index(file.path)
                    yield _Step(file.path, part, inspected if is_index else sent)
            except (FileNotFoundError, NotADirectoryError):
                raise changed_meanwhile(file.path) from None


def _cost(step: _Step) -> tuple[int, int]:
    # A part that leaves its file unfinished goes alone, so that the file can be given up after it.
    chars = len(step.part.path) + len(step.part.target) if step.part.last else MAX_BATCH_PATH_CHARS
    return chars, len(step.part.data)
