"""Stages that judge each character by its neighbours.

What to look for is a plain function over a whole text. Streams run it through `Scanning`, and files
call it directly, so the two cannot come to disagree about what is dangerous.
"""

from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from policies.output._characters import escape
from policies.output._report import Counts, Kind
from policies.output._stage import Stage


class Finding(NamedTuple):
    kind: Kind
    start: int
    end: int


class Scanning(Stage):
    """Rewrites what `_find` reports, by default as escapes.

    Whether a character is part of a finding may depend only on its own line, and there on the
    `_reach_chars` to each side of it. That much is held back, and that much is remembered.
    """

    _reach_chars: int

    def __init__(self, counts: Counts) -> None:
        super().__init__(counts)
        self._passed = ""
        self._held = ""

    @abstractmethod
    def _find(self, text: str) -> Iterator[Finding]:
        """In order, and without overlaps."""

    def _rewrite(self, kind: Kind, found: str, *, continued: bool) -> str:
        """With `continued`, the start of this finding was in an earlier chunk."""
        self._counts[kind] += len(found)
        return "".join(map(escape, found))

    def feed(self, text: str, *, final: bool) -> str:
        if not text and not final:
            return ""
        text, done = self._passed + self._held + text, len(self._passed)
        line_start = text.rfind("\n") + 1
        settled = len(text) if final else max(len(text) - self._reach_chars, line_start, done)
        self._passed = text[max(settled - self._reach_chars, line_start) : settled]
        self._held = text[settled:]

        output: list[str] = []
        for kind, start, end in self._find(text):
            first, last = max(start, done), min(end, settled)
            if first < last:
                rewritten = self._rewrite(kind, text[first:last], continued=start < first)
                output += (text[done:first], rewritten)
                done = last
        return "".join(output) + text[done:settled]
