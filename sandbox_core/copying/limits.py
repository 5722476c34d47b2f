"""How much one copy may hold."""

from sandbox_core.copying.names import Parts, joined
from sandbox_core.errors import FirecellError

MAX_COPY_BYTES = 4 * 1024**3
MAX_ENTRIES = 100_000
MAX_DEPTH = 64
# All paths of a copy are in memory at once.
MAX_TOTAL_PATH_CHARS = 16 * 1024**2
MIN_FREE_BYTES = 256 * 1024**2
_NOTHING_COPIED = "Nothing was copied."


def too_much(what: str, outcome: str = _NOTHING_COPIED) -> FirecellError:
    return FirecellError(
        "limit_reached", f"The source {what}. {outcome} Copy a part of it, or use `exclude`."
    )


def check_size(size_bytes: int) -> None:
    if size_bytes > MAX_COPY_BYTES:
        raise too_much(f"is over {MAX_COPY_BYTES} bytes")


class Census:
    """Ends a walk that would not end by itself."""

    def __init__(self, prefix: str, outcome: str = _NOTHING_COPIED) -> None:
        self._outcome = outcome
        self._prefix_chars = len(prefix)
        self._entries = 0
        self._path_chars = 0

    def count(self, path: Parts, target: str = "") -> None:
        self._entries += 1
        self._path_chars += self._prefix_chars + len(joined(path)) + len(target)
        if self._entries > MAX_ENTRIES:
            raise too_much(f"has over {MAX_ENTRIES} entries", self._outcome)
        if len(path) > MAX_DEPTH:
            raise too_much(f"is over {MAX_DEPTH} directories deep", self._outcome)
        if self._path_chars > MAX_TOTAL_PATH_CHARS:
            raise too_much(f"has over {MAX_TOTAL_PATH_CHARS} characters of paths", self._outcome)
