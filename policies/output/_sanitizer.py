"""The streaming core: which stages run, and in what order. Every stage keeps these rules:

- Its output and its counts do not depend on how the input was split into chunks.
- Its time is linear, and what it holds back has a named limit.
- It changes nothing in the pipeline's own output.
- It holds nothing back and remembers nothing past a newline. Paging cleans each line by itself,
  which is what lets it start at any line of a large stream.
"""

import codecs
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from policies.output import _characters, _chat_tokens, _invisible, _markers, _remote_images
from policies.output._report import Counts, Kind, Report
from policies.output._scanning import Scan, Scanner
from policies.output._secrets import NO_SECRETS, Secrets
from policies.output._suspicion import MAX_PHRASE_CHARS, find_suspicious
from policies.output._terminal import Terminal, has_controls

DEFAULT_LINE_CHARS = 300

_LAYOUT = Scan(partial(_characters.find_controls, pattern=re.compile(r"[\t\n]")))
# Deleting characters can join two harmless halves into something that matters, such as a marker. So
# every stage that deletes comes before every stage that looks for a spelling. Secrets are looked
# for in between, before an escape can change how one is spelt.
_DELETING = (
    Scan(_invisible.find_invisible, _invisible.REACH_CHARS),
    Scan(_characters.find_excess_marks, _characters.MAX_COMBINING_RUN_CHARS),
)
_ESCAPING = (
    Scan(find_suspicious, MAX_PHRASE_CHARS),
    Scan(_characters.find_controls),
    Scan(_chat_tokens.find_chat_tokens, _chat_tokens.REACH_CHARS),
    Scan(_remote_images.find_remote_images, _remote_images.REACH_CHARS),
    Scan(_markers.find_forged_markers, _markers.REACH_CHARS),
)
# No stage removes or escapes these: tab, newline, and printable ASCII but for `<` and `[`.
_PLAIN = re.compile(r"[\t\n -;=-Z\\-~]*+")

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"


def _redacting(secrets: Secrets) -> list[Scan]:
    return [Scan(secrets.find, secrets.reach_bytes)] if secrets else []


def _replace_invalid(text: str, counts: Counts) -> str:
    """Not a `Scan`, since binary output has a finding every few bytes, and this is far quicker."""
    text, count = _characters.SURROGATE.subn("\N{REPLACEMENT CHARACTER}", text)
    counts[Kind.INVALID_BYTES] += count
    return text


class Sanitizer:
    """Cleans one stream, in bounded memory. The result does not depend on the chunking.

    A line is held back until it ends or grows long, since later output may still overwrite it.
    """

    def __init__(self, *, secrets: Sequence[str] | Secrets = ()) -> None:
        self._decoder = _Utf8Decoder("surrogateescape")
        self._counts: Counts = defaultdict(int)
        scans = (*_DELETING, *_redacting(Secrets.of(secrets)), *_ESCAPING)
        self._stages: list[Scanner | Terminal] = [
            Terminal(self._counts),
            *(Scanner(scan, self._counts) for scan in scans),
        ]

    def feed(self, data: bytes, *, final: bool = False) -> str:
        """Return the text that `data` settles; with `final`, all that is left."""
        text = _replace_invalid(self._decoder.decode(data, final), self._counts)
        for stage in self._stages:
            text = stage.feed(text, final=final)
        return text

    def finish(self) -> str:
        return self.feed(b"", final=True)

    @property
    def report(self) -> Report:
        """What has been changed so far."""
        return Report(self._counts)


def is_clean(text: str, secrets: Secrets) -> bool:
    """Whether no stage would change or report `text`. Much quicker than running them."""
    if _PLAIN.fullmatch(text):
        return not (any(find_suspicious(text)) or (secrets and any(secrets.find(text))))
    if has_controls(text) or (not text.isascii() and _characters.SURROGATE.search(text)):
        return False
    # ASCII has nothing that is to be deleted.
    for scan in _ESCAPING if text.isascii() else (*_DELETING, *_ESCAPING):
        for _ in scan.find(text):
            return False
    return not (secrets and any(secrets.find(text)))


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
    text = text if isinstance(text, str) else _characters.decode(text)
    # All of it is cleaned before any is cut, so that no stage is shown half of what it looks for.
    line, report = _as_one_line(text, Secrets.of(secrets))
    if len(line) <= max_chars:
        return line, report
    kept = _clean_start(line, max_chars - len(_ELLIPSIS))
    return kept + _ELLIPSIS, report + Report({Kind.OMITTED_CHARS: len(line) - len(kept)})


def _as_one_line(text: str, secrets: Secrets) -> tuple[str, Report]:
    counts: Counts = defaultdict(int)
    text = _replace_invalid(text, counts)
    for scan in (*_DELETING, *_redacting(secrets), _LAYOUT, *_ESCAPING):
        text = Scanner(scan, counts).feed(text, final=True)
    return text, Report(counts)


def _clean_start(line: str, max_chars: int) -> str:
    """A cut can take away what made the text before it harmless, such as a joiner's neighbour."""
    while True:
        kept = _characters.cut_between_escapes(line, max_chars)
        again, _ = _as_one_line(kept + _ELLIPSIS, NO_SECRETS)
        if again == kept + _ELLIPSIS:
            return kept
        pairs = enumerate(zip(kept, again, strict=False))
        max_chars = next((index for index, (was, now) in pairs if was != now), len(kept) - 1)
