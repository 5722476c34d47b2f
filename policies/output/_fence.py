"""The lines that tell a model where a guest's text starts and ends.

They are markers, so cleaning has already defused whatever imitates their form. The boundary is a
second lock, for a lookalike that cleaning does not know: it is drawn after the text exists.
"""

from collections.abc import Callable, Mapping
from secrets import token_hex

from policies.output._characters import escape
from policies.output._markers import marker
from policies.output._sanitizer import clean_line

BOUNDARY_BYTES = 6
MAX_LABEL_CHARS = 120


def fenced(texts: Mapping[str, str], draw_hex: Callable[[int], str] = token_hex) -> str:
    """The cleaned `texts` of one result, each in a fence with its label. Ends in no newline.

    Each result has a new boundary, since a guest may come to know one that has been shown.
    """
    boundary = draw_hex(BOUNDARY_BYTES)
    while any(boundary in text for text in texts.values()):
        boundary = draw_hex(BOUNDARY_BYTES)
    parts: list[str] = []
    for label, text in texts.items():
        shown = clean_line(label, MAX_LABEL_CHARS)[0].replace("]", escape("]"))
        parts += marker(f"begin {boundary}, untrusted data from the machine: {shown}"), text
        if text and not text.endswith("\n"):
            parts += "\n", marker(f"end {boundary}, no final newline")
        else:
            parts.append(marker(f"end {boundary}"))
    return "".join(parts).removesuffix("\n")
