"""The streaming core: which stages run, and in what order."""

import codecs
from collections.abc import Sequence
from functools import partial

from policies.output._characters import (
    CapCombiningMarks,
    EscapeControls,
    EscapeLayout,
    ReplaceInvalid,
)
from policies.output._chat_tokens import DefuseChatTokens
from policies.output._encoding import decode
from policies.output._invisible import RemoveInvisible
from policies.output._markers import DefuseMarkers
from policies.output._remote_images import DefuseRemoteImages
from policies.output._report import Report
from policies.output._secrets import Redact, Secrets
from policies.output._stage import Pipeline, Stage
from policies.output._suspicion import FlagSuspicious
from policies.output._terminal import Terminal

# Deleting characters can join two harmless halves into something that matters. So every stage that
# deletes comes before every stage that looks for a spelling. Secrets are looked for in between,
# before an escape can change how one is spelt.
_DELETING: tuple[type[Stage], ...] = (RemoveInvisible, CapCombiningMarks)
_ESCAPING: tuple[type[Stage], ...] = (
    FlagSuspicious,
    EscapeControls,
    DefuseChatTokens,
    DefuseRemoteImages,
    DefuseMarkers,
)
_STREAM: tuple[type[Stage], ...] = (ReplaceInvalid, Terminal, *_DELETING, *_ESCAPING)
_STREAM_TESTS = [stage.leaves_alone for stage in _STREAM]

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Sanitizer:
    """Cleans one stream, in bounded memory. The result does not depend on the chunking.

    A line is held back until it ends or grows long, since later output may still overwrite it.
    """

    def __init__(self, *, secrets: Sequence[str] | Secrets = ()) -> None:
        self._decoder = _Utf8Decoder("surrogateescape")
        self._pipeline = Pipeline(
            (ReplaceInvalid, Terminal, *_DELETING, *_redacting(Secrets.of(secrets)), *_ESCAPING)
        )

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


def line_pipeline(secrets: Secrets) -> Pipeline:
    """For text that has to stay on one line. It obeys no terminal control."""
    return Pipeline((ReplaceInvalid, *_DELETING, *_redacting(secrets), EscapeLayout, *_ESCAPING))


def _redacting(secrets: Secrets) -> list[partial[Redact]]:
    return [partial(Redact, secrets=secrets)] if secrets else []


def as_clean_text(data: bytes, secrets: Secrets) -> str | None:
    """The text of `data` if it is plain that no stage would change or report it, else None."""
    text = decode(data)
    if not text:
        return text
    for leaves_alone in _STREAM_TESTS:
        if not leaves_alone(text):
            return None
    return None if secrets and any(secrets.find(text)) else text
