"""Request paths, as rules see them. A path is matched as it was sent, and forwarded untouched."""

import posixpath
import re
from fnmatch import fnmatchcase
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
    """`*` stands for any text, slashes included. fnmatch's stars never backtrack."""
    return fnmatchcase(path, re.sub(r"[?[]", r"[\g<0>]", pattern))


def plain_path(path: str) -> str:
    """As the most lenient server would read it. For refusing only, never for allowing."""
    for _ in range(_DECODINGS):
        path = unquote(path)
    written = re.split(r"[/\\]", path.casefold())
    segments = (re.split(r"[;?#\0]", each)[0].strip() for each in written)
    return posixpath.normpath("/" + "/".join(filter(None, segments)))
