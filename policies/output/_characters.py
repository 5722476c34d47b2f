"""Single characters: their bytes, their escapes, and the invalid, control and combining ones."""

import re
from collections.abc import Iterator
from functools import cache

import regex

from policies.output._report import Finding, Kind

# No language needs more: https://www.unicode.org/reports/tr15/#Stream_Safe_Text_Format
MAX_COMBINING_RUN_CHARS = 30

SURROGATE = re.compile(r"[\ud800-\udfff]")
_SURROGATES = re.compile(f"{SURROGATE.pattern}+")
# C0 without tab and newline, DEL, C1, and the line and paragraph separators.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_LINE_BREAKS = frozenset("\n\v\f\r\x85\u2028\u2029")
_OVERLONG_RUN = regex.compile(rf"(\p{{M}}{{{MAX_COMBINING_RUN_CHARS}}})\p{{M}}+")

ESCAPE = re.compile(r"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|\\u[0-9a-f]{4}")
_ESCAPE_CHARS = len(r"\u0000")
_PART_OF_AN_ESCAPE = re.compile(r"\\(?:u[0-9a-f]{0,3})?\Z")


def decode(data: bytes) -> str:
    """Decode so that `encode` gives the same bytes back. The result is not yet safe to show."""
    return data.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


@cache
def escape(char: str) -> str:
    """Spell a character as JSON does, so that a JSON string that held it keeps its value."""
    units = char.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    return "".join(f"\\u{unit}" for unit in units)


def unescape(spelling: str) -> str:
    return bytes.fromhex(spelling.replace("\\u", "")).decode("utf-16-be", "surrogatepass")


def cut_between_escapes(text: str, max_chars: int) -> str:
    """The start of `text`, without the half of an escape that a plain slice could end in."""
    part = _PART_OF_AN_ESCAPE.search(text, max(max_chars - _ESCAPE_CHARS, 0), max_chars)
    return text[: part.start() if part else max_chars]


def find_invalid(text: str) -> Iterator[Finding]:
    """Lone surrogates, which no encoder accepts. `decode` makes one of each invalid byte."""
    if not text.isascii():
        for run in _SURROGATES.finditer(text):
            yield Finding(Kind.INVALID_BYTES, *run.span())


def find_controls(text: str, pattern: re.Pattern[str] = CONTROL) -> Iterator[Finding]:
    """Without them, newline is the only way to break a line."""
    for found in pattern.finditer(text):
        kind = Kind.LINE_BREAKS if found[0] in _LINE_BREAKS else Kind.CONTROL_CHARS
        yield Finding(kind, *found.span())


def find_excess_marks(text: str) -> Iterator[Finding]:
    """Piles of marks on one letter cost many tokens, and obscure nearby lines."""
    if not text.isascii():
        for run in _OVERLONG_RUN.finditer(text):
            yield Finding(Kind.COMBINING_MARKS, run.end(1), run.end())
