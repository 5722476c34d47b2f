"""Recognising an endpoint by its path, however a request spells that."""

import re
from urllib.parse import unquote

# Some servers decode twice, and so may a proxy in front of them.
_DECODINGS = 3


def plain_path(path: str) -> str:
    """As the most lenient server would read it. For refusing only, never for allowing."""
    for _ in range(_DECODINGS):
        path = unquote(path)
    segments: list[str] = []
    for written in re.split(r"[/\\]", path.casefold()):
        segment = re.split(r"[;?#\0]", written)[0].strip()
        if segment == "..":
            del segments[-1:]
        elif segment not in ("", "."):
            segments.append(segment)
    return "/" + "/".join(segments)
