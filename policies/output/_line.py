"""Cleaning for short texts that a guest chose, such as names and error messages."""

from collections.abc import Sequence

from policies.output._characters import cut_between_escapes
from policies.output._encoding import decode
from policies.output._report import Kind, Report
from policies.output._sanitizer import line_pipeline
from policies.output._secrets import NO_SECRETS, Secrets

DEFAULT_LINE_CHARS = 300

_ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"


def clean_line(
    text: str | bytes, max_chars: int = DEFAULT_LINE_CHARS, *, secrets: Sequence[str] = ()
) -> tuple[str, Report]:
    """Return `text` as one line of at most `max_chars`, ending in an ellipsis if it was cut.

    Terminal controls are escaped, not obeyed: a file named `evil\\rgood` must not read as `good`.

    Raises:
        ValueError: `max_chars` is not positive.
    """
    if max_chars < len(_ELLIPSIS):
        raise ValueError(f"max_chars must be positive, not {max_chars}")
    pipeline = line_pipeline(Secrets.of(secrets))
    # All of it is cleaned before any is cut, so that no stage is shown half of what it looks for.
    line = pipeline.feed(text if isinstance(text, str) else decode(text), final=True)
    if len(line) <= max_chars:
        return line, pipeline.report
    kept = _clean_start(line, max_chars - len(_ELLIPSIS))
    return kept + _ELLIPSIS, pipeline.report + Report({Kind.OMITTED_CHARS: len(line) - len(kept)})


def _clean_start(line: str, max_chars: int) -> str:
    """A cut can take away what made the text before it harmless, such as a joiner's neighbour."""
    while True:
        kept = cut_between_escapes(line, max_chars)
        again = line_pipeline(NO_SECRETS).feed(kept + _ELLIPSIS, final=True)
        if again == kept + _ELLIPSIS:
            return kept
        pairs = enumerate(zip(kept, again, strict=False))
        max_chars = next((index for index, (was, now) in pairs if was != now), len(kept) - 1)
