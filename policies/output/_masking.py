"""Overwrites known secrets in bytes, keeping every length and offset."""

import string
from collections.abc import Iterable
from typing import Any

from policies.output._capture import Capture
from policies.output._secret_forms import forms_of

_ALPHABET = (string.ascii_letters + string.digits + "+/=_-.%\\").encode()


def _forms_and_alphabet(secret: str) -> tuple[list[bytes], bytes]:
    forms = [form.encode("utf-8", "surrogatepass") for form in forms_of(secret)]
    return forms, bytes(set(_ALPHABET).union(*forms))


class Mask:
    """For one stream at a time. It finds the forms in which a program repeats what it was given."""

    def __init__(self, secrets: Iterable[str]) -> None:
        known = [_forms_and_alphabet(secret) for secret in secrets]
        self._forms = [form for forms, _ in known for form in forms]
        self._alphabet = b"".join(alphabet for _, alphabet in known)
        self._longest_bytes = max(map(len, self._forms), default=0)
        self._held = b""
        # How much of `_held` is the end of a secret that began before it.
        self._hidden_bytes = 0

    def whole(self, data: bytes) -> bytes:
        return self._cover(data, len(data), 0)[0]

    def texts(self, value: Any) -> Any:
        """`value` with each text in its dicts and lists masked."""
        if isinstance(value, str):
            return self.whole(value.encode(errors="surrogatepass")).decode(errors="surrogatepass")
        if isinstance(value, dict):
            return {name: self.texts(each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self.texts(each) for each in value)
        return value

    def feed(self, data: bytes) -> bytes:
        """The last word is held back whatever it says. Holding back only what begins like a secret
        would let whoever chooses the text learn the secret a character at a time.
        """
        data = self._held + data
        cut = len(data) - self._last_word_bytes(data)
        shown, self._hidden_bytes = self._cover(data, cut, self._hidden_bytes)
        self._held = data[cut:]
        return shown

    def finish(self) -> bytes:
        shown, _ = self._cover(self._held, len(self._held), self._hidden_bytes)
        self._held, self._hidden_bytes = b"", 0
        return shown

    def capture(self, capture: Capture) -> Capture:
        """A word that touches the dropped part may be the rest of a secret."""
        head, tail = capture.head, capture.tail
        if not capture.dropped_bytes:
            both = self.whole(head + tail)
            return Capture(both[: len(head)], both[len(head) :], capture.size_bytes)
        open_bytes = self._last_word_bytes(head)
        head = self.whole(head)[: len(head) - open_bytes] + b"*" * open_bytes
        tail, _ = self._cover(tail, len(tail), self._last_word_bytes(tail[::-1]))
        return Capture(head, tail, capture.size_bytes)

    def _last_word_bytes(self, data: bytes) -> int:
        end = data[max(0, len(data) - self._longest_bytes) :]
        return len(end) - len(end.rstrip(self._alphabet))

    def _cover(self, data: bytes, cut: int, hidden_bytes: int) -> tuple[bytes, int]:
        """What comes before `cut`, and how far past it a secret reaches."""
        spans = [(0, hidden_bytes)] if hidden_bytes else []
        for form in self._forms:
            start = data.find(form)
            while 0 <= start < cut:
                spans.append((start, start + len(form)))
                start = data.find(form, start + 1)
        if not spans:
            return data[:cut], 0
        covered = bytearray(data)
        for start, end in spans:
            covered[start:end] = b"*" * (end - start)
        return bytes(covered[:cut]), max(0, max(end for _, end in spans) - cut)
