"""The first step of copy_in: all that there is to send, so that a limit is met at once. Blocks."""

import stat
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, replace

from anyio import from_thread

from sandbox_core.api.copies import CopyIn
from sandbox_core.errors import FirecellError, policy_denied
from sandbox_core.workspace import limits
from sandbox_core.workspace.copy_in.source_file import SourceFile
from sandbox_core.workspace.git.checkout import Checkout, enclosing_checkout
from sandbox_core.workspace.git.command import GitError
from sandbox_core.workspace.git.export import export
from sandbox_core.workspace.host_tree import HostTree
from sandbox_core.workspace.paths import Parts, below, can_name
from sandbox_core.workspace.secrets import is_secret
from sandbox_core.workspace.selection import GitStatus, Scope, Selection
from sandbox_core.workspace.summary import CopySummary, Reason

Files = dict[SourceFile, str | None]
"""With the fingerprint of what each would be in the machine."""


@dataclass(eq=False)
class _WorkTree:
    checkout: Checkout
    top: Parts
    """From the source."""
    source: Parts = ()
    """From the top, for one that begins above the source."""
    is_sent: bool = False
    """Whether its `.git` goes too."""

    def inside(self, path: Parts) -> Parts:
        return self.source + path[len(self.top) :]

    def statuses(self, paths: list[Parts]) -> dict[Parts, GitStatus]:
        checkout, inside = self.checkout, {self.inside(path): path for path in paths}
        ignored, decrypted = checkout.ignored(inside), checkout.decrypted(inside)
        return {
            path: GitStatus(x in ignored, x in checkout.object_ids, x in decrypted)
            for x, path in inside.items()
        }


@dataclass(frozen=True)
class _Parent:
    path: Parts
    scope: Scope
    work_tree: _WorkTree | None


