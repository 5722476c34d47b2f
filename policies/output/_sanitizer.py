"""The streaming core: which stages run, and in what order."""

import codecs

from policies.output._characters import (
    CapCombiningMarks,
    EscapeControls,
    EscapeLayout,
    ReplaceInvalid,
)
from policies.output._markers import DefuseMarkers
from policies.output._report import Report
from policies.output._stage import Pipeline, Stage
from policies.output._terminal import Terminal

# Deleting characters can join two harmless halves into something that matters. So every stage that
# deletes comes before every stage that looks for a spelling.
_TEXT_STAGES: tuple[type[Stage], ...] = (EscapeControls, CapCombiningMarks, DefuseMarkers)

STREAM_STAGES: tuple[type[Stage], ...] = (ReplaceInvalid, Terminal, *_TEXT_STAGES)
LINE_STAGES: tuple[type[Stage], ...] = (ReplaceInvalid, EscapeLayout, *_TEXT_STAGES)

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Sanitizer:
    """Cleans one stream, in bounded memory. The result does not depend on the chunking.

    A line is held back until it ends or grows long, since later output may still overwrite it.
    """

    def __init__(self) -> None:
        self._decoder = _Utf8Decoder("surrogateescape")
        self._pipeline = Pipeline(STREAM_STAGES)

    def feed(self, data: bytes) -> str:
        """Return the text that `data` settles."""
        return self._pipeline.feed(self._decoder.decode(data), final=False)

    def finish(self) -> str:
        """End the stream, and return what was held back."""
        return self._pipeline.feed(self._decoder.decode(b"", final=True), final=True)

    @property
    def report(self) -> Report:
        """What has been changed so far."""
        return self._pipeline.report


def decode(data: bytes) -> str:
    """Decode so that `encode` gives the same bytes back. The result is not yet safe to show."""
    return data.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def as_clean_text(data: bytes) -> str | None:
    """The text of `data` if it is plain that no stage would change it, else None."""
    text = decode(data)
    for stage in STREAM_STAGES:
        if not stage.leaves_alone(text):
            return None
    return text
