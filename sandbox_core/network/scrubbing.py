"""Taking secrets out of one response, for a server that repeats what it was sent. No I/O."""

import zlib
from collections.abc import Collection, Iterator

from policies.output import Mask
from sandbox_core.network.http_heads import Headers, without
from sandbox_core.network.streams import CHUNK_BYTES

# For zlib: gzip or its own format, whichever it finds.
_EITHER_HEADER = 32 + zlib.MAX_WBITS
# These describe the body as it was packed.
_OF_THE_PACKED = (b"content-encoding", b"content-length", b"content-md5", b"content-digest")


class UnreadableError(Exception):
    """The body cannot be searched, so it is not passed on."""


class Scrubber:
    def __init__(self, secrets: Collection[str], *, unpacks: bool) -> None:
        self._mask = Mask(secrets)
        self._unpacks = unpacks
        self._packed: zlib._Decompress | None = None
        self._is_mid_member = False

    def request_headers(self, headers: Headers) -> Headers:
        """Without those by which an answer could be had in pieces, or packed."""
        if not self._unpacks:
            return headers
        plain = without(headers, (b"accept-encoding", b"range", b"if-range"))
        return [*plain, (b"Accept-Encoding", b"identity")]

    def text(self, text: bytes) -> bytes:
        return self._mask.whole(text)

    def response_headers(self, headers: Headers, *, has_body: bool) -> Headers:
        values = b",".join(value for name, value in headers if name.lower() == b"content-encoding")
        codings = [c for c in values.lower().replace(b",", b" ").split() if c != b"identity"]
        if codings and has_body and self._unpacks:
            if codings not in ([b"gzip"], [b"x-gzip"], [b"deflate"]):
                raise UnreadableError
            self._packed = zlib.decompressobj(_EITHER_HEADER)
            headers = without(headers, _OF_THE_PACKED)
        return [(self.text(name), self.text(value)) for name, value in headers]

    def feed(self, data: bytes) -> Iterator[bytes]:
        """In pieces of bounded size, however tightly it was packed. A piece can be empty."""
        if self._packed is None:
            yield self._mask.feed(data)
            return
        more = bool(data)
        while more:
            try:
                piece = self._packed.decompress(data, CHUNK_BYTES)
            except zlib.error:
                raise UnreadableError from None
            self._is_mid_member = not self._packed.eof
            if self._is_mid_member:
                data = self._packed.unconsumed_tail
            else:
                data, self._packed = self._packed.unused_data, zlib.decompressobj(_EITHER_HEADER)
            more = bool(data) or (self._is_mid_member and len(piece) == CHUNK_BYTES)
            yield self._mask.feed(piece)

    def finish(self) -> bytes:
        if self._is_mid_member:
            raise UnreadableError
        return self._mask.finish()
