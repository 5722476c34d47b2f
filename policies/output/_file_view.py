"""A file's text as it is shown, and the way back from there to the file.

Nothing is obeyed or removed, as it is in a stream. Each character is shown as itself or as its
escape, but for CRLF, which is shown as one newline, and a secret.
"""

import io
import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate

from policies.output._characters import (
    CONTROL,
    escape,
    find_controls,
    find_excess_marks,
    find_invalid,
)
from policies.output._chat_tokens import find_chat_tokens
from policies.output._invisible import find_invisible
from policies.output._markers import find_forged_markers
from policies.output._remote_images import find_remote_images
from policies.output._report import Finding, Kind
from policies.output._secrets import REDACTED

BOM = "\ufeff".encode()
CRLF = "\r\n"

_CONTROL = re.compile(rf"{CONTROL.pattern}(?<!\r(?=\n))")
_CRLF = re.compile(CRLF)
# In the widths below, 1 is a character that stands for itself, and 0 one that is part of the last.
_REPLACED = re.compile(rb"([^\x00\x01])\x00*")


def find_hazards(text: str) -> Iterator[Finding]:
    """All that has to be escaped, in no order."""
    yield from find_controls(text, _CONTROL)
    yield from find_invalid(text)
    yield from find_excess_marks(text)
    for find in (find_invisible, find_chat_tokens, find_remote_images, find_forged_markers):
        yield from find(text)


class EscapedText:
    """`source` with its findings replaced. Secrets must come last among them."""

    def __init__(self, source: str, findings: Iterable[Finding], *, join_crlf: bool = True) -> None:
        self.source = source
        # A byte for each character, which is far less than a list of findings would take.
        widths = bytearray(b"\1") * len(source)
        if join_crlf:
            for found in _CRLF.finditer(source):
                widths[found.end() - 1] = 0
        for kind, start, end in findings:
            if kind is Kind.SECRETS:
                widths[start:end] = bytes([len(REDACTED)]).ljust(end - start, b"\0")
            else:
                for index in range(start, end):
                    widths[index] = len(escape(source[index]))

        text, done = io.StringIO(newline=""), 0
        for replaced in _REPLACED.finditer(widths):
            start, end = replaced.span()
            text.write(source[done:start])
            text.write(REDACTED if widths[start] == len(REDACTED) else escape(source[start]))
            done = end
        self.text = text.getvalue() + source[done:]
        if join_crlf:
            self.text = self.text.replace(CRLF, "\n")
        self._offsets: range | array[int] = range(len(source) + 1)
        if widths.count(1) < len(widths):
            self._offsets = array("I", accumulate(widths, initial=0))

    def offset_of(self, index: int) -> int:
        """Where the character at `index` of the source starts in the text."""
        return self._offsets[index]

    def index_at(self, offset: int) -> int:
        """The last place to cut the source that shows no more than `offset` characters."""
        return bisect_right(self._offsets, offset) - 1

    def is_boundary(self, offset: int) -> bool:
        """False inside an escape."""
        return self.offset_of(self.index_at(offset)) == offset

    def source_of(self, start: int, end: int) -> str:
        return self.source[self.index_at(start) : self.index_at(end)]
