"""One page of a file. Its lines are the file's lines, so their numbers hold."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from policies.output._binary import is_mostly_binary
from policies.output._characters import decode, encode
from policies.output._cuts import MAX_CHAR_BYTES, whole_chars_bytes
from policies.output._file_view import BOM, CRLF, EscapedText, find_hazards
from policies.output._invisible import cluster_start
from policies.output._markers import marker
from policies.output._paging import DEFAULT_BUDGET_CHARS, MIN_BUDGET_CHARS, require_budget
from policies.output._report import Finding, Kind, Report
from policies.output._secrets import Secrets
from policies.output._suspicion import find_suspicious

# More than any finding depends on, so that the end of a page is judged as in the whole file.
LOOKAHEAD_CHARS = 512


@dataclass(frozen=True, slots=True)
class FilePage:
    """`consumed_bytes` of the window are accounted for, and `lines` newlines were among them."""

    text: str
    report: Report
    consumed_bytes: int
    lines: int


def show_file(
    window: bytes,
    *,
    at_start: bool,
    at_end: bool,
    max_lines: int | None,
    budget_chars: int = DEFAULT_BUDGET_CHARS,
    secrets: Sequence[str] = (),
    before: bytes = b"",
) -> FilePage:
    """Show the start of `window`, a part of a file, up to a line end where there is one.

    `before` is what precedes the window in the file. It is needed with `secrets`, unless the window
    starts a line.

    Raises:
        ValueError: `budget_chars` is less than `MIN_BUDGET_CHARS`, or `max_lines` is not positive.
    """
    require_budget(budget_chars, MIN_BUDGET_CHARS)
    if max_lines is not None and max_lines < 1:
        raise ValueError(f"max_lines must be positive, not {max_lines}")
    # A script can have an archive appended, so the start of the window decides.
    if is_mostly_binary(start := window[:budget_chars]):
        return _summary(window if is_mostly_binary(window) else start)

    known = Secrets.of(secrets)
    bom_bytes = len(BOM) if at_start and window.startswith(BOM) else 0
    data = window[bom_bytes:]
    usable_bytes = len(data) if at_end else _settled_bytes(data, known)
    # A CRLF takes two characters of the file for one of the budget.
    most_chars = len(CRLF) * budget_chars
    read_chars = most_chars + LOOKAHEAD_CHARS + known.reach_bytes
    source = decode(data[: read_chars * MAX_CHAR_BYTES])[:read_chars]

    hidden_bytes = 0 if at_start else _rest_of_secret_bytes(data, before, known)
    if not usable_bytes and not bom_bytes:
        # The page has to advance, though all of this window may be the start of something else.
        usable_bytes = len(data)
        if known.last_word_bytes(data):
            hidden_bytes = len(data)
    redactions = _redactions(source, len(decode(data[:hidden_bytes])), known)
    hazards = list(find_hazards(source))
    view = EscapedText(source, hazards + redactions)

    usable = min(len(decode(data[: min(usable_bytes, most_chars * MAX_CHAR_BYTES)])), most_chars)
    end = view.index_at(min(view.offset_of(usable), budget_chars))
    if not at_end or bom_bytes + len(encode(source[:end])) < len(window):
        end = source.rfind("\n", 0, end) + 1 or cluster_start(source, end)
    if max_lines is not None and source.count("\n", 0, end) >= max_lines:
        end -= len(source[:end].split("\n", max_lines)[-1])
    end = view.index_at(view.offset_of(end))

    shown = source[:end]
    counts = Counter(
        {Kind.BYTE_ORDER_MARKS: int(bom_bytes > 0), Kind.CRLF_LINES: shown.count(CRLF)}
    )
    for kind, first, last in (*hazards, *redactions, *find_suspicious(source)):
        if first < end:
            counts[kind] += 1 if kind is Kind.SECRETS else min(last, end) - first
    text = view.text[: view.offset_of(end)]
    return FilePage(text, Report(counts), bom_bytes + len(encode(shown)), shown.count("\n"))


def _summary(data: bytes) -> FilePage:
    sha256 = hashlib.sha256(data).hexdigest()
    text = marker(f"{len(data)} bytes of binary data not shown, sha256 {sha256}")
    return FilePage(text, Report({Kind.BINARY_BYTES: len(data)}), len(data), data.count(b"\n"))


def _settled_bytes(data: bytes, secrets: Secrets) -> int:
    """The length of `data` without what may be half a character, a CRLF or a secret."""
    return whole_chars_bytes(data[: len(data) - secrets.last_word_bytes(data)].removesuffix(b"\r"))


def _rest_of_secret_bytes(data: bytes, before: bytes, secrets: Secrets) -> int:
    # Matched as text, so that a window may start inside a character of the secret.
    joined = decode(before + data[: secrets.reach_bytes])
    index = len(decode(before[: whole_chars_bytes(before)]))
    for _, start, end in secrets.find(joined):
        if start <= index < end:
            return max(len(encode(joined[:end])) - len(before), 0)
    return 0


def _redactions(source: str, hidden_chars: int, secrets: Secrets) -> list[Finding]:
    """The secrets in `source`, whose first `hidden_chars` are known to be part of one."""
    found = list(secrets.find(source))
    if not hidden_chars:
        return found
    end = max([hidden_chars, *(each.end for each in found if each.start < hidden_chars)])
    return [Finding(Kind.SECRETS, 0, end), *(each for each in found if each.start >= end)]
