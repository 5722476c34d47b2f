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
from sandbox_core.workspace.compare.three_way import Action
from sandbox_core.workspace.copy_in.destination import GuestDestination
from sandbox_core.workspace.copy_in.scan import Files, HostScan, secret_source
from sandbox_core.workspace.git import index as git_index
from sandbox_core.workspace.git import layout as git_layout
from sandbox_core.workspace.git.command import GitError
from sandbox_core.workspace.guest_tree import GuestTree, batches, below
from sandbox_core.workspace.host_tree import HostTree
from sandbox_core.workspace.paths import Parts
from sandbox_core.workspace.secrets import is_secret
from sandbox_core.workspace.selection import Selection
from sandbox_core.workspace.streaming import changed_meanwhile
from sandbox_core.workspace.summary import CopySummary


async def copy_in(
    request: CopyIn, tree: HostTree, guest: GuestTree, summary: CopySummary
) -> Copied:
    source, is_directory = await to_thread.run_sync(_find_source, tree, request.source)
    found = await guest.status(request.destination)
    if found.entry is not None and (found.entry.kind == "directory") != is_directory:
        raise FirecellError(
            "invalid_argument",
            "One of `source` and `destination` is a directory, and the other is not. "
            "`destination` is the path that `source` gets, so end it with the new name.",
        )
    host_root = tree.path.joinpath(*source)
    destination = await GuestDestination.begin(guest, found, host_root, summary, request.overwrite)
    scan = HostScan(tree, source, found.path, summary, resources := ExitStack())
    try:
        if is_directory:
            await to_thread.run_sync(scan.whole_tree, request)
            destination.bases.record_tree()
        else:
            summary.source_name = source[-1]
            await to_thread.run_sync(scan.one_file)
        upload = _Upload(request, scan, destination, summary)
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
        await destination.bases.save(guest, summary)
    return summary.copied()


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
        self, request: CopyIn, scan: HostScan, destination: GuestDestination, summary: CopySummary
    ) -> None:
        self._request = request
        self._scan = scan
        self._destination = destination
        self._summary = summary
        self._directories: list[Parts] = []
        self._files: Files = {}

    async def plan(self) -> None:
        """Also removes what git would, since that may be in the way of a new file."""
        scan, destination = self._scan, self._destination
        gone = await to_thread.run_sync(self._gone_from_host)
        await destination.look([*(x.path for x in scan.files), *scan.empty_directories, *gone])
        untouched = await to_thread.run_sync(self._sort_gone, gone)
        files, directories = dict(scan.files), list(scan.empty_directories)
        taken, untracked = dict[Parts, set[Parts]](), set[Parts]()
        for git_directory, its_files in scan.repositories.items():
            offered = {file.path: fingerprint for file, fingerprint in its_files.items()}
            if await destination.takes_repository(git_directory, offered):
                directories += [(*git_directory, name) for name in ("objects", "refs")]
                await destination.look([*offered, *directories[-2:]])
                untracked |= await self._tracked_among(untouched, git_directory)
                taken[git_directory] = set(offered)
                files |= its_files
        for git_directory, paths in taken.items():
            await destination.clear_repository(git_directory, kept=paths)
        await destination.remove(untracked)
        if untracked:
            self._summary.notes.append(f"Removed {len(untracked)} files that git no longer has.")
        for path in sorted(untouched - untracked):
            self._summary.deleted(path)
        await to_thread.run_sync(self._decide, files, directories)

    def _gone_from_host(self) -> list[Parts]:
        scan, selection = self._scan, Selection((), exclude=self._request.exclude)
        unsent = self._destination.recorded() - {file.path for file in scan.files}
        tree, source = scan.tree, scan.source
        return [
            path
            for path in sorted(unsent)
            if (tree.lacks(source + path) or stat.S_ISDIR(tree.mode(source + path)))
            and self._destination.bases.of(path).is_shared
            and not selection.excludes(path)
        ]

    def _sort_gone(self, gone: list[Parts]) -> set[Parts]:
        """Those that the machine still has as they were."""
        untouched = set()
        for path in gone:
            entry = self._destination.entry(path)
            if entry is None or entry.kind == "directory":
                self._destination.bases.forget_in_guest(path)
            elif self._request.overwrite or self._destination.is_untouched(path):
                untouched.add(path)
            else:
                self._summary.conflict(path)
        return untouched

    async def _tracked_among(self, paths: set[Parts], git_directory: Parts) -> set[Parts]:
        """By the machine's index. Left behind, they would come back with the next `git add`."""
        top, destination = git_directory[:-1], self._destination
        if paths and destination.entry((*git_directory, "index")) and destination.can_remove(paths):
            index = await destination.index((*git_directory, "index"))
            with suppress(ValueError):
                found = await to_thread.run_sync(git_index.lists, index, lambda x: top + x in paths)
                return {top + path for path in found}
        return set()

    def _decide(self, files: Files, directories: list[Parts]) -> None:
        for path in directories:
            verdict = self._destination.directory_verdict(path)
            if verdict is Action.WRITE:
                self._directories.append(path)
            elif verdict is Action.CONFLICT:
                self._summary.conflict(path)
        for file, fingerprint in files.items():
            from_thread.check_cancelled()
            verdict = self._destination.verdict(file.path, fingerprint)
            if verdict is Action.WRITE:
                self._files[file] = fingerprint
            elif verdict is Action.CONFLICT:
                self._summary.conflict(file.path)
            else:
                self._destination.record(file.path, fingerprint)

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
                            self._summary.wrote(step.part.offset_bytes + len(step.part.data))
                            self._destination.record(step.path, step.fingerprint)
                    await self._summary.advance("bytes copied", sum(len(p.data) for p in parts))
        finally:
            await guest.give_up(upload, unfinished)

    def _steps(self) -> Generator[_Step]:
        root = self._destination.root
        for path in self._directories:
            yield _Step(path, Part(path=below(root, path), kind="directory", mode=0o755))
        for file, inspected in self._files.items():
            like = Part(path=below(root, file.path), replaces=self._destination.version(file.path))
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
