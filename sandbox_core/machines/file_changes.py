"""From a guest's lines about changed files to what a caller is shown."""

from collections.abc import Mapping, Sequence
from typing import Any

from policies.output import Report, clean_line
from sandbox_core.api.jobs import FileChanges

INCOMPLETE = "The machine could not keep track of every change, so the lists of files may be wrong."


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
