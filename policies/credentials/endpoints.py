"""Recognising an endpoint by its path, however a request spells that."""

import posixpath
import re
from urllib.parse import unquote

from policies.network.paths import DECODINGS


def plain_path(path: str) -> str:
    """As the most lenient server would read it. For refusing only, never for allowing."""
    for _ in range(DECODINGS):
        path = unquote(path)
    written = re.split(r"[/\\]", path.casefold())
    segments = (re.split(r"[;?#\0]", each)[0].strip() for each in written)
    return posixpath.normpath("/" + "/".join(filter(None, segments)))
