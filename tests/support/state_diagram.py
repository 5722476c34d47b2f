"""Draws a machine's states into docs/architecture.md. A test checks that the page is current."""

import re
from collections import defaultdict
from pathlib import Path

from sandbox_core.machines.state import TRANSITIONS, State

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"
_SECTION = re.compile(r"(?<=<!-- states -->\n).*(?=<!-- end of states -->)", re.DOTALL)
_MAX_ARROWS_PER_EVENT = 5
_USUAL_SOURCES = {State.RUNNING, State.HIBERNATED, State.STOPPED, State.FAILED}


def _section():
    sources = defaultdict(list)
    for (source, event), target in TRANSITIONS.items():
        sources[event, target].append(source)
    arrows, rows = [], []
    for (event, target), found in sources.items():
        ordered = [state for state in State if state in found]
        is_common = len(ordered) > _MAX_ARROWS_PER_EVENT
        drawn = [each for each in ordered if each in _USUAL_SOURCES or not is_common]
        arrows += [
            f"    {each.name} --> {target.name}: {event.value}" for each in drawn if each != target
        ]
        names = ", ".join(each.name for each in ordered)
        rows.append(f"| {event.value} | {names} | {target.name} |")
    return "\n".join(
        [
            *("```mermaid", "stateDiagram-v2", "    [*] --> RUNNING", *arrows, "```", ""),
            *("| State | Meaning |", "|---|---|"),
            *(f"| {state.name} | {state.value} |" for state in State),
            *("", "| Event | From | To |", "|---|---|---|", *rows, ""),
        ]
    )


def page():
    text, count = _SECTION.subn(_section(), PAGE.read_text(encoding="utf-8"))
    assert count == 1
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
