"""The stages that deal with single characters: invalid, control and combining ones."""

import re
from functools import cache

import regex

from policies.output._report import Counts, Kind
from policies.output._stage import Stage

# No language needs more: https://www.unicode.org/reports/tr15/#Stream_Safe_Text_Format
MAX_COMBINING_RUN_CHARS = 30

SURROGATE = re.compile(r"[\ud800-\udfff]")
# C0 without tab and newline, DEL, C1, and the line and paragraph separators.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_TAB_OR_NEWLINE = re.compile(r"[\t\n]")
_LINE_BREAKS = frozenset("\n\v\f\r\x85\u2028\u2029")

OVERLONG_RUN = regex.compile(rf"(\p{{M}}{{{MAX_COMBINING_RUN_CHARS}}})\p{{M}}+")
_FINAL_RUN = regex.compile(r"(?r)\p{M}*")

ESCAPE = re.compile(r"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|\\u[0-9a-f]{4}")
_ESCAPE_CHARS = len(r"\u0000")
_PART_OF_AN_ESCAPE = re.compile(r"\\(?:u[0-9a-f]{0,3})?\Z")


@cache
def escape(char: str) -> str:
    """Spell a character as JSON does, so that a JSON string that held it keeps its value."""
    units = char.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    return "".join(f"\\u{unit}" for unit in units)


def unescape(spelling: str) -> str:
    return bytes.fromhex(spelling.replace("\\u", "")).decode("utf-16-be", "surrogatepass")


def control_kind(char: str) -> Kind:
    return Kind.LINE_BREAKS if char in _LINE_BREAKS else Kind.CONTROL_CHARS


def cut_between_escapes(text: str, max_chars: int) -> str:
    """The start of `text`, without the half of an escape that a plain slice could end in."""
    part = _PART_OF_AN_ESCAPE.search(text, max(max_chars - _ESCAPE_CHARS, 0), max_chars)
    return text[: part.start() if part else max_chars]


class ReplaceInvalid(Stage):
    """Replaces lone surrogates, which no later encoder would accept.

    Bytes that are not UTF-8 arrive as one surrogate each, from the `surrogateescape` handler.
    """

    @staticmethod
    def leaves_alone(text: str) -> bool:
        return text.isascii() or not SURROGATE.search(text)

    def feed(self, text: str, *, final: bool) -> str:
        text, count = SURROGATE.subn("\N{REPLACEMENT CHARACTER}", text)
        self._counts[Kind.INVALID_BYTES] += count
        return text


class EscapeControls(Stage):
    """Makes control characters visible, and leaves newline as the only way to break a line."""

    _pattern = CONTROL

    @staticmethod
    def leaves_alone(text: str) -> bool:
        return not CONTROL.search(text)

    def feed(self, text: str, *, final: bool) -> str:
        return self._pattern.sub(self._escape, text)

    def _escape(self, found: re.Match[str]) -> str:
        char = found[0]
        self._counts[control_kind(char)] += 1
        return escape(char)


class EscapeLayout(EscapeControls):
    """Makes tabs and newlines visible, for text that has to stay on one line."""

    _pattern = _TAB_OR_NEWLINE

    @staticmethod
    def leaves_alone(text: str) -> bool:
        return not _TAB_OR_NEWLINE.search(text)


class CapCombiningMarks(Stage):
    """Shortens piles of marks on one letter, which cost many tokens and obscure nearby lines."""

    def __init__(self, counts: Counts) -> None:
        super().__init__(counts)
        self._open_run = ""

    @staticmethod
    def leaves_alone(text: str) -> bool:
        return text.isascii() or not OVERLONG_RUN.search(text)

    def feed(self, text: str, *, final: bool) -> str:
        text, self._open_run = self._open_run + text, ""
        if text.isascii():
            return text
        capped = OVERLONG_RUN.sub(r"\1", text)
        self._counts[Kind.COMBINING_MARKS] += len(text) - len(capped)
        if not final and (run := _FINAL_RUN.match(capped)):
            capped, self._open_run = capped[: run.start()], run[0]
        return capped
