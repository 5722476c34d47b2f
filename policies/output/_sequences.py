"""The grammar of terminal escape sequences (ECMA-48, sections 5.3 to 5.6).

It is stricter than a terminal's. A sequence is bounded, and holds no newline and no ESC but that
of its terminator. An ESC that starts nothing complete is just a control character: it is shown
as an escape, and what follows it is shown as text. So an unterminated string cannot swallow a
later error, and no scan runs past the next ESC, which keeps matching linear.

The one-character C1 introducers, such as U+009B, start nothing here. They too are shown as escapes.
"""

import re

ESC = "\x1b"
STRING_INTRODUCERS = "]PX^_"  # OSC, DCS, SOS, PM, APC

MAX_PARAMETER_CHARS = 256
MAX_INTERMEDIATE_CHARS = 4
# Room for a link to any usual URL, or for one chunk of kitty's image protocol with its header.
MAX_PAYLOAD_CHARS = 8192
MAX_SEQUENCE_CHARS = len("\x1b]") + MAX_PAYLOAD_CHARS + len("\x1b\\")

_INTRODUCERS = re.escape(STRING_INTRODUCERS)
_INTERMEDIATES = rf"[ -/]{{0,{MAX_INTERMEDIATE_CHARS}}}"
_OPEN_CSI = rf"\[[0-?]{{0,{MAX_PARAMETER_CHARS}}}{_INTERMEDIATES}"
_OPEN_STRING = rf"[{_INTRODUCERS}][^\x07\n\x18\x1a\x1b\x9c]{{0,{MAX_PAYLOAD_CHARS}}}"

SEQUENCE = re.compile(
    rf"\x1b(?:{_OPEN_CSI}[@-~]"
    rf"|{_OPEN_STRING}(?:[\x07\x9c]|\x1b\\)"
    rf"|(?![\[{_INTRODUCERS}]){_INTERMEDIATES}[0-~])"
)
_UNFINISHED = re.compile(rf"\x1b(?:{_OPEN_CSI}|{_OPEN_STRING}\x1b?|{_INTERMEDIATES})")


def settled_chars(text: str) -> int:
    """The length of `text` without a last sequence that more input could still complete."""
    last = text.rfind(ESC)
    if last < 0:
        return len(text)
    # The last ESC may be the first half of the terminator of a string that began earlier.
    for start in (text.rfind(ESC, 0, last), last):
        if start >= 0 and _UNFINISHED.fullmatch(text, start):
            return start
    return len(text)
