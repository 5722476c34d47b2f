"""Which of a guest's links may be made on the host. Blocks.

Resolving a target once is not enough, since a link made later, by this copy or another, can change
where it leads: `a -> b/..` is harmless until `b -> .` exists. So a target must climb first, no
higher than the destination, and then descend through real directories only. A copy never replaces
a directory, so only the last name can ever be a link, and that link has passed this test too or
is the user's own, which is followed to its end.
"""

import stat
from collections.abc import Callable
from itertools import takewhile

from sandbox_core.workspace.host_tree import HostTree
from sandbox_core.workspace.paths import Parts, can_name, is_safe, joined
from sandbox_core.workspace.protection import Protection


def end_of_link(path: Parts, target: str, is_directory: Callable[[Parts], bool]) -> Parts | None:
    """Where the link at `path` leads, if that is sure to be inside the tree that it is from."""
    if not target or target.startswith("/") or not can_name(target):
        return None
    names = [name for name in target.split("/") if name not in ("", ".")]
    climbs = len(list(takewhile(lambda name: name == "..", names)))
    if climbs >= len(path) or not all(map(is_safe, names[climbs:])):
        return None
    end = (*path[: len(path) - 1 - climbs], *names[climbs:])
    return end if len(names) - climbs <= 1 or is_directory(end[:-1]) else None


def is_safe_link(
    tree: HostTree, protection: Protection, destination: Parts, path: Parts, target: str
) -> bool:
    """`path` is from `destination`, which is from the workspace."""
    end = end_of_link(path, target, lambda at: stat.S_ISDIR(tree.mode(destination + at)))
    if end is None:
        return False
    end = destination + end
    real = tree.resolve(joined(end))
    if real is None or real[: len(destination)] != destination:
        return False
    return protection.allows_link_to(end) and protection.allows_link_to(real)
