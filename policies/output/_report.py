"""What sanitizing finds, and the report of what it changed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple, TypeAlias


class Kind(StrEnum):
    """A kind of change. Its name says what is counted.

    The notes are for streams. In a file, what they say is removed or replaced is escaped instead.
    """

    INVALID_BYTES = auto()  # Not UTF-8, or a lone surrogate; each became U+FFFD.
    ESCAPE_SEQUENCES = auto()  # Colours, cursor moves, modes and queries; removed.
    CONTROL_STRINGS = auto()  # Titles, links, clipboard writes; removed with their payload.
    CONCEAL_SEQUENCES = auto()  # Requests to hide text from a person. The text is shown.
    CARRIAGE_RETURNS = auto()
    BACKSPACES = auto()
    OVERWRITTEN_CHARS = auto()  # Printed, then replaced or erased within their own line.
    CAPPED_SEQUENCES = auto()  # Asked for more blanks or copies than they were given.
    CONTROL_CHARS = auto()  # Shown as escapes.
    LINE_BREAKS = auto()  # Shown as escapes.
    COMBINING_MARKS = auto()  # Removed from an overlong run.
    TAG_CHARS = auto()  # Removed.
    BIDI_CONTROLS = auto()  # Shown as escapes.
    VARIATION_SELECTORS = auto()  # Removed from a run, or from a base that has no variants.
    INVISIBLE_CHARS = auto()  # All other characters that take no room; removed.
    SECRETS = auto()  # Redacted.
    CHAT_TOKENS = auto()  # The opening bracket is shown as an escape.
    REMOTE_IMAGES = auto()  # The opening bracket is shown as an escape.
    FORGED_MARKERS = auto()  # The opening bracket is shown as an escape.
    REPEATED_LINES = auto()  # Folded into a marker.
    OMITTED_BYTES = auto()  # Left out of this page, but kept and readable by offset.
    DROPPED_BYTES = auto()  # Left out of this page, and not kept.
    BINARY_BYTES = auto()  # Summarised by size and hash.
    OMITTED_CHARS = auto()  # Cut from the end of a name or an error text.
    CRLF_LINES = auto()  # Lines of a file that end in CRLF; shown ending in a newline.
    BYTE_ORDER_MARKS = auto()  # At the start of a file; not shown.
    SUSPECTED_INSTRUCTIONS = auto()  # Phrases that address a model. Nothing is changed.
    DENSE_SELECTORS = auto()  # Variation selectors, oddly close together. Nothing is changed.


class Finding(NamedTuple):
    kind: Kind
    start: int
    end: int


Counts: TypeAlias = defaultdict[Kind, int]


@dataclass(slots=True)
class Report:
    """Counts of changes by kind. Immutable, and false when there is nothing to report."""

    _counts: dict[Kind, int]

    def __init__(self, counts: Mapping[Kind, int] | None = None) -> None:
        self._counts = {kind: count for kind, count in counts.items() if count} if counts else {}

    @classmethod
    def total(cls, reports: Iterable["Report"]) -> "Report":
        counts: Counts = defaultdict(int)
        for report in reports:
            for kind, count in report._counts.items():
                counts[kind] += count
        return cls(counts)

    def as_dict(self) -> dict[str, int]:
        return {kind.value: count for kind, count in sorted(self._counts.items())}

    def __add__(self, other: "Report") -> "Report":
        return Report.total((self, other))

    def __bool__(self) -> bool:
        return bool(self._counts)


UNCHANGED = Report()
