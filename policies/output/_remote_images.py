"""Markdown and HTML that make a client fetch an address as soon as it renders them.

This is partial by nature. `![` is also Rust, JavaScript and regular expressions, a line is judged
without the next, and a model can always write an image link of its own.
"""

import re
from collections.abc import Iterator

from policies.output._report import Finding, Kind

# From the opening of an image to its address.
MAX_DISTANCE_CHARS = 300
_MAX_ADDRESS_START_CHARS = 100
REACH_CHARS = MAX_DISTANCE_CHARS + _MAX_ADDRESS_START_CHARS

_PAD = r"[ \t]{0,8}+"
# A scheme or `//`, also behind an entity or a backslash, or an address too far off to be seen.
_REMOTE = r"(?i:(?!data:)[a-z][a-z0-9+.-]{0,30}+(?:\\?:|&#|&colon)|(?:\\?/){2}|/?&|[ \t\r\n])"
_MARKDOWN_ADDRESS = re.compile(rf"\]\({_PAD}<?{_REMOTE}")
_HTML_ADDRESS = re.compile(
    rf"""(?i:src|srcset|poster|data|href){_PAD}={_PAD}["']?{_PAD}{_REMOTE}"""
)
_NEWLINE = re.compile(r"\n")

_OPENING = re.compile(r"!\[|<(?=(?i:img|image|source|video|audio|iframe|embed|object)[ \t/])")
_LOCAL_IMAGE = re.compile(
    rf"[\w .,'-]{{0,{MAX_DISTANCE_CHARS}}}+(?!{_MARKDOWN_ADDRESS.pattern})\]\("
)
# As in `![1, 2].includes(x)`. The items hold nothing that a stage might escape.
_NEGATED_ARRAY = re.compile(rf"\](?!\[)|[ -9;=-Z^-~]{{1,{MAX_DISTANCE_CHARS}}}+\]\.[a-z]")
_BEFORE_PROSE = frozenset(("", "\n", " ", "\t", "["))

# Straight after other text, an image can only be told from a macro or an index by its looks. These
# admit no backslash, so an escape never completes a match.
_MAX_WORD_CHARS = 32
_NOT_AN_INDEX = r"(?![0-9]|\.\.)"
_REST_OF_EXPRESSION = rf"[;,)\]}}]|!?\.[a-z]|\[\w{{1,{_MAX_WORD_CHARS}}}+\]| ?[=+?]| [-*/%&|>]"
_REFERENCE = re.compile(
    rf"{_NOT_AN_INDEX}[^\[\]\\\n]{{0,{MAX_DISTANCE_CHARS}}}+\]"
    rf"\[{_NOT_AN_INDEX}[^\[\]\\\n]{{0,{_MAX_WORD_CHARS}}}+\](?!{_REST_OF_EXPRESSION})"
)
# A list in code breaks after its bracket, a comma or a comment.
_BROKEN_ALT_TEXT = re.compile(
    rf"[^\[\]\\\n(){{}};/]{{0,{MAX_DISTANCE_CHARS}}}[^\[\]\\\s(){{}};/,]{_PAD}\r?\n"
)
# An attribute, a declaration, a lookaround, Rust's vectors, or a name inside an expression.
_CODE_BEFORE = re.compile(
    rf"(?:[#<]|\(\?|vec|(?:= ?|return |\w[.(]|::)\w{{1,{_MAX_WORD_CHARS}}}+)\Z"
)


class _Next:
    """Where a pattern next matches. Asked in order, it reads the text once."""

    def __init__(self, pattern: re.Pattern[str], text: str) -> None:
        self._pattern, self._text, self._found = pattern, text, -1

    def after(self, index: int) -> int:
        if self._found < index:
            found = self._pattern.search(self._text, index)
            self._found = found.start() if found else len(self._text)
        return self._found


def find_remote_images(text: str) -> Iterator[Finding]:
    if "![" not in text and "<" not in text:
        return
    newline = _Next(_NEWLINE, text)
    markdown, html = _Next(_MARKDOWN_ADDRESS, text), _Next(_HTML_ADDRESS, text)
    for opening in _OPENING.finditer(text):
        start, end = opening.span()
        limit = min(newline.after(end), end + MAX_DISTANCE_CHARS)
        if opening[0] == "<":
            loads = html.after(end) < limit
        elif _LOCAL_IMAGE.match(text, end):
            loads = False
        else:
            loads = markdown.after(end) < limit or _may_load_from_another_line(text, start, end)
        if loads:
            yield Finding(Kind.REMOTE_IMAGES, end - 1, end)


def _may_load_from_another_line(text: str, start: int, end: int) -> bool:
    """That line is never seen, so where the opening reads as prose, assume a remote address."""
    if _NEGATED_ARRAY.match(text, end):
        return False
    if text[max(start - 1, 0) : start] in _BEFORE_PROSE:
        return True
    if not (_REFERENCE.match(text, end) or _BROKEN_ALT_TEXT.match(text, end)):
        return False
    return not _CODE_BEFORE.search(text, max(start - 2 * _MAX_WORD_CHARS, 0), start)
