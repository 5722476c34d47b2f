"""Which branches a machine's work may become. No I/O."""

import re
from collections.abc import Iterable

from sandbox_core.errors import FirecellError, invalid_argument
from sandbox_core.workspace.paths import fold, is_safe, is_within

HEADS = "refs/heads/"
# Fewer than git allows, since a person will paste the name into a shell.
_PART = re.compile(r"\w[\w.+-]*")
# What git would take for a commit's id, for one of its own files, or for another kind of ref.
_MISLEADING = re.compile(r"[0-9a-f]{7,}|(\w+_)?head|stash|(refs|heads|tags|remotes|worktrees)/.*")


def check_form(branch: str) -> None:
    parts = branch.split("/")
    is_plain = all(is_safe(each) and _PART.fullmatch(each) for each in parts)
    is_gits_own = ".." in branch or any(each.lower().endswith((".", ".lock")) for each in parts)
    if not is_plain or is_gits_own or _MISLEADING.fullmatch("/".join(map(fold, parts))):
        raise _choose_another("is not a plain name of a branch, such as `fix/login`")


def check_against(branch: str, refs: Iterable[str], remotes: Iterable[str]) -> None:
    """A new branch must not come to stand for what the user means by another name."""
    ours = tuple(branch.split("/"))
    for ref in refs:
        kind, *parts = ref.split("/")[1:]
        if ref == HEADS + branch or not parts:
            continue
        theirs = tuple(parts)
        is_above, is_below = is_within(theirs, ours), is_within(ours, theirs)
        if (is_above or is_below) if kind == "heads" else (is_above and is_below):
            raise _choose_another("is too like the name of a branch or a tag that the host has")
    if any(is_within(ours, tuple(remote.split("/"))) for remote in remotes):
        raise _choose_another("would pass for a branch of one of the host's remotes")


def _choose_another(problem: str) -> FirecellError:
    return invalid_argument(f"`branch` {problem}. Choose another name.")
