"""Overwrites known secrets in bytes, keeping every length and offset."""

import string
from collections.abc import Iterable, Mapping
from typing import Any

from policies.output._capture import Capture
from policies.output._form_filter import FormFilter
from policies.output._secret_forms import forms_of

_ALPHABET = (string.ascii_letters + string.digits + "+/=_-.%\\").encode()


class Mask:
    """For one stream at a time. It finds the forms in which a program repeats what it was given."""

    def __init__(
        self, secrets: Iterable[str], placeholders: Mapping[str, str] | None = None
    ) -> None:
        """`placeholders` has more secrets, each with a text of its length in place of stars."""
        placeholders = placeholders or {}
        texts = (form for secret in (*secrets, *placeholders) for form in forms_of(secret))
        forms = [text.encode("utf-8", "surrogatepass") for text in texts]
        # What covers each form. Where two overlap, the later one shows.
        self._covers = {form: b"*" * len(form) for form in forms}
        self._covers |= {secret.encode(): shown.encode() for secret, shown in placeholders.items()}
        self._filter = FormFilter(self._covers)
        self._alphabet = bytes(set(_ALPHABET).union(*forms))
        self.longest_bytes = max(map(len, self._covers), default=0)
        self._held = b""
        # What covers the start of `_held`, if that is the end of a secret.
        self._carried = b""

    def whole(self, data: bytes) -> bytes:
        return self._cover(data, len(data), b"")[0]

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
        shown, self._carried = self._cover(data, cut, self._carried)
        self._held = data[cut:]
        return shown

    def finish(self) -> bytes:
        shown, _ = self._cover(self._held, len(self._held), self._carried)
        self._held = self._carried = b""
        return shown

    def capture(self, capture: Capture) -> Capture:
        """A word that touches the dropped part may be the rest of a secret."""
        head, tail = capture.head, capture.tail
        if not capture.dropped_bytes:
            both = self.whole(head + tail)
            return Capture(both[: len(head)], both[len(head) :], capture.size_bytes)
        open_bytes = self._last_word_bytes(head)
        head = self.whole(head)[: len(head) - open_bytes] + b"*" * open_bytes
        tail, _ = self._cover(tail, len(tail), b"*" * self._last_word_bytes(tail[::-1]))
        return Capture(head, tail, capture.size_bytes)

    def _last_word_bytes(self, data: bytes) -> int:
        end = data[max(0, len(data) - self.longest_bytes) :]
        return len(end) - len(end.rstrip(self._alphabet))

    def _cover(self, data: bytes, cut: int, carried: bytes) -> tuple[bytes, bytes]:
        """What comes before `cut`, and the cover of any secret that reaches past it."""
        found = [(0, carried)] if carried else []
        for form in self._filter.candidates(data):
            start = data.find(form)
            while 0 <= start < cut:
                found.append((start, self._covers[form]))
                start = data.find(form, start + 1)
        if not found:
            return data[:cut], b""
        covered = bytearray(data)
        for start, cover in found:
            covered[start : start + len(cover)] = cover
        end = max(start + len(cover) for start, cover in found)
        return bytes(covered[:cut]), bytes(covered[cut:end])
