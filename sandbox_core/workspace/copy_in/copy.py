"""copy_in. Every decision is made, and every limit checked, before anything is written."""

import stat
from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

import anyio
from anyio import from_thread, to_thread

from sandbox_core.api.copies import Copied, CopyIn
from sandbox_core.api.trees import Part
from sandbox_core.errors import FirecellError, invalid_argument, not_found, not_ready
from sandbox_core.workspace.copy_in.destination import GuestDestination
from sandbox_core.workspace.copy_in.scan import Files, HostScan, secret_source
from sandbox_core.workspace.git import index as git_index
from sandbox_core.workspace.git import layout as git_layout
from sandbox_core.workspace.git.command import GitError
from sandbox_core.workspace.guest_tree import GuestTree, batches
from sandbox_core.workspace.host_tree import HostTree
from sandbox_core.workspace.paths import Parts
from sandbox_core.workspace.secrets import is_secret
from sandbox_core.workspace.selection import Selection
from sandbox_core.workspace.streaming import changed_meanwhile, kinds_differ
from sandbox_core.workspace.summary import CopySummary


async def copy_in(
    request: CopyIn, tree: HostTree, guest: GuestTree, summary: CopySummary
) -> Copied:
    source, is_directory = await to_thread.run_sync(find_on_host, tree, request.source)
    found = await guest.status(request.destination)
    if found.entry is not None and (found.entry.kind == "directory") != is_directory:
        raise kinds_differ()
    destination = GuestDestination(guest, found, summary, request.overwrite)
    scan = HostScan(tree, source, found.path, summary, resources := ExitStack())
    try:
        async with destination.receiving(tree.path.joinpath(*source)):
            if is_directory:
                await to_thread.run_sync(scan.whole_tree, request)
                destination.bases.record_tree()
            else:
                summary.source_name = source[-1]
                await to_thread.run_sync(scan.one_file)
            await _Upload(request, scan, destination, summary).run()
    except GitError:
        raise unreadable_repository() from None
    finally:
        with anyio.CancelScope(shield=True):
            await to_thread.run_sync(resources.close)
    return summary.copied()


def unreadable_repository() -> FirecellError:
    return not_ready(
        "The host's git cannot read a repository in `source`, so nothing was copied. Ask the "
        'user to run `git fsck` there, or pass `exclude=[".git"]`.'
    )


def find_on_host(tree: HostTree, given: str) -> tuple[Parts, bool]:
    source = tree.locate(given, "source")
    mode = status.st_mode if (status := tree.status(source)) else 0
    if is_secret(source, stat.S_ISDIR(mode)):
        raise secret_source()
    if not mode:
        raise not_found(
            f"There is no such `source` in the workspace {tree.path}. "
            f"Give a path from there, or `.` for all of it."
        )
    if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
        raise invalid_argument("`source` must be a regular file or a directory.")
    return source, stat.S_ISDIR(mode)


@dataclass(frozen=True)
class _Upload:
    """Paths are from the source. What is not async blocks."""

    request: CopyIn
    scan: HostScan
    destination: GuestDestination
    summary: CopySummary

    async def run(self) -> None:
        with closing(self._parts(*await self._plan())) as parts:
            # Read in batches too, so that a small file does not cost a trip to a thread.
            groups = batches(parts, lambda each: (len(each[1].path), len(each[1].data)))
            while batch := await to_thread.run_sync(lambda: next(groups, None)):
                for path, part, fingerprint in batch:
                    await self.destination.send(path, part, fingerprint)
                    await self.summary.advance("bytes copied", len(part.data))

    async def _plan(self) -> tuple[Files, list[Parts]]:
        """What to offer. Also removes what git would, since that may be in a new file's way."""
        scan, destination = self.scan, self.destination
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
            self.summary.notes.append(f"Removed {len(untracked)} files that git no longer has.")
        for path in sorted(untouched - untracked):
            self.summary.deleted(path)
        return files, directories

    def _gone_from_host(self) -> list[Parts]:
        scan, selection = self.scan, Selection((), exclude=self.request.exclude)
        unsent = self.destination.recorded() - {file.path for file in scan.files}
        tree, source = scan.tree, scan.source
        return [
            path
            for path in sorted(unsent)
            if (tree.lacks(source + path) or stat.S_ISDIR(tree.mode(source + path)))
            and self.destination.bases.of(path).is_shared
            and not selection.excludes(path)
        ]

    def _sort_gone(self, gone: list[Parts]) -> set[Parts]:
        """Those that the machine still has as they were."""
        untouched = set()
        for path in gone:
            entry = self.destination.entry(path)
            if entry is None or entry.kind == "directory":
                self.destination.bases.forget_in_guest(path)
            elif self.request.overwrite or self.destination.is_untouched(path):
                untouched.add(path)
            else:
                self.summary.conflict(path)
        return untouched

    async def _tracked_among(self, paths: set[Parts], git_directory: Parts) -> set[Parts]:
        """By the machine's index. Left behind, they would come back with the next `git add`."""
        top, destination = git_directory[:-1], self.destination
        if paths and destination.entry((*git_directory, "index")) and destination.can_remove(paths):
            index = await destination.index((*git_directory, "index"))
            with suppress(ValueError):
                found = await to_thread.run_sync(git_index.lists, index, lambda x: top + x in paths)
                return {top + path for path in found}
        return set()

    def _parts(
        self, files: Files, directories: list[Parts]
    ) -> Generator[tuple[Parts, Part, str | None]]:
        destination = self.destination
        directories = list(filter(destination.needs_directory, directories))
        needed = []
        for file, inspected in files.items():
            from_thread.check_cancelled()
            if destination.needs_file(file.path, inspected):
                needed.append(file)
        for path in directories:
            yield path, destination.part(path, kind="directory"), None
        for file in needed:
            try:
                for part, sent in file.parts(destination.part(file.path)):
                    yield file.path, part, files[file] if git_layout.is_index(file.path) else sent
            except (FileNotFoundError, NotADirectoryError):
                raise changed_meanwhile(file.path) from None
