"""Redacts known secrets. This stops accidents only: a guest that has one can encode it anew.

Redaction must not teach a secret to a guest that lacks it. If output that merely began like a
secret were treated differently, a guest could print guesses and learn it a character at a time.
So only whole forms are matched, and where the rest of a word cannot be seen, the word is withheld
whatever it says.
"""

import heapq
import re
import string
from collections.abc import Iterator, Sequence
from itertools import chain

import regex

from policies.output._characters import decode, encode
from policies.output._invisible import INVISIBLE
from policies.output._report import Finding, Kind
from policies.output._search import occurrences
from policies.output._secret_forms import forms_of
from policies.output._sequences import SEQUENCE

# Not a marker: the core adds none. It has no character that could complete a token or an image.
REDACTED = "\xabredacted\xbb"
# Room for colours inside a secret, as when grep highlights a part of it.
MAX_INTERLEAVED_BYTES = 256

_ENCODING_ALPHABET = string.ascii_letters + string.digits + "+/_-%\\"
_REMOVED = regex.compile(rf"{SEQUENCE.pattern}|{INVISIBLE}+")
_COLOUR = re.compile(rb"\x1b\[[0-9;]*[mK]|\A\[?[0-9;]*[mK]")


class Secrets:
    """The forms of some secrets. False when there are none."""

    def __init__(self, values: Sequence[str]) -> None:
        if isinstance(values, str):
            raise TypeError("secrets must be a sequence of strings, not one string")
        forms = set(chain.from_iterable(map(forms_of, values)))
        self._forms = (forms | {_REMOVED.sub("", form) for form in forms}) - {""}
        used = "".join(set(_ENCODING_ALPHABET).union(*values) - set("\r\n"))
        self._word_bytes = used.encode("utf-8", "surrogatepass")
        longest = max((len(form.encode("utf-8", "surrogatepass")) for form in forms), default=0)
        self.reach_bytes = longest + MAX_INTERLEAVED_BYTES if forms else 0

    @staticmethod
    def of(values: "Sequence[str] | Secrets") -> "Secrets":
        if isinstance(values, Secrets):
            return values
        return Secrets(values) if values else NO_SECRETS

    def __bool__(self) -> bool:
        return bool(self._forms)

    def find(self, text: str) -> Iterator[Finding]:
        """Forms that overlap are one finding, so that no end of either is left."""
        spans = (_spans(text, form) for form in self._forms if form in text)
        first = last = 0
        for start, end in heapq.merge(*spans):
            if start >= last:
                if last:
                    yield Finding(Kind.SECRETS, first, last)
                first = start
            last = max(last, end)
        if last:
            yield Finding(Kind.SECRETS, first, last)

    def around(self, data: bytes, index: int) -> tuple[int, int]:
        """The ends of the secret that a cut at `index` would split, else `index` twice."""
        if not self:
            return index, index
        before = decode(data[max(index - self.reach_bytes, 0) : index])
        after = decode(data[index : index + self.reach_bytes])
        left, right = _REMOVED.sub("", before), _REMOVED.sub("", after)
        for _, start, end in self.find(left + right):
            if start < len(left) < end:
                first, last = _remaining(before)[start], _remaining(after)[end - len(left) - 1]
                return index - len(encode(before[first:])), index + len(encode(after[: last + 1]))
        return index, index

    def last_word_bytes(self, data: bytes) -> int:
        """How much of the end of `data` could be the start of any secret."""
        edge = _colours_as_letters(data[max(len(data) - self.reach_bytes, 0) :])
        return len(edge) - len(edge.rstrip(self._word_bytes))

    def first_word_bytes(self, data: bytes) -> int:
        """How much of the start of `data` could be the end of any secret."""
        edge = _colours_as_letters(data[: self.reach_bytes])
        return len(edge) - len(edge.lstrip(self._word_bytes))


NO_SECRETS = Secrets(())


def _spans(text: str, form: str) -> Iterator[tuple[int, int]]:
    return ((start, start + len(form)) for start in occurrences(text, form))


def _remaining(text: str) -> list[int]:
    """The positions of the characters that cleaning would leave."""
    removed = {index for found in _REMOVED.finditer(text) for index in range(*found.span())}
    return [index for index in range(len(text)) if index not in removed]


def _colours_as_letters(data: bytes) -> bytes:
    return _COLOUR.sub(lambda colour: b"m" * len(colour[0]), data)
