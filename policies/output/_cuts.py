"""Where raw bytes may be cut: anywhere but inside a character or an escape sequence."""

import codecs

from policies.output._sanitizer import decode, encode
from policies.output._sequences import MAX_SEQUENCE_CHARS, SEQUENCE, settled_chars

MAX_CHAR_BYTES = 4

_MAX_SEQUENCE_BYTES = MAX_SEQUENCE_CHARS * MAX_CHAR_BYTES
_ESC = b"\x1b"


def cuts_around(data: bytes, index: int) -> tuple[int, int]:
    """The nearest cuts at or before `index`, and at or after it."""
    earliest = max(index - _MAX_SEQUENCE_BYTES, 0)
    last = data.rfind(_ESC, earliest, index)
    if last >= 0:
        # The last ESC may be the first half of the terminator of a string that began earlier.
        for start in (data.rfind(_ESC, earliest, last), last):
            if start >= 0 and index < (end := start + _sequence_bytes(data, start)):
                return start, end
    for start in range(max(index - MAX_CHAR_BYTES + 1, 0), index):
        end = start + len(encode(decode(data[start : start + MAX_CHAR_BYTES])[0]))
        if index < end:
            return start, end
    return index, index


def settled_bytes(data: bytes) -> int:
    """The length of `data` without a last character or sequence that is still incomplete."""
    window = data[-_MAX_SEQUENCE_BYTES:]
    text, decoded_bytes = codecs.utf_8_decode(window, "surrogateescape", False)
    held_bytes = len(window) - decoded_bytes + len(encode(text[settled_chars(text) :]))
    return len(data) - held_bytes


def _sequence_bytes(data: bytes, start: int) -> int:
    sequence = SEQUENCE.match(decode(data[start : start + _MAX_SEQUENCE_BYTES]))
    return len(encode(sequence[0])) if sequence else 0