@dataclass
class HostScan:
    """Paths are from the source. `resources` must stay open until the files have been sent.

    Raises GitError.
    """

    tree: HostTree
    source: Parts
    destination: str
    summary: CopySummary
    resources: ExitStack

    def __post_init__(self) -> None:
        self.files: Files = {}
        self.repositories: dict[Parts, Files] = {}
        """By the path of each `.git`."""
        self.empty_directories: list[Parts] = []
        self._counter = limits.EntryCounter(self.destination)
        self._size_bytes = 0
        self._chosen: list[SourceFile] = []
        self._entered: list[_Parent] = []
        self._sent_work_trees: list[_WorkTree] = []
        # Those that the machine gets exactly as the host has them.
        self._faithful: set[Parts] = set()

    def one_file(self) -> None:
        file = SourceFile((), self.tree, self.source)
        self._count(file)
        inspection = file.inspect()
        work_tree = self._enclosing_work_tree()
        is_decrypted = work_tree and work_tree.checkout.decrypted([work_tree.source])
        if inspection.reason is Reason.SECRET or is_decrypted:
            raise secret_source()
        if inspection.reason is not None:
            self.summary.skip((), inspection.reason)
        self.files[file] = inspection.fingerprint

    def whole_tree(self, request: CopyIn) -> None:
        self._walk(Selection(self.source, request.include, request.exclude))
        self.files = self._inspect(self._chosen)
        for work_tree in self._sent_work_trees:
            self.repositories[*work_tree.top, ".git"] = self._export(work_tree)
        occupied = {file.path[:-1] for file in self.files}
        occupied |= {each.path[:-1] for each in self._entered if each.path}
        self.empty_directories = [
            each.path
            for each in self._entered
            if each.path not in occupied and not each.scope.ignored
        ]

    def _walk(self, selection: Selection) -> None:
        """A level at a time, so that git is asked once for each and not for each directory."""
        level = [_Parent((), selection.above_source(self.tree), self._enclosing_work_tree())]
        while level:
            asked: dict[_WorkTree | None, list[tuple[_Parent, Parts]]] = defaultdict(list)
            for directory in level:
                try:
                    names = self.tree.names(self.source + directory.path)
                except OSError:
                    if not directory.path:
                        raise
                    self.summary.skip(directory.path, Reason.UNREADABLE)
                    continue
                entered = self._enter(selection, directory, names)
                for name in names:
                    self._counter.count(path := (*entered.path, name))
                    if name != ".git":
                        asked[entered.work_tree].append((entered, path))
            level = []
            for work_tree, entries in asked.items():
                views = work_tree.statuses([path for _, path in entries]) if work_tree else {}
                for directory, path in entries:
                    from_thread.check_cancelled()
                    level += self._take(selection, directory, path, views.get(path))

    def _enclosing_work_tree(self) -> _WorkTree | None:
        if self.tree.mode((*self.source, ".git")):
            return None
        directory = self.tree.path.joinpath(*self.source)
        if (checkout := enclosing_checkout(directory)) is None:
            return None
        return _WorkTree(checkout, (), directory.relative_to(checkout.git.work_tree).parts)

    def _enter(self, selection: Selection, directory: _Parent, names: list[str]) -> _Parent:
        if ".git" in names:
            directory = self._open_work_tree(selection, directory)
        path, scope = directory.path, directory.scope
        if directory.work_tree is None and not scope.ignored and {".git", ".gitignore"} & {*names}:
            directory = replace(directory, scope=selection.with_host_rules(scope, self.tree, path))
        self._entered.append(directory)
        self._faithful.add(path)
        return directory

    def _open_work_tree(self, selection: Selection, directory: _Parent) -> _Parent:
        path, scope, outer = directory.path, directory.scope, directory.work_tree
        if outer is not None and outer.checkout.object_ids.get(outer.inside(path)):
            scope = replace(scope, ignored=False)  # A submodule.
        judged = selection.judge(scope, (*path, ".git"), is_directory=True)
        reason = judged if isinstance(judged, Reason) else None
        # `.git/**` is meant for the repository, while `objects` is meant for the project's files.
        pack = ("objects", "pack")
        if selection.excludes((*path, ".git", *pack)) and not selection.excludes(path + pack):
            reason = Reason.EXCLUDED
        if is_secret(self.source + path, is_directory=True):
            reason = Reason.SECRET
        try:
            checkout = Checkout(self.tree.path.joinpath(*self.source, *path))
        except GitError:
            checkout = None
        if checkout is None or not checkout.belongs_here(self.tree.path):
            reason = reason or Reason.NO_REPOSITORY
        work_tree = _WorkTree(checkout, path, is_sent=reason is None) if checkout else None
        if reason is not None:
            self.summary.skip((*path, ".git"), reason, is_directory=True)
        elif work_tree is not None:
            self._sent_work_trees.append(work_tree)
        return _Parent(path, scope, work_tree or outer)

    def _take(
        self, selection: Selection, parent: _Parent, path: Parts, by_git: GitStatus | None
    ) -> list[_Parent]:
        """Returns it if it is a directory to enter."""
        host_path, work_tree = self.source + path, parent.work_tree
        try:
            status = self.tree.status(host_path)
        except OSError:
            self.summary.skip(path, Reason.UNREADABLE)
            return []
        if status is None:
            return []
        is_directory, is_link = stat.S_ISDIR(status.st_mode), stat.S_ISLNK(status.st_mode)
        repository = None
        if work_tree and work_tree.is_sent and by_git and by_git.is_tracked:
            repository = work_tree.checkout, work_tree.inside(path)
        judged: Scope | Reason
        if not can_name(below(self.destination, path)):
            judged = Reason.UNSAFE_NAME
        elif self.tree.is_firecells(host_path):
            judged = Reason.PROTECTED
        elif (repository is None and is_secret(host_path, is_directory)) or (
            by_git and by_git.is_decrypted and not is_directory
        ):
            judged = Reason.SECRET
        else:
            judged = selection.judge(parent.scope, path, is_directory, by_git)
        if isinstance(judged, Reason):
            self.summary.skip(path, judged, is_directory)
        elif is_directory:
            return [_Parent(path, judged, work_tree)]
        elif is_link or stat.S_ISREG(status.st_mode):
            self._chosen.append(SourceFile(path, self.tree, host_path, is_link, repository))
            self._add_bytes(status.st_size)
        else:
            self.summary.skip(path, Reason.SPECIAL)
        return []

    def _count(self, file: SourceFile) -> None:
        self._counter.count(file.path)
        if status := file.tree.status(file.host_path):
            self._add_bytes(status.st_size)

    def _add_bytes(self, size_bytes: int) -> None:
        self._size_bytes += size_bytes
        limits.check_size(self._size_bytes)

    def _inspect(self, chosen: list[SourceFile]) -> Files:
        files = {}
        for file in chosen:
            from_thread.check_cancelled()
            try:
                inspection = file.inspect()
            except FileNotFoundError:
                continue
            except OSError:
                self.summary.skip(file.path, Reason.UNREADABLE)
                continue
            if inspection.is_tracked_secret:
                self.summary.tracked_secret(file.path)
            if inspection.reason is None:
                self._faithful.add(file.path)
            else:
                self.summary.skip(file.path, inspection.reason)
            if inspection.reason in (None, Reason.SCRUBBED):
                files[file] = inspection.fingerprint
        return files

    def _export(self, work_tree: _WorkTree) -> Files:
        checkout, top = work_tree.checkout, work_tree.top
        # Git in the machine must not take what was left out for deleted.
        hidden = {
            each.path
            for each in checkout.index
            if top + each.path not in self._faithful
            and not self.tree.lacks(self.source + top + each.path)
        }
        if filtered := checkout.filtered():
            self.summary.notes.append(
                f"{len(filtered)} tracked files pass through a filter such as Git LFS, which the "
                "machine lacks. Git there overlooks changes to them, but copy_out does not."
            )
        chosen = []
        for path, tree in export(checkout, hidden | filtered, self.resources):
            file = SourceFile((*top, ".git", *path), tree, path)
            if can_name(below(self.destination, file.path)):
                self._count(file)
                chosen.append(file)
            else:
                self.summary.skip(file.path, Reason.UNSAFE_NAME)
        return self._inspect(chosen)


def secret_source() -> FirecellError:
    return policy_denied(
        "`source` looks like a secret, and those are never copied. If it is none, ask the user "
        "for a copy under another name, or make a placeholder with write_file."
    )
