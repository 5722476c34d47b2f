"""Making a guest's words fit to show. It chooses them, and so how long that takes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, TypeVarTuple

import anyio
from anyio import to_thread
from anyio.lowlevel import RunVar

from policies.output import Report, clean_line
from sandbox_core.api.jobs import FileChanges

INCOMPLETE = "The machine could not keep track of every change, so the lists of files may be wrong."

# The sanitizer has threads of its own, and few: it holds the interpreter's lock, and must not use
# up the threads that every other call needs.
_THREADS = 2
_limiter = RunVar[anyio.CapacityLimiter]("sanitizing")

_Arguments = TypeVarTuple("_Arguments")
_T = TypeVar("_T")


async def sanitize_in_thread(work: Callable[[*_Arguments], _T], *arguments: *_Arguments) -> _T:
    if (limiter := _limiter.get(None)) is None:
        _limiter.set(limiter := anyio.CapacityLimiter(_THREADS))
    return await to_thread.run_sync(work, *arguments, limiter=limiter)


def show_changes(
    lines: Mapping[str, Sequence[tuple[str, int]]], secrets: Sequence[str]
) -> tuple[FileChanges, Report]:
    """`lines` has, for each kind of change, what `agent.summary.summarize` gives."""
    fields: dict[str, Any] = {}
    report = Report()
    for kind, entries in lines.items():
        fields[kind] = []
        for path, count in entries:
            shown, changes = clean_line(path, 200, secrets=secrets)
            fields[kind].append(f"{shown} ({count} files)" if count else shown)
            report += changes
        fields[f"more_{kind}"] = sum(count for _, count in entries)
    return FileChanges(**fields), report
