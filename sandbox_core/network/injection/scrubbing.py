"""Taking secrets out of one answer, for a server that repeats what it was sent.

An answer that holds none arrives as it was sent. One that cannot be searched is an error.
"""

import copy
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from http import HTTPStatus

import anyio.lowlevel

from policies.output import Mask
from sandbox_core.network.http import OutageError
from sandbox_core.network.injection import ranges
from sandbox_core.network.messages import (
    CONTENT_CHECKSUMS,
    Body,
    Headers,
    RequestHead,
    UpstreamResponse,
    body_of,
    read_ahead,
    tokens,
    without,
)
from sandbox_core.network.streams import CHUNK_BYTES

MAX_HELD_COMPRESSED_BYTES = 1024 * 1024

# For zlib: gzip or its own format, whichever it finds.
_EITHER_HEADER = 32 + zlib.MAX_WBITS
_OF_THE_COMPRESSED = (
    *(b"content-encoding", b"accept-ranges", b"digest", b"repr-digest", b"x-goog-hash"),
    *CONTENT_CHECKSUMS,
)
_UNREADABLE = "its answer cannot be searched for the secret"


class _FoundError(OutageError):
    pass


class Scrubber:
    def __init__(self, mask: Mask, head: RequestHead, *, decompresses: bool) -> None:
        """Unless it `decompresses`, a body is searched only as it stands. Raises DeniedError."""
        self._mask = mask
        self._decompresses = decompresses
        self._accepted = {t.partition(b";")[0] for t in tokens(head.headers, b"accept-encoding")}
        self._has_range = any(name.lower() in ranges.RANGE_HEADERS for name, _ in head.headers)
        # In any other request, a range may say where to write.
        only_reads = head.summary.method in ("GET", "POST") and not head.summary.has_body
        self._ranges = ranges.Ranges(head.headers, mask) if self._has_range and only_reads else None

    def request_headers(self, headers: Headers) -> Headers:
        if self._ranges is not None:
            headers = self._ranges.widened(headers)
        if self._decompresses:
            headers = [*without(headers, [b"accept-encoding"]), (b"Accept-Encoding", b"identity")]
        return headers

    async def response(self, response: UpstreamResponse) -> UpstreamResponse:
        """With a clean body. The caller masks its head. Raises OutageError."""
        if (body := response.body) is None:
            if not self._has_range:
                return response
            # The checksum of a short range would give its bytes away.
            headers = response.headers_for(response.length_bytes, *CONTENT_CHECKSUMS)
            return replace(response, headers=headers)
        codings = [c for c in tokens(response.headers, b"content-encoding") if c != b"identity"]
        is_compressed = self._decompresses and bool(codings)
        if self._ranges is not None and not is_compressed and self._ranges.can_cut(response):
            return await self._ranges.cut(response, body)
        is_partial = response.status == HTTPStatus.PARTIAL_CONTENT or (
            self._has_range
            and bool(response.header(b"content-range"))
            and response.status != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
        )
        is_cut = is_partial and (self._ranges or ranges.is_cut_otherwise(response))
        if self._decompresses and is_cut:
            raise OutageError(_UNREADABLE)
        if is_compressed:
            if codings not in ([b"gzip"], [b"x-gzip"], [b"deflate"]):
                raise OutageError(_UNREADABLE)
            # A stream that the client would decompress must not wait to be read ahead.
            is_stream = response.length_bytes is None and codings[0] in self._accepted
            response = (
                _decompressed(response, body) if is_stream else await self._stored(response, body)
            )
        assert response.body is not None
        return replace(response, body=self._masked(response.body))

    async def _stored(self, response: UpstreamResponse, body: Body) -> UpstreamResponse:
        """A file that is kept compressed, such as a tar.gz, must arrive so."""
        start = await read_ahead(body, MAX_HELD_COMPRESSED_BYTES)
        if len(start) > MAX_HELD_COMPRESSED_BYTES:
            # How well a secret compresses beside a guess would show in the length.
            checked = self._checked(body_of(start, body))
            return replace(response, headers=response.headers_for(None), body=checked)
        try:
            async for _ in self._checked(body_of(start)):
                await anyio.lowlevel.checkpoint()
        except _FoundError:
            return _decompressed(response, body_of(start))
        return replace(response, body=body_of(start))

    async def _checked(self, body: Body) -> Body:
        """Each compressed chunk, once all that it holds is known to be no part of a secret."""
        mask, decompressor, unsure = copy.copy(self._mask), _Decompressor(), b""
        # Each with the length of all that had been decompressed by its end.
        waiting, waiting_bytes, sure_bytes = deque[tuple[bytes, int]](), 0, 0
        async for data in body:
            for piece in decompressor.feed(data):
                unsure, shown = unsure + piece, mask.feed(piece)
                if not unsure.startswith(shown):
                    raise _FoundError("its compressed answer holds the secret")
                unsure, sure_bytes = unsure[len(shown) :], sure_bytes + len(shown)
                yield b""
            waiting.append((data, sure_bytes + len(unsure)))
            waiting_bytes += len(data)
            while waiting and waiting[0][1] < sure_bytes:
                waiting_bytes -= len(waiting[0][0])
                yield waiting.popleft()[0]
            if waiting_bytes > 2 * MAX_HELD_COMPRESSED_BYTES:
                raise OutageError(_UNREADABLE)
        decompressor.finish()
        if mask.finish() != unsure:
            raise _FoundError("its compressed answer holds the secret")
        yield b"".join(data for data, _ in waiting)

    async def _masked(self, body: Body) -> Body:
        async for data in body:
            for piece in _in_chunks(data):
                yield self._mask.feed(piece)
        yield self._mask.finish()


def _in_chunks(data: bytes) -> Iterator[bytes]:
    """What was read ahead comes all at once. Empty data stays, since it is a turn for others."""
    return (data[at : at + CHUNK_BYTES] for at in range(0, len(data) or 1, CHUNK_BYTES))


def _decompressed(response: UpstreamResponse, body: Body) -> UpstreamResponse:
    async def pieces() -> Body:
        decompressor = _Decompressor()
        async for data in body:
            for piece in decompressor.feed(data):
                yield piece
        decompressor.finish()

    return replace(response, headers=response.headers_for(None, *_OF_THE_COMPRESSED), body=pieces())


class _Decompressor:
    def __init__(self) -> None:
        self._member = zlib.decompressobj(_EITHER_HEADER)
        self._is_mid_member = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        """In pieces of bounded size, however tightly compressed. A piece can be empty."""
        # zlib copies all that is left of its input after each piece.
        for chunk in _in_chunks(data):
            yield from self._pieces_of(chunk)

    def _pieces_of(self, data: bytes) -> Iterator[bytes]:
        more = bool(data)
        while more:
            try:
                piece = self._member.decompress(data, CHUNK_BYTES)
            except zlib.error:
                raise OutageError(_UNREADABLE) from None
            self._is_mid_member = not self._member.eof
            if self._is_mid_member:
                data = self._member.unconsumed_tail
            else:
                data, self._member = self._member.unused_data, zlib.decompressobj(_EITHER_HEADER)
            more = bool(data) or (self._is_mid_member and len(piece) == CHUNK_BYTES)
            yield piece

    def finish(self) -> None:
        if self._is_mid_member:
            raise OutageError(_UNREADABLE)
