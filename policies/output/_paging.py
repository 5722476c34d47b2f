"""Lays out pages: cleaned excerpts of a capture, and markers for what is left out."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from policies.output._binary import is_mostly_binary
from policies.output._capture import Capture
from policies.output._cuts import cuts_around, without_open_end, without_open_start
from policies.output._excerpts import Excerpter
from policies.output._markers import marker
from policies.output._report import Kind, Report
from policies.output._secrets import Secrets

DEFAULT_BUDGET_CHARS = 10_000
# Holds the longest marker, or a gap's marker with some text on each side.
MIN_BUDGET_CHARS = 256


@dataclass(frozen=True, slots=True)
class PageGap:
    """Raw bytes that a page leaves out. Of these, `dropped_bytes` cannot be read any more."""

    offset_bytes: int
    size_bytes: int
    dropped_bytes: int


@dataclass(frozen=True, slots=True)
class Page:
    """Text that is fit to show, and the raw offset from which to read on."""

    text: str
    report: Report
    next_offset_bytes: int
    gap: PageGap | None = None


def show_streams(
    stdout: Capture,
    stderr: Capture,
    *,
    stdout_offset_bytes: int | None,
    stderr_offset_bytes: int | None,
    finished: bool,
    budget_chars: int = DEFAULT_BUDGET_CHARS,
    secrets: Sequence[str] = (),
) -> tuple[Page, Page]:
    """Return a page of each stream. Each is sure of half the budget, and gets what the other left.

    With no offset, a page is the whole stream if it fits, else its two ends around a marker, or a
    summary if it is mostly binary. With an offset, it is the text from there on, binary or not.
    An offset inside a character or a sequence means its start, and one outside the stream means
    the nearer end. Until the streams have `finished`, an incomplete last character or sequence is
    left for a later page.

    With `secrets`, an offset inside one means its start. A word that touches the dropped part
    counts as dropped, and the last word of an unfinished stream is left for a later page.

    The work follows the budget, except that a line which keeps redrawing itself has to be read to
    its end. A hostile guest can make that the whole capture, so keep this off an event loop.

    Raises:
        ValueError: `budget_chars` is less than twice `MIN_BUDGET_CHARS`.
    """
    require_budget(budget_chars, 2 * MIN_BUDGET_CHARS)
    known = Secrets.of(secrets)
    out_pager = _Pager(stdout, stdout_offset_bytes, budget_chars, finished, known)
    err_pager = _Pager(stderr, stderr_offset_bytes, budget_chars, finished, known)
    half = budget_chars // 2
    err = err_pager.page(half)
    out = out_pager.page(budget_chars - len(err.text))
    if len(out.text) < half:
        err = err_pager.page(budget_chars - len(out.text))
    return out, err


def show_text(text: str, budget_chars: int, secrets: Sequence[str] = ()) -> tuple[str, Report]:
    """For a text that cannot be paged through: all of it if it fits, or else its two ends.

    Raises:
        ValueError: `budget_chars` is less than `MIN_BUDGET_CHARS`.
    """
    require_budget(budget_chars, MIN_BUDGET_CHARS)
    part = Excerpter(text.encode(errors="replace"), budget_chars, Secrets.of(secrets))
    whole = part.take(0, budget_chars)
    if whole.size_bytes == len(part.data):
        return whole.text, whole.report
    note = marker("the middle is not shown; print it to page through it")
    room = budget_chars - len("\n" + note)
    head = part.take(0, room // 2)
    tail = part.take(head.size_bytes, room - len(head.text), from_end=True)
    newline = "" if head.text.endswith("\n") else "\n"
    return head.text + newline + note + tail.text, head.report + tail.report


def require_budget(budget_chars: int, minimum_chars: int) -> None:
    if budget_chars < minimum_chars:
        raise ValueError(f"budget_chars must be at least {minimum_chars}, not {budget_chars}")


class _Pager:
    """Answers one request to read a capture, for any budget up to `max_budget_chars`."""

    def __init__(
        self,
        capture: Capture,
        offset_bytes: int | None,
        max_budget_chars: int,
        finished: bool,
        secrets: Secrets,
    ) -> None:
        if secrets and capture.dropped_bytes:
            head = without_open_end(capture.head, secrets)
            capture = Capture(head, without_open_start(capture.tail, secrets), capture.size_bytes)
        self._offset_bytes = offset_bytes
        self._dropped_bytes = capture.dropped_bytes
        # With nothing dropped, all of the stream is the tail, and the head is that same object.
        tail = capture.tail if self._dropped_bytes else capture.head + capture.tail
        self._tail_offset_bytes = capture.size_bytes - len(tail)
        if not finished:
            tail = without_open_end(tail, secrets)
        self._end_bytes = self._tail_offset_bytes + len(tail)
        self._tail = Excerpter(tail, max_budget_chars, secrets)
        self._head = self._tail
        if self._dropped_bytes:
            self._head = Excerpter(capture.head, max_budget_chars, secrets)

    def page(self, budget_chars: int) -> Page:
        if self._offset_bytes is not None:
            return self._forward(min(max(self._offset_bytes, 0), self._end_bytes), budget_chars)
        kept = self._head.data + self._tail.data if self._dropped_bytes else self._tail.data
        if is_mostly_binary(kept):
            return self._binary_summary()
        if not self._dropped_bytes:
            page = self._forward(0, budget_chars)
            if page.next_offset_bytes == self._end_bytes:
                return page
        return self._both_ends(budget_chars)

    def _forward(self, offset_bytes: int, budget_chars: int) -> Page:
        if offset_bytes >= self._tail_offset_bytes:
            return _read(self._tail, self._tail_offset_bytes, offset_bytes, budget_chars)
        if offset_bytes < len(self._head.data):
            return _read(self._head, 0, offset_bytes, budget_chars)
        skipped = self._tail_offset_bytes - offset_bytes
        note = _gap_marker(offset_bytes, skipped, skipped)
        tail = self._tail.take(0, budget_chars - len(note))
        return Page(
            note + tail.text,
            tail.report + Report({Kind.DROPPED_BYTES: skipped}),
            self._tail_offset_bytes + tail.size_bytes,
            PageGap(offset_bytes, skipped, skipped),
        )

    def _both_ends(self, budget_chars: int) -> Page:
        end, dropped = self._end_bytes, self._dropped_bytes
        # The marker's numbers depend on the room that it leaves, so allow for the widest.
        room = budget_chars - len("\n" + _gap_marker(end, end + 1, dropped))
        head = self._head.take(0, room // 2)
        start = 0 if dropped else head.size_bytes
        tail = self._tail.take(start, room - len(head.text), from_end=True)
        size = end - head.size_bytes - tail.size_bytes
        newline = "\n" if head.text and not head.text.endswith("\n") else ""
        left_out = Report({Kind.OMITTED_BYTES: size - dropped, Kind.DROPPED_BYTES: dropped})
        return Page(
            head.text + newline + _gap_marker(head.size_bytes, size, dropped) + tail.text,
            head.report + tail.report + left_out,
            end,
            PageGap(head.size_bytes, size, dropped),
        )

    def _binary_summary(self) -> Page:
        end, dropped, hashed = self._end_bytes, self._dropped_bytes, self._head.data
        part = f" of the first {len(hashed)}" if len(hashed) < end else ""
        note = marker(
            f"{end} bytes of binary output, sha256{part} {hashlib.sha256(hashed).hexdigest()}; "
            "read from offset 0 to see it escaped"
        )
        report = Report({Kind.BINARY_BYTES: end - dropped, Kind.DROPPED_BYTES: dropped})
        return Page(note, report, end, PageGap(0, end, dropped))


def _gap_marker(offset_bytes: int, size_bytes: int, dropped_bytes: int) -> str:
    if dropped_bytes and dropped_bytes == size_bytes:
        return marker(f"{size_bytes} bytes at offset {offset_bytes} were not kept")
    dropped = f", of which {dropped_bytes} were not kept" if dropped_bytes else ""
    return marker(f"{size_bytes} bytes not shown{dropped}; read from offset {offset_bytes}")


def _read(part: Excerpter, part_offset_bytes: int, offset_bytes: int, budget_chars: int) -> Page:
    start, _ = cuts_around(part.data, offset_bytes - part_offset_bytes, part.secrets)
    excerpt = part.take(start, budget_chars)
    return Page(excerpt.text, excerpt.report, part_offset_bytes + start + excerpt.size_bytes)
