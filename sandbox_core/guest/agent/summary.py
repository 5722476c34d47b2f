"""Fitting any number of changed paths into a few lines. No I/O; the host uses this too."""

import re
from bisect import bisect_left, insort
from collections.abc import Mapping
from typing import NamedTuple

KINDS = ("added", "modified", "deleted")
_RUNS_PROGRAMS = re.compile(r"(^|/)(config|hooks/.+)$")
# Where package managers and toolchains keep their own files. A few changes there are still named.
_KEPT_BY_TOOLS = re.compile(
    r"(^/var/(lib/dpkg|log)|/(node_modules|site-packages|go/pkg|\.config/go|\.local/share/pnpm"
    r"|target/(debug|release|classes|test-classes|surefire-reports)|\.(cargo/registry|gradle|m2|npm|rustup)))/$"
)
_FEW_PATHS = 3


class _Group(NamedTuple):
    """The paths from `start` to `end` of a sorted list, which all begin with `prefix`."""

    prefix: str
    start: int
    end: int


def classify(
    before: Mapping[str, int | None], after: Mapping[str, int | None]
) -> dict[str, list[str]]:
    """The sorted paths of each kind. A directory is left out if what is in it speaks for it."""
    changes: dict[str, list[str]] = {kind: [] for kind in KINDS}
    added, modified, deleted = changes.values()
    for path in sorted(after):
        if before[path] != after[path]:
            paths = added if before[path] is None else deleted if after[path] is None else modified
            if paths and paths[-1][-1] == "/" and path.startswith(paths[-1]):
                paths.pop()
            paths.append(path)
    return changes


def fold_git(changes: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """One path for all that git keeps in each `.git`. What can run programs is still named."""
    folded: dict[str, list[str]] = {kind: [] for kind in changes}
    kinds: dict[str, str] = {}
    for kind, paths in changes.items():
        for path in paths:
            top, found, inside = path.partition("/.git/")
            if not found or (_RUNS_PROGRAMS.search(inside) and not inside.endswith(".sample")):
                folded[kind].append(path)
            elif kinds.setdefault(top + found, kind) != kind:
                kinds[top + found] = "modified"
    for directory, kind in kinds.items():
        insort(folded[kind], directory)
    return folded


def summarize(paths: list[str], max_lines: int) -> list[tuple[str, int]]:
    """Each line is a path with 0, or a directory with a count of paths in it that are not named.

    Small directories are opened first, so that one edit is not lost beside a large install.
    """
    lines: list[tuple[str, int]] = []
    closed = [_Group("", 0, len(paths))] if paths else []
    while closed:
        group = min(closed, key=lambda each: each.end - each.start)
        closed.remove(group)
        room = max_lines - len(lines) - len(closed)
        if group.end - group.start == 1:
            lines.append((paths[group.start], 0))
        elif group.end - group.start > _FEW_PATHS and _KEPT_BY_TOOLS.search(group.prefix):
            lines.append((group.prefix, group.end - group.start))
        elif (parts := _split(paths, group, room))[-1].end == group.end:
            closed += parts
        elif lines or closed:
            lines.append((group.prefix, group.end - group.start))
        else:
            # One line for everything would say too little.
            lines.append((group.prefix, group.end - parts[-1].start))
            closed += parts[:-1]
    return sorted(lines)


def _split(paths: list[str], group: _Group, max_parts: int) -> list[_Group]:
    """The first entries of a directory, found without looking at each path."""
    parts: list[_Group] = []
    start = group.start
    while start < group.end and len(parts) < max_parts:
        slash = paths[start].find("/", len(group.prefix))
        if slash < 0:
            parts.append(_Group(paths[start], start, start + 1))
        else:
            # "0" follows "/", so this is the first path that is not in that directory.
            end = bisect_left(paths, paths[start][:slash] + "0", start, group.end)
            parts.append(_Group(paths[start][: slash + 1], start, end))
        start = parts[-1].end
    return parts
