"""What the adapters share."""

from collections import deque

from policies.output import Sanitizer
from sandbox_core.api.streams import MAX_TIMEOUT_S


def sanitize(text: str | bytes) -> str:
    """A guest's text, made fit for a model as the tool `exec` does, but not cut."""
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    return Sanitizer().feed(data, final=True)


def timeout_or_longest(timeout_s: float | None) -> float:
    """A command with no timeout still ends with its machine."""
    return min(timeout_s or MAX_TIMEOUT_S, MAX_TIMEOUT_S)


class Tail:
    """The end of a stream."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._parts = deque[bytes]()
        self._kept_bytes = 0
        self.is_cut = False

    def add(self, data: bytes) -> None:
        self._parts.append(data)
        self._kept_bytes += len(data)
        self.is_cut |= self._kept_bytes > self._max_bytes
        while self._kept_bytes - len(self._parts[0]) >= self._max_bytes:
            self._kept_bytes -= len(self._parts.popleft())

    def text(self) -> str:
        return b"".join(self._parts)[-self._max_bytes :].decode(errors="replace")
