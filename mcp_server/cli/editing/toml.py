"""Editing TOML. No I/O."""

import re
import tomllib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import Comment, Table, Trivia

from mcp_server.cli.editing.documents import Document, Keys

_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^\\]|\\[\s\S])*?"{3,5}'
    r"|'''[\s\S]*?'{3,5}"
    r'|"(?:[^"\\\n]|\\.)*+"'
    r"|'[^'\n]*'"
    r"|(#[^\r\n]*)"
)


def load(text: str) -> Document:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def comments(text: str) -> list[str]:
    return [found[1].rstrip() for found in _STRING_OR_COMMENT.finditer(text) if found[1]]


def put(text: str, keys: Keys, value: Any) -> str:
    # At the end, where that is valid. tomlkit would put a new table between the next one and the
    # comment above that.
    with suppress(ValueError):
        if len(keys) > 1 or isinstance(value, dict):
            load(appended := _with_line_ends_of(text, lambda lf: _append(lf, keys, value)))
            return appended
    return _with_line_ends_of(text, lambda lf: _edit(lf, keys, value))


def delete(text: str, keys: Keys) -> str:
    return _with_line_ends_of(text, lambda lf: _edit(lf, keys, None))


def _with_line_ends_of(text: str, change: Callable[[str], str]) -> str:
    # tomlkit keeps the line ends that it reads, but ends new lines with LF.
    is_crlf = 0 < text.count("\r\n") == text.count("\n")
    text = text.replace("\r\n", "\n") if is_crlf else text
    try:
        text = change(text + "\n" if text and not text.endswith("\n") else text)
    except TOMLKitError as error:
        raise ValueError(str(error)) from error
    return text.replace("\n", "\r\n") if is_crlf else text


def _append(text: str, keys: Keys, table: Any) -> str:
    for key in reversed(keys):
        table = {key: table}
    return text + ("\n" if text else "") + tomlkit.dumps(table)


def _edit(text: str, keys: Keys, value: Any) -> str:
    document = tomlkit.parse(text)
    parent: Any = document
    for key in keys[:-1]:
        parent = parent[key]
    if value is None:
        del parent[keys[-1]]
    elif isinstance(old := parent.get(keys[-1]), list) and value[: len(old)] == old:
        old.extend(value[len(old) :])  # So that each item keeps its line and its comment.
    else:
        parent[keys[-1]] = value
    # Comments go with the value that they were in or beside, and must be put back.
    lost = Counter(comments(text)) - Counter(comments(document.as_string()))
    if not isinstance(parent, Table):
        return document.as_string() + "".join(f"{each}\n" for each in lost.elements())
    for each in lost.elements():
        parent.add(Comment(Trivia(comment=each)))
    return document.as_string()
