"""Editing JSON that may have comments and trailing commas. No I/O.

An edit is a splice, so the bytes around it stay as they are. Comments and trailing commas are
first overwritten with spaces, which leaves plain JSON with the same offsets, and `json` does all
of the parsing.
"""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from mcp_server.cli.install.documents import Document, Keys

# An unclosed string or comment matches to its end, so that no text is scanned twice.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_STRING_OR_COMMENT = re.compile(rf"{_STRING}|(//[^\r\n]*|/\*[\s\S]*?(?:\*/|\Z))")
_STRING_OR_TRAILING_COMMA = re.compile(rf"{_STRING}|[\[{{,]\s*+,|(,)(?=\s*+[\]}}])")
_PUNCTUATION = re.compile(r"[\s:,]*")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class _Member:
    key: str
    start: int
    value_start: int
    end: int


def load(text: str) -> Document:
    plain = _plain(text)
    try:
        document = json.loads(plain) if plain.strip() else {}
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(document, dict):
        raise ValueError("it is not a JSON object")
    return document


def comments(text: str) -> list[str]:
    return [found[1] for found in _STRING_OR_COMMENT.finditer(text) if found[1]]


def put(text: str, keys: Keys, value: Any) -> str:
    newline = _newline(text)
    if not _plain(text).strip():
        gap = newline if text and not text.endswith("\n") else ""
        text += gap + "{}" + newline
    members, closing = _parent(text, keys)
    step = found[1] if (found := re.search(r'^([ \t]+)"', _plain(text), re.MULTILINE)) else "  "

    def render(indent: str) -> str:
        return json.dumps(value, indent=step, ensure_ascii=False).replace("\n", newline + indent)

    if old := _last(members, keys[-1]):
        kept = _comments_between(text, old.value_start, old.end)
        return text[: old.value_start] + kept + render(_indent(text, old.start)) + text[old.end :]

    outer = _indent(text, closing)
    indent = (members and _indent(text, members[-1].start)) or outer + step
    added = f"{newline}{indent}{json.dumps(keys[-1])}: {render(indent)}"
    # After any comment on the last member's line, which is about that member.
    at = len(text[:closing].rstrip())
    if "\n" not in text[at:closing]:
        tail = newline + outer + text[at:]
    else:
        at = closing - len(text[at:closing].lstrip(" \t"))
        tail = text[at:]
    if not members:
        return text[:at] + added + tail
    end = members[-1].end
    if _comma_after(text, end) is not None:
        return text[:at] + added + "," + tail
    return text[:end] + "," + text[end:at] + added + tail


def delete(text: str, keys: Keys) -> str:
    members, _ = _parent(text, keys)
    if (old := _last(members, keys[-1])) is None:
        return text
    start, end = old.start, old.end
    if (comma := _comma_after(text, end)) is not None:
        text = text[:comma] + text[comma + 1 :]
    elif len(members) > 1 and (comma := _comma_after(text, members[-2].end)) is not None:
        text, start, end = text[:comma] + text[comma + 1 :], start - 1, end - 1
    head, kept, tail = text[:start], _comments_between(text, start, end), text[end:]
    if not kept and tail.startswith(("\r\n", "\n")) and head.rstrip(" \t").endswith("\n"):
        head, tail = head.rstrip(" \t"), tail.partition("\n")[2]
    # Again, in case the key was there twice.
    return delete(head + kept + tail, keys)


def _blank(found: re.Match[str]) -> str:
    # An unclosed comment is left for the parser to refuse.
    if found[1] is None or (found[1].startswith("/*") and not found[1][2:].endswith("*/")):
        return found[0]
    return re.sub(r"[^\n]", " ", found[0])


@lru_cache(maxsize=2)  # Claude Code's file can be megabytes.
def _plain(text: str) -> str:
    return _STRING_OR_TRAILING_COMMA.sub(_blank, _STRING_OR_COMMENT.sub(_blank, text))


def _parent(text: str, keys: Keys) -> tuple[list[_Member], int]:
    """The members of the object that holds the last key, and the offset of its closing brace."""
    plain = _plain(text)
    members, closing = _object_at(plain, plain.index("{"))
    for key in keys[:-1]:
        member = _last(members, key)
        assert member is not None
        members, closing = _object_at(plain, member.value_start)
    return members, closing


def _object_at(plain: str, opening: int) -> tuple[list[_Member], int]:
    members, end = [], opening + 1
    while plain[start := _next_token(plain, end)] != "}":
        key, end = _DECODER.raw_decode(plain, start)
        value_start = _next_token(plain, end)
        _, end = _DECODER.raw_decode(plain, value_start)
        members.append(_Member(key, start, value_start, end))
    return members, start


def _next_token(plain: str, offset: int) -> int:
    found = _PUNCTUATION.match(plain, offset)
    assert found is not None
    return found.end()


def _last(members: list[_Member], key: str) -> _Member | None:
    # Of two with the same key, it is the last that a client reads.
    return next((member for member in reversed(members) if member.key == key), None)


def _comma_after(text: str, offset: int) -> int | None:
    rest = _STRING_OR_COMMENT.sub(_blank, text[offset:]).lstrip()
    return len(text) - len(rest) if rest.startswith(",") else None


def _comments_between(text: str, start: int, end: int) -> str:
    line_end = _newline(text) + _indent(text, start)
    return "".join(comment + line_end for comment in comments(text[start:end]))


def _indent(text: str, offset: int) -> str:
    line = text[text.rfind("\n", 0, offset) + 1 : offset]
    return line.removesuffix(line.lstrip(" \t"))


def _newline(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"
