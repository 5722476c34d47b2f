"""Which entries of a tree a copy wants, by .gitignore, `include` and `exclude`."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sandbox_core.workspace.host_tree import HostTree
from sandbox_core.workspace.paths import Parts
from sandbox_core.workspace.patterns import MAX_IGNORE_FILE_BYTES, Budget, Patterns, too_costly
from sandbox_core.workspace.summary import Reason


@dataclass(frozen=True)
class Scope:
    """What a directory hands down to its entries."""

    rules: tuple[tuple[int, Patterns], ...] = ()
    """Each ignore file, outermost first, with the depth of its directory in the workspace."""
    ignored: bool = False
    """The directory is ignored, and was entered only for what is wanted nonetheless."""
    included: bool = False


class GitStatus(NamedTuple):
    is_ignored: bool
    is_tracked: bool
    is_decrypted: bool


class Selection:
    """Paths are from the source, which is at `root` in the workspace. Every method blocks.

    Ignore files are matched here only where git cannot be asked: outside a repository, and in a
    machine. `known` files are wanted even if ignored, as the files that git tracks are.
    """

    def __init__(
        self,
        root: Parts,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        known: Collection[Parts] = (),
    ) -> None:
        self._root = root
        self._budget = Budget()
        self._include = Patterns(map(_from_root, include), self._budget)
        self._towards_include = Patterns(_parents(map(_from_root, include)), self._budget)
        self._exclude = Patterns(map(_from_root, exclude), self._budget)
        self._known = {path[:depth] for path in known for depth in range(1, len(path) + 1)}

    def is_known(self, path: Parts) -> bool:
        """Whether it is a known file, or a directory above one."""
        return path in self._known

    def excludes(self, path: Parts, *, is_directory: bool = False) -> bool:
        """Whether `exclude` names an entry, or a directory above it."""
        return any(
            self._exclude.match(path[:depth], is_directory or depth < len(path))
            for depth in range(1, len(path) + 1)
        )

    def above_source(self, tree: HostTree) -> Scope:
        scope = Scope()
        for depth in range(len(self._root)):
            scope = self._with_host_files(scope, tree, self._root[:depth])
        return scope

    def with_host_rules(self, scope: Scope, tree: HostTree, directory: Parts) -> Scope:
        return self._with_host_files(scope, tree, self._root + directory)

    def with_rules(self, scope: Scope, directory: Parts, content: bytes) -> Scope:
        return self._with_file(scope, len(self._root) + len(directory), content)

    def judge(
        self, scope: Scope, path: Parts, is_directory: bool, by_git: GitStatus | None = None
    ) -> Scope | Reason:
        """Why to skip an entry, or else the scope for what is below it."""
        if self._exclude.match(path, is_directory):
            return Reason.EXCLUDED
        included = self._include.match(path, is_directory)
        # Patterns such as `logs` or `*` are not meant for git's own files.
        is_git = not scope.ignored and ".git" in self._root + path
        if included or (scope.included and included is None) or is_git:
            return replace(scope, ignored=False, included=True)
        if not scope.ignored and not (
            by_git.is_ignored if by_git else self._is_ignored(scope, path, is_directory)
        ):
            return replace(scope, included=False) if scope.included else scope
        is_known = by_git.is_tracked if by_git else self.is_known(path)
        if is_known or (is_directory and self._towards_include.match(path, True)):
            return replace(scope, ignored=True, included=False)
        return Reason.IGNORED

    def _is_ignored(self, scope: Scope, path: Parts, is_directory: bool) -> bool:
        for depth, patterns in reversed(scope.rules):
            matched = patterns.match((self._root + path)[depth:], is_directory)
            if matched is not None:
                return matched
        return False

    def _with_host_files(self, scope: Scope, tree: HostTree, directory: Parts) -> Scope:
        for name in ((".git", "info", "exclude"), (".gitignore",)):
            if content := tree.read_if_there(directory + name, MAX_IGNORE_FILE_BYTES + 1):
                scope = self._with_file(scope, len(directory), content)
        return scope

    def _with_file(self, scope: Scope, depth: int, content: bytes) -> Scope:
        if len(content) > MAX_IGNORE_FILE_BYTES:
            raise too_costly()
        lines = content.decode("utf-8-sig", errors="replace").split("\n")
        return replace(scope, rules=(*scope.rules, (depth, Patterns(lines, self._budget))))


def _from_root(pattern: str) -> str:
    """In git `./build` matches nothing, which is never what a caller means."""
    return pattern[1:] if pattern.startswith("./") else pattern


def _parents(patterns: Iterable[str]) -> Iterator[str]:
    """Patterns for the directories that lead to what these name."""
    for pattern in patterns:
        names = pattern.strip("/").split("/")
        if not pattern.startswith("!"):
            yield from ("/" + "/".join(names[:depth]) for depth in range(1, len(names)))
