"""Makes what a guest prints fit for a model to read. Pure: nothing here does I/O.

There are two layers.

The core (`Sanitizer`) is a streaming pipeline of stages. It removes, escapes or redacts, and adds
no note of its own, so cleaning twice changes nothing. Its last stage defuses any text that looks
like one of our markers.

The paging layer (`show_streams`) runs the core on parts of a stream, fits them to a budget, and
adds markers where it left something out. It adds them after the core has run, so whatever begins
with `[firecell:` in a page was written by the host.

Files (`show_file`, `apply_edit`) are searched for the same things, but there all is escaped and
nothing removed, so that an edit can find its way back to the bytes. `fenced` marks any of this text
as untrusted.

This closes hidden channels and bounds size. It does not stop an instruction written in plain
language from steering a model.
"""

from policies.output._capture import Capture
from policies.output._edits import EditError, apply_edit
from policies.output._fence import fenced
from policies.output._file_pages import show_file
from policies.output._masking import Mask
from policies.output._paging import MIN_BUDGET_CHARS, Page, PageGap, show_streams, show_text
from policies.output._pictures import image_type, looks_like_image
from policies.output._report import Report
from policies.output._sanitizer import Sanitizer, clean_line
from policies.output._screen import last_screen
from policies.output._secret_forms import MIN_PIECE_CHARS as MIN_SECRET_CHARS
from policies.output._secrets import REDACTED

__all__ = [
    "MIN_BUDGET_CHARS",
    "MIN_SECRET_CHARS",
    "REDACTED",
    "Capture",
    "EditError",
    "Mask",
    "Page",
    "PageGap",
    "Report",
    "Sanitizer",
    "apply_edit",
    "clean_line",
    "fenced",
    "image_type",
    "last_screen",
    "looks_like_image",
    "show_file",
    "show_streams",
    "show_text",
]
