"""Editing JSON that may have comments and trailing commas. No I/O.

In brackets, such a text is JavaScript, so tree-sitter can say where each part of it lies. An edit
is a splice, which leaves the bytes around it as they are.
"""

import json
import re
from typing import Any

import tree_sitter_javascript
from tree_sitter import Language, Node, Parser, Query, QueryCursor

from mcp_server.cli.editing.documents import Document, Keys

_LANGUAGE = Language(tree_sitter_javascript.language())
_COMMENTS = Query(_LANGUAGE, "(comment) @found")
_CLOSERS = Query(_LANGUAGE, '["}" "]"] @found')


def load(text: str) -> Document:
    source, root = _parse(text)
    ours = len(source) - 1
    commas = (_trailing_comma(each) for each in _find(_CLOSERS, root) if each.start_byte != ours)
    for node in (*_find(_COMMENTS, root), *filter(None, commas)):
        # With spaces, so that an error keeps its line.
        source[node.start_byte : node.end_byte] = re.sub(rb"[^\n]", b" ", node.text or b"")
    plain = _unwrap(source)
    try:
        document = json.loads(plain) if plain.strip() else {}
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(document, dict):
        raise ValueError("it is not a JSON object")
    return document


def comments(text: str) -> list[str]:
    return _comments_in(_parse(text)[1])


def put(text: str, keys: Keys, value: Any) -> str:
    newline = "\r\n" if "\r\n" in text else "\n"
    source, root = _parse(text)
    if (parent := _parent(root, keys)) is None:
        gap = newline if text and not text.endswith("\n") else ""
        return put(text + gap + "{}" + newline, keys, value)
    step = found[1] if (found := re.search(r'^([ \t]+)"', text, re.MULTILINE)) else "  "
    written = json.dumps(value, indent=step, ensure_ascii=False)
    if pair := _member(parent, keys[-1]):
        old = pair.children[-1]
        line_end = newline + _indent(source, pair)
        written = line_end.join([*_comments_in(old), *written.split("\n")])
        source[old.start_byte : old.end_byte] = written.encode()
        return _unwrap(source)
    *_, before, closer = parent.children
    pairs, comma = _pairs(parent), "," if _trailing_comma(closer) else ""
    outer = _indent(source, closer)
    if before.end_point.row == closer.start_point.row:
        source[closer.start_byte : closer.start_byte] = (newline + outer).encode()
    # After any comment on the last member's line, which is about that member.
    indent = (pairs and _indent(source, pairs[-1])) or outer + step
    written = f"\n{json.dumps(keys[-1])}: {written}{comma}"
    source[before.end_byte : before.end_byte] = written.replace("\n", newline + indent).encode()
    if pairs and not comma:
        source.insert(pairs[-1].end_byte, ord(","))
    return _unwrap(source)


def delete(text: str, keys: Keys) -> str:
    source, root = _parse(text)
    if (parent := _parent(root, keys)) is None or (pair := _member(parent, keys[-1])) is None:
        return text
    commas = [each.start_byte for each in parent.children if each.type == ","]
    kept = "".join(comment + ("\r\n" if "\r\n" in text else "\n") for comment in _comments_in(pair))
    start, end = pair.start_byte, pair.end_byte
    if commas:
        comma = next((at for at in commas if at >= end), commas[-1])
        del source[comma]
        start, end = (start - 1, end - 1) if comma < start else (start, end)
    if not kept and source[end] in b"\r\n":  # Its line goes too.
        start = len(re.sub(rb"\r?\n[ \t]*\Z", b"", source[:start]))
    source[start:end] = kept.encode()
    return delete(_unwrap(source), keys)  # Again, in case the key was there twice.


def _parse(text: str) -> tuple[bytearray, Node]:
    source = f"[{text}\n]".encode()
    return bytearray(source), Parser(_LANGUAGE).parse(source).root_node


def _unwrap(source: bytearray) -> str:
    return source[1:-2].decode()


def _find(query: Query, node: Node) -> list[Node]:
    return sorted(QueryCursor(query).captures(node).get("found", []), key=lambda n: n.start_byte)


def _comments_in(node: Node) -> list[str]:
    return [(each.text or b"").decode() for each in _find(_COMMENTS, node)]


def _trailing_comma(closer: Node) -> Node | None:
    comma = _previous(closer)
    member = comma and _previous(comma)
    return comma if comma and comma.type == "," and member and member.is_named else None


def _previous(node: Node) -> Node | None:
    found = node.prev_sibling
    while found and found.type == "comment":
        found = found.prev_sibling
    return found


def _parent(root: Node, keys: Keys) -> Node | None:
    """The object that holds the last key. None if the text has no object yet."""
    in_brackets = root.children[0].children[0].children
    found = next((each for each in in_brackets if each.type == "object"), None)
    for key in keys[:-1]:
        pair = found and _member(found, key)
        found = pair and pair.children[-1]
    return found


def _pairs(parent: Node) -> list[Node]:
    return [each for each in parent.children if each.type == "pair"]


def _member(parent: Node, key: str) -> Node | None:
    # Of two with the same key, it is the last that a client reads.
    pairs = reversed(_pairs(parent))
    return next((each for each in pairs if json.loads(each.children[0].text or b"") == key), None)


def _indent(source: bytearray, node: Node) -> str:
    line = source[node.start_byte - node.start_point.column : node.start_byte]
    return line.removesuffix(line.lstrip(b" \t")).decode()
