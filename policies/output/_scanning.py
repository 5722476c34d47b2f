"""The stages that judge each character by its neighbours, and what they do with a finding.

What to look for is a plain function over a whole text. Streams run it through `Scanner`, and files
call it directly, so the two cannot come to disagree about what is dangerous.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from policies.output._characters import escape
from policies.output._report import Counts, Finding, Kind
from policies.output._secrets import REDACTED

# An escaped payload is one that a model could still decode. Bidi controls are escaped all the same:
# that they are there is what a reviewer needs to know.
_REMOVED = {Kind.TAG_CHARS, Kind.VARIATION_SELECTORS, Kind.INVISIBLE_CHARS, Kind.COMBINING_MARKS}
_ONLY_REPORTED = {Kind.SUSPECTED_INSTRUCTIONS, Kind.DENSE_SELECTORS}


class Scan(NamedTuple):
    """`find` yields in order, and without overlaps.

    Whether a character is part of a finding may depend only on its own line, and there on the
    `reach_chars` to each side of it. That much is held back, and that much is remembered.
    """

    find: Callable[[str], Iterator[Finding]]
    reach_chars: int = 0


class Scanner:
    def __init__(self, scan: Scan, counts: Counts) -> None:
        self._find, self._reach_chars = scan
        self._counts = counts
        self._passed = ""
        self._held = ""

    def feed(self, text: str, *, final: bool) -> str:
        if not text and not (final and self._held):
            return ""
        text, done = self._passed + self._held + text, len(self._passed)
        settled = len(text)
        if self._reach_chars and not final:
            line_start = text.rfind("\n") + 1
            settled = max(len(text) - self._reach_chars, line_start, done)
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

    def _rewrite(self, kind: Kind, found: str, *, continued: bool) -> str:
        """With `continued`, the start of this finding was in an earlier chunk."""
        if kind is Kind.SECRETS:
            self._counts[kind] += not continued
            return "" if continued else REDACTED
        self._counts[kind] += len(found)
        if kind in _REMOVED:
            return ""
        return found if kind in _ONLY_REPORTED else "".join(map(escape, found))
