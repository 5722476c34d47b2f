"""Taking secrets out of the messages of gRPC, and of gRPC-Web and Connect, which frame them alike.

Each has a byte of flags and four of length before it, and may be compressed by itself. Searched as
a plain body, a compressed one would hide a secret, and the end of each would be held back until
the next came, for which the server may be waiting on the client.
"""

import zlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from http import HTTPStatus

import anyio.lowlevel

from policies.output import Mask
from sandbox_core.network.http import OutageError
from sandbox_core.network.messages import (
    Body,
    BodyReader,
    Headers,
    UpstreamResponse,
    body_of,
    tokens,
)
from sandbox_core.network.streams import CHUNK_BYTES

# What gRPC's own clients take, unless they are told otherwise.
MAX_DECOMPRESSED_BYTES = 4 * 1024 * 1024

_FRAMED = (b"application/grpc", b"application/grpc-web", b"application/connect")
_ACCEPTED = (b"grpc-accept-encoding", b"connect-accept-encoding")
_CODINGS = (b"grpc-encoding", b"connect-content-encoding")
_COMPRESSED = 0x01
# The others mark the last message, in Connect and in gRPC-Web.
_KNOWN_FLAGS = _COMPRESSED | 0x02 | 0x80
_UNREADABLE = "its gRPC messages cannot be searched for the secret"


def request_headers(headers: Headers) -> Headers:
    return [(name, b"identity" if name.lower() in _ACCEPTED else text) for name, text in headers]


async def scrubbed(
    mask: Mask,
    otherwise: Callable[[UpstreamResponse], Awaitable[UpstreamResponse]],
    response: UpstreamResponse,
) -> UpstreamResponse:
    """With a clean body, by `otherwise` if it holds no such messages. Raises OutageError."""
    if response.body is None:
        return await otherwise(response)
    kind = response.header(b"content-type").lower().partition(b";")[0].partition(b"+")[0]
    if (
        kind.strip() in _FRAMED
        and response.status == HTTPStatus.OK
        and not response.header(b"content-range")
        and not _is_coded(response, b"content-encoding")
    ):
        is_stream = response.length_bytes is None
        body = _masked(mask, BodyReader(response.body), is_stream=is_stream)
        return replace(response, headers=response.headers_for(None), body=body)
    if any(_is_coded(response, name) for name in _CODINGS):
        raise OutageError(_UNREADABLE)
    return await otherwise(response)


def _is_coded(response: UpstreamResponse, name: bytes) -> bool:
    return any(coding != b"identity" for coding in tokens(response.headers, name))


async def _masked(mask: Mask, reader: BodyReader, *, is_stream: bool) -> Body:
    try:
        while await reader.has_more():
            prefix = await reader.exactly(5)
            flags, size_bytes = prefix[0], int.from_bytes(prefix[1:])
            if flags & ~_KNOWN_FLAGS:
                raise OutageError(_UNREADABLE)
            source = reader
            if flags & _COMPRESSED:
                message = await _decompressed(reader.pieces(size_bytes))
                source, size_bytes = BodyReader(body_of(message)), len(message)
            # In an answer that only passes for gRPC, the length may be the start of a secret.
            shown = mask.feed(bytes([flags & ~_COMPRESSED]) + size_bytes.to_bytes(4))
            async for piece in source.pieces(size_bytes):
                yield shown + mask.feed(piece)
                shown = b""
            # If more has come, it must first prove to be a message. A length that a guest had a
            # server repeat could otherwise end this one in the middle of a secret.
            yield shown + (mask.finish() if is_stream and not reader.has_unread else b"")
    except EOFError:
        raise OutageError(_UNREADABLE) from None
    yield mask.finish()


async def _decompressed(pieces: Body) -> bytes:
    # Either gzip or zlib's own format.
    decompressor, message = zlib.decompressobj(32 + zlib.MAX_WBITS), bytearray()
    async for data in pieces:
        while data:
            try:
                message += decompressor.decompress(data, CHUNK_BYTES)
            except zlib.error:
                raise OutageError(_UNREADABLE) from None
            if decompressor.unused_data:
                raise OutageError(_UNREADABLE)
            if len(message) > MAX_DECOMPRESSED_BYTES:
                raise OutageError("a compressed gRPC message of over 4 MiB cannot be searched")
            data = decompressor.unconsumed_tail
            await anyio.lowlevel.checkpoint()
    if not decompressor.eof:
        raise OutageError(_UNREADABLE)
    return bytes(message)
