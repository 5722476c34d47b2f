"""Makes what a guest prints fit for a model to read. Pure: nothing here does I/O.

There are two layers.

The core (`Sanitizer`) is a streaming pipeline of stages. It removes or escapes, and says nothing
of its own, so cleaning twice changes nothing. Its last stage defuses any text that looks like
one of our markers.

The paging layer (`show`, `show_streams`) runs the core on parts of a stream, fits them to a
budget, and adds markers where it left something out. It adds them after the core has run, so
whatever begins with `[firecell:` in a page was written by the host.

This bounds size and removes terminal controls. It does not stop an instruction written in plain
language from steering a model.
"""

from policies.output._capture import Capture
from policies.output._line import clean_line
from policies.output._paging import MIN_BUDGET_CHARS, Gap, Page, show, show_streams
from policies.output._report import Report
from policies.output._sanitizer import Sanitizer

__all__ = [
    "MIN_BUDGET_CHARS",
    "Capture",
    "Gap",
    "Page",
    "Report",
    "Sanitizer",
    "clean_line",
    "show",
    "show_streams",
]
