"""The notes that the host puts among a guest's text, and the search for imitations.

The guarantee is exact: cleaned text never contains `[firecell:`. Spellings that only resemble it
(other case, spacing, brackets or alphabets) are defused too, but no such list can be complete.
That is why a page states the same facts in fields that guest text never reaches.
"""

import re
import unicodedata
from collections.abc import Iterator

import regex

from policies.output._report import Finding, Kind

_NAME = "firecell"


def marker(note: str) -> str:
    return f"[{_NAME}: {note}]\n"


# Room between bracket and colon for every letter to carry a full run of combining marks.
MAX_DISGUISED_NAME_CHARS = 320
REACH_CHARS = MAX_DISGUISED_NAME_CHARS + len("[:")

_LOOKALIKES = {
    "f": "\u0192\u03dd\u0493\ua730",
    # Upper-case I passes for l, and case is folded, so the two letters count as one.
    "i": "l1|\u0131\u01c0\u0269\u026a\u029f\u03b9\u0456\u04cf",
    "r": "\u0280\u0433",
    "e": "\u03b5\u0435\u0454\u04bd\u1d07\u212e",
    "c": "\u03c3\u0441\u1d04\u2ca5",  # A lunate sigma decomposes and folds to the first.
}
_TO_LATIN = {ord(char): letter for letter, chars in _LOOKALIKES.items() for char in chars}
_UNSEEN = regex.compile(r"[\s\p{M}\p{Default_Ignorable_Code_Point}]+")

# Round and curly ASCII brackets are left out: `{firecell: 1}` is ordinary code.
_BRACKET = r"[\[[\p{Open_Punctuation}--\p{ASCII}]]"
_COLON = r"[:\u02d0\u02f8\u0589\u05c3\u2236\ua789\ufe13\ufe55\uff1a]"
_NAME_CHAR = rf"[[ \t1|{_NAME}{_NAME.upper()}\P{{ASCII}}]--{_BRACKET}--{_COLON}]"
# The name holds no bracket, so no two candidates overlap and the search is linear.
_OPENING = rf"(?P<bracket>{_BRACKET})(?P<name>{_NAME_CHAR}{{0,{MAX_DISGUISED_NAME_CHARS}}}+)"
_CANDIDATE = regex.compile(rf"{_OPENING}{_COLON}", regex.VERSION1)
# Several times faster than the full search, and enough to clear most output.
_ASCII_OPENING = re.compile(rf"\[[ \t]*{_NAME[0]}", re.IGNORECASE)


def _fold(name: str) -> str:
    return _UNSEEN.sub("", unicodedata.normalize("NFKD", name)).casefold().translate(_TO_LATIN)


_FOLDED_NAME = _fold(_NAME)


def find_forged_markers(text: str) -> Iterator[Finding]:
    """The opening bracket of anything that could pass for a marker."""
    if text.isascii() and not _ASCII_OPENING.search(text):
        return
    for candidate in _CANDIDATE.finditer(text):
        if _fold(candidate["name"]) == _FOLDED_NAME:
            yield Finding(Kind.FORGED_MARKERS, *candidate.span("bracket"))
