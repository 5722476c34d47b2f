"""Adding to `egress.allow` in the text of a policy, and changing nothing else. No I/O."""

import codecs
import json
import tomllib
from collections.abc import Sequence

import tomlkit
from tomlkit.exceptions import TOMLKitError

_BOM = "\ufeff"


def with_allowed(content: bytes, present: Sequence[str], added: Sequence[str]) -> bytes | None:
    """`content` is a valid policy whose ceiling is `present`. None if it cannot be edited."""
    # Each of these codecs leaves a byte order mark in the text, and so writes it back.
    by_mark = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
    encoding = by_mark.get(content[:2], "utf-8")
    marked = content.decode(encoding)
    text = marked.lstrip(_BOM)
    mark = _BOM * (len(marked) - len(text))
    # tomlkit keeps the line ends that it reads, but ends new lines with LF.
    is_crlf = 0 < text.count("\r\n") == text.count("\n")
    try:
        text = _edit(text.replace("\r\n", "\n") if is_crlf else text, present, added)
    except TOMLKitError:
        return None
    return (mark + (text.replace("\n", "\r\n") if is_crlf else text)).encode(encoding)


def _edit(text: str, present: Sequence[str], added: Sequence[str]) -> str:
    if text and not text.endswith("\n"):
        text += "\n"
    document = tomlkit.parse(text)
    egress = document.get("egress")
    if egress is not None and "allow" in egress:
        for entry in added:
            egress["allow"].append(entry)
        return document.as_string()
    # Lists replace, so a new one must repeat what was inherited.
    entries = [*present, *added]
    gap = "\n" if text else ""
    appended = f"{text}{gap}[egress]\nallow = {json.dumps(entries)}\n"
    try:
        # Also right after [[egress.rules]] alone, where tomlkit would repeat a comment.
        tomllib.loads(appended)
    except tomllib.TOMLDecodeError:
        document["egress"]["allow"] = entries
        return document.as_string()
    return appended
