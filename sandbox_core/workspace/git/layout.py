"""What each file in a `.git` directory is, by its path. No I/O."""

from itertools import takewhile

from sandbox_core.workspace.paths import Parts

# Git writes these in passing, and none holds work that the refs and their logs do not.
_SCRATCH = {"FETCH_HEAD", "ORIG_HEAD", "AUTO_MERGE", "COMMIT_EDITMSG", "gc.log", "gc.pid"}


def git_directory_of(path: Parts) -> Parts | None:
    """The outermost `.git` directory that `path` is below."""
    return path[: path.index(".git") + 1] if ".git" in path[:-1] else None


def _own_names(path: Parts) -> Parts:
    """Those that git chose. A branch may have any name."""
    inside = path[len(git_directory_of(path) or path) :]
    return tuple(takewhile(lambda name: name not in ("refs", "logs"), inside))


def is_object_store(path: Parts) -> bool:
    """Or in one. Its files are named for their content, so they are never compared or replaced."""
    return "objects" in _own_names(path)


def is_index(path: Parts) -> bool:
    return path[-1:] == ("index",) and _own_names(path)[-1:] == ("index",)


def is_state(path: Parts) -> bool:
    """Whether a change to this file is work that was done in its repository."""
    if git_directory_of(path) is None or is_object_store(path):
        return False
    return path[-1] not in _SCRATCH and not path[-1].endswith(".lock")
