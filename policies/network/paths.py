"""Request paths, as rules see them. A path is matched as it was sent, and forwarded untouched."""

import re
from urllib.parse import unquote

# Some servers decode twice, and so may a proxy in front of them.
_DECODINGS = 3
# Servlet containers end a segment at a semicolon, and Windows drops trailing spaces.
_DOT_SEGMENT = re.compile(r"[/\\]\.\.?(?:$|[/\\;?#\x00-\x20])")


def is_ambiguous(path: str) -> bool:
    """Whether a server might resolve it to somewhere else than it seems to name."""
    if "#" in path or "\\" in path:
        return True
    for _ in range(_DECODINGS):
        path = unquote(path, encoding="latin-1")
    return _DOT_SEGMENT.search(path) is not None


def matches(pattern: str, path: str) -> bool:
    """`*` stands for any text, slashes included. Never backtracks."""
    first, *others = pattern.split("*")
    if not others:
        return path == pattern
    if not path.startswith(first):
        return False
    position = len(first)
    for part in others[:-1]:
        position = path.find(part, position)
        if position < 0:
            return False
        position += len(part)
    return path.endswith(others[-1], position)
