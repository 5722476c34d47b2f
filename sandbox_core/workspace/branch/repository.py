"""The host's repository that gets a branch. Only its objects and that one ref change. Blocks."""

import os
from dataclasses import replace
from pathlib import Path

from sandbox_core.errors import invalid_argument, not_ready
from sandbox_core.workspace.branch import names
from sandbox_core.workspace.branch.names import HEADS
from sandbox_core.workspace.branch.packing import UNCOMMITTED
from sandbox_core.workspace.branch.quarantine import unsound
from sandbox_core.workspace.git.checkout import Checkout
from sandbox_core.workspace.git.command import GitError
from sandbox_core.workspace.host_tree import HostTree

# Enough to find a commit that the machine has too, after the user has worked on.
_MAX_KNOWN_COMMITS = 5000
# The files in which a work tree names its branch, also while its HEAD is detached.
_BRANCH_FILES = ("rebase-merge/head-name", "rebase-apply/head-name", "BISECT_START")
_MAX_BRANCH_FILE_BYTES = 4096
_FALLBACK_IDENTITY = {"user.name": "firecell", "user.email": "firecell@localhost"}


class Repository:
    """Raises GitError."""

    def __init__(self, tree: HostTree, top: Path, branch: str) -> None:
        checkout = Checkout(top) if os.path.lexists(top / ".git") else None
        if checkout is None or not checkout.belongs_here(tree.path):
            raise invalid_argument(
                "With `branch`, `destination` must be the top of a git checkout on the host. Give "
                "that directory, or copy out with `changed_only` instead."
            )
        self._checkout = checkout
        self._git = checkout.git
        self._branch = branch
        self._ref = HEADS + branch
        listed = self._lines("for-each-ref", "--format=%(refname) %(objectname) %(symref)")
        refs = {name: rest for name, *rest in (line.split(" ") for line in listed)}
        self.old, target = refs.get(self._ref, ("", ""))
        if target:
            raise invalid_argument(
                "`branch` stands for another branch on the host. Give a new name."
            )
        names.check_against(branch, [] if self.old else refs, self._lines("remote"))
        self._check_not_checked_out()
        self._head = self._lines("rev-parse", "--quiet", "--verify", "HEAD", may_be_none=True)
        self._tips = [*self._head, *{object_id for object_id, _ in refs.values()}]

    @property
    def object_format(self) -> str:
        return self._checkout.object_format

    def _lines(self, *arguments: str, may_be_none: bool = False) -> list[str]:
        return self._git.ask(*arguments, may_be_none=may_be_none).split("\n")[:-1]

    def _check_not_checked_out(self) -> None:
        in_use = set(self._lines("worktree", "list", "--porcelain"))
        common = self._checkout.common_directory
        for directory in (common, *common.glob("worktrees/*")):
            for path in filter(Path.is_file, (directory / name for name in _BRANCH_FILES)):
                with path.open("rb") as file:
                    name = os.fsdecode(file.read(_MAX_BRANCH_FILE_BYTES)).strip()
                in_use.add(f"branch {HEADS}{name.removeprefix(HEADS)}")
        if f"branch {self._ref}" in in_use:
            raise invalid_argument("`branch` is checked out on the host. Give a new name.")

    def known_commits(self) -> list[str]:
        recent = self._lines("rev-list", "--all", f"--max-count={_MAX_KNOWN_COMMITS}")
        return list(dict.fromkeys([*self._head, *recent, *self._tips[:_MAX_KNOWN_COMMITS]]))

    def borrow(self, objects: Path) -> None:
        """Until `take_objects`, git also sees those objects, and may be led astray by them."""
        self._git = replace(self._git, borrowed=objects)

    def unbundle(self, bundle: str) -> str:
        """Take its objects, and return its one tip."""
        return self._lines("bundle", "unbundle", bundle)[0].partition(" ")[0]

    def _revisions(self, wanted: str) -> bytes:
        return "".join(f"{x}\n" for x in (wanted, *(f"^{tip}" for tip in self._tips))).encode()

    def check_whole(self, tip: str, head: str | None) -> None:
        """That it has all that `tip` needs, and that both are commits, one after the other."""
        options = ("--objects", "--stdin", "--quiet", "--missing=allow-promisor")
        try:
            self._git.ask("rev-list", *options, stdin=self._revisions(tip))
            is_sound = self.contains(tip, tip) and self.contains(tip, head or tip)
        except GitError:
            raise unsound() from None
        if not is_sound:
            raise unsound()

    def contains(self, commit: str, ancestor: str) -> bool:
        return self._lines("merge-base", commit, ancestor, may_be_none=True) == [ancestor]

    def tree_of(self, commit: str) -> str:
        return self._lines("rev-parse", f"{commit}^{{tree}}")[0]

    def changes(self, tip: str) -> dict[str, str]:
        """What merging it would change, as git's letter for each path."""
        base = self._head and self._lines("merge-base", *self._head, tip, may_be_none=True)
        base = base or self._lines("hash-object", "-t", "tree", os.devnull)
        options = ("-r", "-z", "--no-renames", "--name-status", "--ignore-submodules=none")
        found = self._git.fields("diff-tree", *options, *base, tip)
        return dict(zip(found[1::2], found[::2], strict=True))

    def touched_by_new_commits(self, tip: str) -> list[str]:
        """Also what a later commit takes back, since the user may check out any of them."""
        commits = self._git.ask("rev-list", "--stdin", stdin=self._revisions(tip)).encode()
        options = ("--stdin", "--root", "--no-commit-id", "-r", "-c", "-z", "--no-renames")
        return self._git.ask("diff-tree", *options, "--name-only", stdin=commits).split("\0")[:-1]

    def take_objects(self, tip: str) -> None:
        """Only those that it needs, so that nothing else in the machine's pack comes along."""
        name = self._checkout.common_directory / "objects/pack/pack"
        options = (
            "--quiet",
            "--revs",
            "--non-empty",
            "--delta-base-offset",
            "--window=0",
            "--missing=allow-promisor",
        )
        self._git.ask("pack-objects", *options, str(name), stdin=self._revisions(tip))
        self._git = self._checkout.git

    def commit(self, tree: str, parents: list[str]) -> str:
        known = {each.key for each in self._checkout.settings}
        lacking = (f"{k}={v}" for k, v in _FALLBACK_IDENTITY.items() if k not in known)
        settings = [word for each in lacking for word in ("-c", each)]
        options = [word for parent in parents for word in ("-p", parent)]
        return self._lines(*settings, "commit-tree", *options, "-m", UNCOMMITTED, tree)[0]

    def _without_hooks(self) -> list[str]:
        """A newer git also takes hooks from its settings, whatever `core.hooksPath` says."""
        keys = (each.key for each in self._checkout.settings if each.key.startswith("hook."))
        hooks = {"hook.reference-transaction", *(key.rpartition(".")[0] for key in keys)}
        return [word for hook in sorted(hooks) for word in ("-c", f"{hook}.enabled=false")]

    def move_to(self, tip: str) -> list[str]:
        """Returns the commits that the branch gains over the user's own HEAD, newest first."""
        not_new = (f"^{each}" for each in (*self._head, self.old) if each)
        listed = self._lines("rev-list", "--format=%h %s", tip, *not_new, "--")
        self._check_not_checked_out()
        try:
            options = ("--no-deref", "-m", "firecell: copy_out")
            self._git.ask(*self._without_hooks(), "update-ref", *options, self._ref, tip, self.old)
        except GitError:
            raise not_ready(
                "The branch changed on the host meanwhile, or is locked. Copy again."
            ) from None
        return listed[1::2]
