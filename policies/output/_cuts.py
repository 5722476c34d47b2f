"""Where raw bytes may be cut: anywhere but inside a character, a sequence or a secret."""

import codecs

from policies.output._characters import decode, encode
from policies.output._invisible import MAX_CLUSTER_CHARS, cluster_start
from policies.output._secrets import Secrets
from policies.output._sequences import MAX_SEQUENCE_CHARS, SEQUENCE, settled_chars

MAX_CHAR_BYTES = 4

_MAX_SEQUENCE_BYTES = MAX_SEQUENCE_CHARS * MAX_CHAR_BYTES
_ESC = b"\x1b"


def cuts_around(data: bytes, index: int, secrets: Secrets) -> tuple[int, int]:
    """The nearest cuts at or before `index`, and at or after it."""
    before, after = _unit_around(data, index)
    return secrets.around(data, before)[0], secrets.around(data, after)[1]


def kinder_cut(data: bytes, index: int) -> int:
    """A place at or shortly before `index` where a cut costs no joiner its neighbour."""
    reach_bytes = (MAX_CLUSTER_CHARS + 1) * MAX_CHAR_BYTES
    cut, _ = _char_around(data, index)
    before = decode(data[max(cut - reach_bytes, 0) : cut])
    start = cluster_start(before + decode(data[cut : cut + MAX_CHAR_BYTES]), len(before))
    return cut - len(encode(before[start:])) or index


def _unit_around(data: bytes, index: int) -> tuple[int, int]:
    earliest = max(index - _MAX_SEQUENCE_BYTES, 0)
    last = data.rfind(_ESC, earliest, index)
    if last >= 0:
        # The last ESC may be the first half of the terminator of a string that began earlier.
        for start in (data.rfind(_ESC, earliest, last), last):
            if start >= 0 and index < (end := start + _sequence_bytes(data, start)):
                return start, end
    return _char_around(data, index)


def _char_around(data: bytes, index: int) -> tuple[int, int]:
    for start in range(max(index - MAX_CHAR_BYTES + 1, 0), index):
        end = start + len(encode(decode(data[start : start + MAX_CHAR_BYTES])[0]))
        if index < end:
            return start, end
    return index, index


def whole_chars_bytes(data: bytes) -> int:
    """The length of `data` without a last character that is still incomplete."""
    last = data[-MAX_CHAR_BYTES:]
    return len(data) - len(last) + codecs.utf_8_decode(last, "surrogateescape", False)[1]


def without_open_end(data: bytes, secrets: Secrets) -> bytes:
    """`data` without a last character, sequence or secret that may still be incomplete."""
    window = data[-_MAX_SEQUENCE_BYTES:]
    text, _ = codecs.utf_8_decode(window, "surrogateescape", False)
    data = data[: len(data) - len(window) + len(encode(text[: settled_chars(text)]))]
    if not secrets:
        return data
    return data[: cuts_around(data, len(data) - secrets.last_word_bytes(data), secrets)[0]]


def without_open_start(data: bytes, secrets: Secrets) -> bytes:
    """`data` without what may be the end of a secret, since what preceded it is not known."""
    return data[cuts_around(data, secrets.first_word_bytes(data), secrets)[1] :]


def _sequence_bytes(data: bytes, start: int) -> int:
    sequence = SEQUENCE.match(decode(data[start : start + _MAX_SEQUENCE_BYTES]))
    return len(encode(sequence[0])) if sequence else 0
