"""Replaces one piece of a file, given as it was shown or as it is."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from itertools import islice

from policies.output._characters import ESCAPE, decode, encode, unescape
from policies.output._file_view import BOM, CRLF, EscapedText, find_hazards
from policies.output._report import Finding
from policies.output._search import occurrences
from policies.output._secrets import REDACTED

# Each costs microseconds, and a guest can fill a file with millions.
MAX_ESCAPED_CHARS = 250_000
MAX_COUNTED_MATCHES = 10_000
MAX_LISTED_MATCHES = 5

_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_SPACE = dict.fromkeys(map(ord, " \t\r\n\xa0"))


class EditError(Exception):
    """The edit cannot be made. The message gives the remedy, and never quotes the file."""


def apply_edit(content: bytes, old: str, new: str) -> bytes:
    """Return `content` with the one place that `old` matches replaced, and all else as it was.

    The time is linear, but a hostile file can make it seconds, so keep this off an event loop.

    Raises:
        EditError: `old` does not name exactly one place, or `new` cannot be written faithfully.
    """
    bom = BOM if content.startswith(BOM) else b""
    if bom and old.startswith(decode(BOM)) and content.startswith(_bytes_of(old)):
        old, new = old[1:], new.removeprefix(decode(BOM))
    if not old:
        raise EditError("`old` is empty. Give the text to replace, or write the whole file.")
    source = decode(content[len(bom) :])
    shown = EscapedText(source, _limited(find_hazards(source)))
    # A page never shows a raw CR, so a caller who sends one is spelling out the line ends.
    exact_ends = "\r" in old or "\r" in new

    for view, wanted, replacement in _readings(shown, old, new):
        if starts := _matches(view, wanted):
            if len(starts) > 1:
                raise EditError(_several(view, starts))
            start, end = starts[0], starts[0] + len(wanted)
            written = _bytes_of(_as_source(replacement, view, start, end, exact_ends=exact_ends))
            before, after = source[: view.index_at(start)], source[view.index_at(end) :]
            return bom + encode(before) + written + encode(after)
    if old == new and old in shown.text:
        return content  # It splits an escape, which does no harm when nothing changes.
    raise EditError(_no_match(shown, old))


def _limited(findings: Iterator[Finding]) -> Iterator[Finding]:
    escaped_chars = 0
    for finding in findings:
        escaped_chars += finding.end - finding.start
        if escaped_chars > MAX_ESCAPED_CHARS:
            raise EditError(
                f"The file is not text: over {MAX_ESCAPED_CHARS} of its characters would be shown "
                "as escapes. Change it with a command instead."
            )
        yield finding


def _readings(shown: EscapedText, old: str, new: str) -> Iterator[tuple[EscapedText, str, str]]:
    """What `old` and `new` may mean, the likeliest first. The first that matches is taken."""
    yield shown, old, new
    plain = EscapedText(shown.source, (), join_crlf="\r" not in old)
    yield plain, old, new
    # A page that starts inside a line lacks context, and may escape what the whole file would not.
    if real := {found: char for found in ESCAPE.findall(old) if _hides(char := unescape(found))}:
        old, new = (ESCAPE.sub(lambda at: real.get(at[0], at[0]), text) for text in (old, new))
        yield plain, old, new


def _hides(char: str) -> bool:
    """Whether a page might escape `char`."""
    return char in "<[" or any(find_hazards(char))


def _matches(view: EscapedText, wanted: str) -> list[int]:
    whole = (
        start
        for start in occurrences(view.text, wanted)
        if view.is_boundary(start) and view.is_boundary(start + len(wanted))
    )
    return list(islice(whole, MAX_COUNTED_MATCHES + 1))


def _as_source(new: str, view: EscapedText, start: int, end: int, *, exact_ends: bool) -> str:
    """`new` in the file's own spelling, learnt from the match between `start` and `end`.

    One escape can stand for a real character here and for its own six characters there. So a line
    that `new` repeats is copied from the file, and only the other lines are translated.
    """
    spans = [line.span() for line in _LINE.finditer(view.text, start, end)]
    new_lines = _LINE.findall(new)
    copies = _copies([view.text[first:last] for first, last in spans], new_lines)
    pairs = list(zip(new_lines, copies, strict=True))

    copied = set(copies)
    changed_old = [span for index, span in enumerate(spans) if index not in copied]
    changed_new = "".join(line for line, copy in pairs if copy is None)
    meanings = _meanings(view, (start, end), changed_old, changed_new)
    old_ends = [_line_end_at(view.source, view.index_at(first)) for first, _ in spans]

    written = []
    for (line, copy), origin in zip(pairs, _origins(copies, len(spans)), strict=True):
        body = line.removesuffix("\n")
        if copy is None:
            written.append(ESCAPE.sub(lambda found: next(meanings[found[0]]), body))
        else:
            first, _ = spans[copy]
            written.append(view.source_of(first, first + len(body)))
        if body != line:
            written.append("\n" if exact_ends else old_ends[origin])
    return "".join(written)


def _copies(old: list[str], new: list[str]) -> list[int | None]:
    """For each line of `new`, which line of `old` it repeats, if any.

    Lines that look alike can differ in their bytes, so those that stayed in place are paired first.
    """
    copies: list[int | None] = [None] * len(new)
    shared, growth = min(len(old), len(new)), len(new) - len(old)
    head = next((at for at in range(shared) if old[at] != new[at]), shared)
    copies[:head] = range(head)
    for at in reversed(range(len(old) - shared + head, len(old))):
        if old[at] == new[at + growth]:
            copies[at + growth] = at
        elif growth:
            break

    taken = set(copies)
    spare: defaultdict[str, deque[int]] = defaultdict(deque)
    for at, line in enumerate(old):
        if at not in taken:
            spare[line].append(at)
    return [
        spare[line].popleft() if copy is None and spare.get(line) else copy
        for line, copy in zip(new, copies, strict=True)
    ]


def _origins(copies: list[int | None], old_count: int) -> Iterator[int]:
    """For each new line, the old one that it repeats, replaces or, failing that, follows."""
    copied, last = set(copies), -1
    for copy in copies:
        if copy is not None:
            last = copy
        elif last + 1 < old_count and last + 1 not in copied:
            last += 1
        yield max(last, 0)


def _meanings(
    view: EscapedText, match: tuple[int, int], changed_old: list[tuple[int, int]], changed_new: str
) -> dict[str, Iterator[str]]:
    """For each escape in the changed lines of `new`, what to write for its occurrences in turn."""
    in_match, in_changed = _escapes_in(view, [match]), _escapes_in(view, changed_old)
    meanings = {}
    for spelling, count in Counter(ESCAPE.findall(changed_new)).items():
        sources = in_changed.get(spelling) or in_match.get(spelling) or [spelling]
        if len(set(sources)) == 1:
            sources = sources[:1] * count
        elif len(sources) != count:
            raise EditError(
                "An escape in `old` stands both for a hidden character and for its own literal "
                "text, and it is unclear which `new` means. Edit each of them separately."
            )
        meanings[spelling] = iter(sources)
    return meanings


def _escapes_in(view: EscapedText, spans: list[tuple[int, int]]) -> dict[str, list[str]]:
    sources = defaultdict(list)
    for span in spans:
        for found in ESCAPE.finditer(view.text, *span):
            sources[found[0]].append(view.source_of(*found.span()))
    return sources


def _line_end_at(source: str, index: int) -> str:
    """That of the line at `index`, or of the one before if it is the last and has none."""
    newline = source.find("\n", index)
    end = newline + 1 or source.rfind("\n") + 1
    return CRLF if source.endswith(CRLF, 0, end) else "\n"


def _bytes_of(text: str) -> bytes:
    try:
        return encode(text)
    except UnicodeEncodeError:
        raise EditError("The edit holds half of a surrogate pair. Send valid Unicode.") from None


def _several(view: EscapedText, starts: list[int]) -> str:
    count = f"over {MAX_COUNTED_MATCHES}" if len(starts) > MAX_COUNTED_MATCHES else len(starts)
    lines = [str(view.text.count("\n", 0, start) + 1) for start in starts[:MAX_LISTED_MATCHES]]
    first = "the first " if len(starts) > MAX_LISTED_MATCHES else ""
    return (
        f"`old` matches {count} places, {first}at lines {', '.join(lines)}. "
        "Add text from around the one that you mean."
    )


def _no_match(shown: EscapedText, old: str) -> str:
    if old in shown.text:
        return "`old` starts or ends inside an escape. Take in all of the escape, or none of it."
    if REDACTED in old:
        return "`old` matches nothing: it holds a redacted secret. Edit the text on either side."
    squeezed = old.translate(_SPACE)
    if squeezed and any(squeezed in text.translate(_SPACE) for text in (shown.text, shown.source)):
        return (
            "`old` matches nothing, but would if whitespace were ignored. Read the file again, and "
            "copy its tabs, spaces and line breaks exactly."
        )
    return "`old` matches nothing. Read the file again, and copy the text exactly as it is shown."
