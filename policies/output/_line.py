"""Cleaning for short texts that a guest chose, such as names and error messages."""

from policies.output._characters import cut_between_escapes
from policies.output._report import Kind, Report
from policies.output._sanitizer import LINE_STAGES, decode
from policies.output._stage import Pipeline

DEFAULT_LINE_CHARS = 300

_ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"


def clean_line(text: str | bytes, max_chars: int = DEFAULT_LINE_CHARS) -> tuple[str, Report]:
    """Return `text` as one line of at most `max_chars`, ending in an ellipsis if it was cut.

    Terminal controls are escaped, not obeyed: a file named `evil\\rgood` must not read as `good`.

    Raises:
        ValueError: `max_chars` is not positive.
    """
    if max_chars < len(_ELLIPSIS):
        raise ValueError(f"max_chars must be positive, not {max_chars}")
    pipeline = Pipeline(LINE_STAGES)
    # All of it is cleaned before any is cut, so that no stage is shown half of what it looks for.
    line = pipeline.feed(text if isinstance(text, str) else decode(text), final=True)
    if len(line) <= max_chars:
        return line, pipeline.report
    kept = cut_between_escapes(line, max_chars - len(_ELLIPSIS))
    return kept + _ELLIPSIS, pipeline.report + Report({Kind.OMITTED_CHARS: len(line) - len(kept)})
