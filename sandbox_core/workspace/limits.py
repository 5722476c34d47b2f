"""How much one copy may hold."""

from dataclasses import dataclass

from sandbox_core.errors import FirecellError, limit_reached
from sandbox_core.workspace.paths import Parts, joined

MAX_COPY_BYTES = 4 * 1024**3
MAX_ENTRIES = 100_000
MAX_DEPTH = 64
# All paths of a copy are in memory at once.
MAX_TOTAL_PATH_CHARS = 16 * 1024**2
MIN_FREE_BYTES = 256 * 1024**2
_NOTHING_COPIED = "Nothing was copied."


def over_limit(what: str, outcome: str = _NOTHING_COPIED, subject: str = "source") -> FirecellError:
    return limit_reached(f"The {subject} {what}. {outcome} Copy a part of it, or use `exclude`.")


def check_size(size_bytes: int) -> None:
    if size_bytes > MAX_COPY_BYTES:
        raise over_limit(f"is over {MAX_COPY_BYTES} bytes")


@dataclass
class EntryCounter:
    """Ends a walk that would not end by itself."""

    prefix: str
    outcome: str = _NOTHING_COPIED
    subject: str = "source"
    _entries: int = 0
    _path_chars: int = 0

    def count(self, path: Parts, target: str = "") -> None:
        self._entries += 1
        self._path_chars += len(self.prefix) + len(joined(path)) + len(target)
        about = self.outcome, self.subject
        if self._entries > MAX_ENTRIES:
            raise over_limit(f"has over {MAX_ENTRIES} entries", *about)
        if len(path) > MAX_DEPTH:
            raise over_limit(f"is over {MAX_DEPTH} directories deep", *about)
        if self._path_chars > MAX_TOTAL_PATH_CHARS:
            raise over_limit(f"has over {MAX_TOTAL_PATH_CHARS} characters of paths", *about)
