"""What git says of a work tree on the host. Blocks."""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from sandbox_core.workspace.git.command import Git, GitError
from sandbox_core.workspace.paths import Parts, joined

_MAX_POINTER_BYTES = 4096
# The filters of git-crypt, transcrypt and Strongbox.
_ENCRYPTING = re.compile(r"(git-)?crypt(-.*)?|strongbox")


class Setting(NamedTuple):
    scope: str
    key: str
    value: str | None


class Tracked(NamedTuple):
    path: Parts
    mode: str
    object_id: str
    stage: str
    is_hidden: bool
    """Git does not look at the file, as outside a sparse checkout."""


class Checkout:
    """Paths are from the top of the work tree."""

    def __init__(self, top: Path) -> None:
        """Raises GitError."""
        self.git = git = Git(top)
        own, common, self.object_format = (
            git.ask("rev-parse", option).removesuffix("\n")
            for option in ("--absolute-git-dir", "--git-common-dir", "--show-object-format")
        )
        # The two differ in a linked worktree.
        self.own_directory, self.common_directory = _real(own), _real(top / common)
        listed = git.fields("config", "--list", "--show-scope", "-z")
        self.settings = [_setting(*each) for each in zip(listed[::2], listed[1::2], strict=True)]
        self.index = [_tracked(each) for each in git.fields("ls-files", "--stage", "-v", "-z")]
        above = {each.path[:depth]: "" for each in self.index for depth in range(1, len(each.path))}
        self.object_ids = above | {each.path: each.object_id for each in self.index}
        """Of each tracked file, and an empty one for each directory above one."""

    def belongs_here(self, workspace: Path) -> bool:
        """A `.git` may point anywhere. A repository outside the workspace must point back."""
        own, common, top = self.own_directory, self.common_directory, self.git.work_tree
        if own.is_relative_to(workspace) and common.is_relative_to(workspace):
            return True
        if own == common:  # A submodule.
            return any(
                each.key == "core.worktree" and _real(own / (each.value or "")) == top
                for each in self.settings
                if each.scope in ("local", "worktree")
            )
        if own.parent != common / "worktrees" or not (own / "gitdir").is_file():
            return False
        with (own / "gitdir").open("rb") as file:
            pointer = os.fsdecode(file.read(_MAX_POINTER_BYTES)).rstrip("\n")
        return _real(own / pointer) == top / ".git"

    def ignored(self, paths: Iterable[Parts]) -> set[Parts]:
        """Whether tracked or not. Raises GitError."""
        # The dot keeps a name that begins with a colon from being read as magic.
        given = {f"./{joined(path)}": path for path in paths}
        command = ("check-ignore", "--no-index", "--stdin", "-z")
        return {given[each] for each in self.git.fields(*command, given=given, may_be_none=True)}

    def filtered(self) -> set[Parts]:
        """The files that a program such as Git LFS has made from what the repository holds."""
        filters = self._filters(each.path for each in self.index)
        return {path for path, name in filters.items() if not _ENCRYPTING.fullmatch(name)}

    def decrypted(self, paths: Iterable[Parts]) -> set[Parts]:
        """Those that the repository holds, or would hold, only in encrypted form."""
        return {path for path, name in self._filters(paths).items() if _ENCRYPTING.fullmatch(name)}

    def _filters(self, paths: Iterable[Parts]) -> dict[Parts, str]:
        drivers = {
            each.key.removeprefix("filter.").rpartition(".")[0]
            for each in self.settings
            if each.key.startswith("filter.") and each.key.endswith((".clean", ".process"))
        }
        if not drivers:
            return {}
        found = self.git.fields("check-attr", "--stdin", "-z", "filter", given=map(joined, paths))
        pairs = zip(found[::3], found[2::3], strict=True)
        return {tuple(path.split("/")): driver for path, driver in pairs if driver in drivers}

    def holds(self, path: Parts, size_bytes: int, content: Iterable[bytes]) -> bool:
        """Whether exactly this is what the index has at `path`."""
        if not self.object_ids.get(path):
            return False
        digest = hashlib.new(self.object_format, b"blob %d\0" % size_bytes)
        for piece in content:
            digest.update(piece)
        return digest.hexdigest() == self.object_ids[path]


def enclosing_checkout(directory: Path) -> Checkout | None:
    """The one above `directory`, if that has a say in it. One that ignores it has none."""
    top = next((each for each in directory.parents if os.path.lexists(each / ".git")), None)
    if top is None:
        return None
    path = directory.relative_to(top).parts
    try:
        checkout = Checkout(top)
        is_outside = path not in checkout.object_ids and checkout.ignored([path])
    except GitError:
        return None
    return None if is_outside or ".git" in path else checkout


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _setting(scope: str, text: str) -> Setting:
    key, has_value, value = text.partition("\n")
    return Setting(scope, key, value if has_value else None)


def _tracked(line: str) -> Tracked:
    about, _, path = line.partition("\t")
    tag, mode, object_id, stage = about.split()
    return Tracked(tuple(path.split("/")), mode, object_id, stage, tag == "S" or tag.islower())
