"""The lines that tell a model where a guest's text starts and ends.

They are markers, so cleaning has already defused whatever imitates their form. The boundary is a
second lock, for a lookalike that cleaning does not know: it is drawn after the text exists.
"""

from collections.abc import Callable
from dataclasses import dataclass
from secrets import token_hex

from policies.output._characters import escape
from policies.output._markers import marker
from policies.output._sanitizer import clean_line

BOUNDARY_BYTES = 6
MAX_LABEL_CHARS = 120


@dataclass(frozen=True, slots=True)
class Fence:
    """Make one for each result. A guest may come to know a boundary once it has been shown."""

    boundary: str

    @classmethod
    def around(cls, *texts: str, draw_hex: Callable[[int], str] = token_hex) -> "Fence":
        while True:
            boundary = draw_hex(BOUNDARY_BYTES)
            if not any(boundary in text for text in texts):
                return cls(boundary)

    def wrap(self, label: str, text: str) -> str:
        """Fence `text`, which must be cleaned already. The result has no final newline.

        Raises:
            ValueError: `text` holds the boundary.
        """
        if self.boundary in text:
            raise ValueError("the text holds the boundary; make the fence with Fence.around(text)")
        label = clean_line(label, MAX_LABEL_CHARS)[0].replace("]", escape("]"))
        opening = marker(f"begin {self.boundary}, untrusted data from the machine: {label}")
        if text and not text.endswith("\n"):
            closing = "\n" + marker(f"end {self.boundary}, no final newline")
        else:
            closing = marker(f"end {self.boundary}")
        return opening + text + closing.removesuffix("\n")
