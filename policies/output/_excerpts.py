"""Fits as much of some contiguous bytes as a budget allows, from their start or from their end.

Cleaning changes length in both directions, so the raw offset at which a budget runs out cannot be
computed. It is found by cleaning one line at a time until the next does not fit. No stage carries
anything over a newline, so the lines add up to what cleaning them together would give.
"""

from typing import NamedTuple

from policies.output._characters import decode
from policies.output._cuts import MAX_CHAR_BYTES, cuts_around, kinder_cut
from policies.output._markers import marker
from policies.output._report import UNCHANGED, Kind, Report
from policies.output._sanitizer import Sanitizer, is_clean
from policies.output._secrets import Secrets

MIN_FOLDED_RUN_LINES = 20
# How much of a long line is cleaned before checking whether it has outgrown the budget.
FEED_BYTES = 8192


class Excerpt(NamedTuple):
    """Cleaned text, and how many raw bytes it stands for."""

    text: str
    report: Report
    size_bytes: int


class Excerpter:
    """Takes excerpts of `data`, for budgets of up to `max_budget_chars`."""

    def __init__(self, data: bytes, max_budget_chars: int, secrets: Secrets) -> None:
        self.data = data
        self.secrets = secrets
        self._max_budget_chars = max_budget_chars
        # Laying out a result tries several budgets, and one hostile line can be slow to clean.
        self._cleaned: dict[bytes, Excerpt | None] = {}

    def take(self, start: int, budget_chars: int, *, from_end: bool = False) -> Excerpt:
        """The longest excerpt that begins at `start`, or that ends with the data if `from_end`."""
        end = len(self.data)
        # What fits as it stands is never folded: a marker would spoil it as JSON or as a diff.
        if end - start <= budget_chars * MAX_CHAR_BYTES:
            whole = self._clean(self.data[start:])
            if whole and len(whole.text) <= budget_chars:
                return whole

        parts: list[Excerpt] = []
        room = budget_chars
        while start < end:
            raw = self._line(start, end, from_end)
            # The rest of a line that the head of the page split is not worth cleaning whole again.
            line = None if from_end and self._is_mid_line(end - len(raw)) else self._clean(raw)
            if line is None or len(line.text) > room:
                # Split only a line that no page could hold, and only to avoid a thin page.
                if (line is None or len(line.text) > budget_chars) and room * 2 > budget_chars:
                    parts += self._split(raw, room, from_end)
                break
            run = self._fold(raw, line, start, end, from_end)
            part = run if run and len(run.text) <= room else line
            parts.append(part)
            room -= len(part.text)
            if from_end:
                end -= part.size_bytes
            else:
                start += part.size_bytes

        if from_end:
            parts.reverse()
        return Excerpt(
            "".join(part.text for part in parts),
            Report.total(part.report for part in parts),
            sum(part.size_bytes for part in parts),
        )

    def _line(self, start: int, end: int, from_end: bool) -> bytes:
        if from_end:
            return self.data[self.data.rfind(b"\n", start, end - 1) + 1 or start : end]
        return self.data[start : self.data.find(b"\n", start, end) + 1 or end]

    def _is_mid_line(self, index: int) -> bool:
        return index > 0 and not self.data.startswith(b"\n", index - 1)

    def _fold(
        self, raw: bytes, line: Excerpt, start: int, end: int, from_end: bool
    ) -> Excerpt | None:
        """The line and a marker for its copies, if it has enough of them."""
        has = self.data.endswith if from_end else self.data.startswith
        if not raw.endswith(b"\n") or not has(raw * 2, start, end) or line.text.count("\n") != 1:
            return None
        # Comparing in strides that double and halve keeps a flood of short lines out of this loop.
        count, stride = 2, 1
        while stride:
            counted_bytes = count * len(raw)
            rest = (start, end - counted_bytes) if from_end else (start + counted_bytes, end)
            if has(raw * stride, *rest):
                count, stride = count + stride, stride * 2
            else:
                stride //= 2
        if from_end and self._is_mid_line(end - count * len(raw)):
            count -= 1  # The earliest is only the end of a longer line.

        text = line.text + marker(f"previous line repeated {count - 1} more times")
        if count < MIN_FOLDED_RUN_LINES or len(text) >= count * len(line.text):
            return None
        report = line.report + Report({Kind.REPEATED_LINES: count - 1})
        return Excerpt(text, report, count * len(raw))

    def _split(self, raw: bytes, room_chars: int, from_end: bool) -> list[Excerpt]:
        """One end of a long line. It is cleaned in one go, since joined parts could form a marker.

        Each try is at least an eighth shorter than the last, so the cost follows the room.
        """
        size_bytes = min(len(raw), room_chars * MAX_CHAR_BYTES)
        while size_bytes:
            cut = kinder_cut(raw, len(raw) - size_bytes if from_end else size_bytes)
            before, after = cuts_around(raw, cut, self.secrets)
            # A sequence or a secret that spans all of the try is taken whole, so paging advances.
            piece = (raw[after:] or raw[before:]) if from_end else (raw[:before] or raw[:after])
            sanitizer = Sanitizer(secrets=self.secrets)
            text = sanitizer.feed(piece, final=True)
            if len(text) <= room_chars:
                return [Excerpt(text, sanitizer.report, len(piece))]
            size_bytes = min(size_bytes * room_chars // len(text), size_bytes * 7 // 8)
        return []

    def _clean(self, raw: bytes) -> Excerpt | None:
        """None means that the text is longer than any budget."""
        if raw not in self._cleaned:
            self._cleaned[raw] = _clean_up_to(raw, self._max_budget_chars, self.secrets)
        return self._cleaned[raw]


def _clean_up_to(raw: bytes, max_chars: int, secrets: Secrets) -> Excerpt | None:
    if len(raw) <= FEED_BYTES and is_clean(text := decode(raw), secrets):
        return Excerpt(text, UNCHANGED, len(raw))
    sanitizer = Sanitizer(secrets=secrets)
    text = ""
    for start in range(0, len(raw), FEED_BYTES):
        text += sanitizer.feed(raw[start : start + FEED_BYTES])
        if len(text) > max_chars:
            return None
    text += sanitizer.finish()
    return Excerpt(text, sanitizer.report, len(raw))
