"""Byte ranges of an answer that is searched for secrets.

A secret that a range cuts cannot be recognised. So the server is asked for a margin on each side,
as long as the longest form of any secret, and the margins are trimmed after masking. A range then
holds what the whole answer would have held there. Only offsets decide what is asked for, sent or
refused, so none of that tells where a secret lies or how it starts.
"""

import re
import secrets
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, replace
from email.parser import BytesHeaderParser
from http import HTTPStatus

import anyio
from anyio.abc import ObjectReceiveStream
from anyio.streams.buffered import BufferedByteReceiveStream

from policies.network.route import DeniedError
from policies.output import Mask
from sandbox_core.network.http import OutageError
from sandbox_core.network.messages import (
    CONTENT_CHECKSUMS,
    Body,
    Headers,
    UpstreamResponse,
    body_of,
    values,
    without,
)
from sandbox_core.network.streams import CHUNK_BYTES

MAX_RANGES = 256
_MAX_PART_HEAD_BYTES = 8 * 1024

# The second is Azure's.
RANGE_HEADERS = (b"range", b"x-ms-range")
_RANGE = re.compile(rb"(\d{1,19})-(\d{1,19})?|-(\d{1,19})")
_CONTENT_RANGE = re.compile(rb"bytes[ =](\d{1,19})-(\d{1,19})/(?:(\d{1,19})|\*)", re.IGNORECASE)
_PART_FIELD = re.compile(rb"^([\w-]+):[ \t]*([^\r\n]*?)[ \t]*\r?$", re.MULTILINE)
# Beyond the end of any file, and still a number that servers can hold.
_FAR = 2**62
_BAD_PART = "its answer does not hold the range that was asked for"

# From an offset up to another, which it does not include.
Span = tuple[int, int]


@dataclass(frozen=True)
class _Part:
    """A run of bytes that the server sends."""

    start: int
    stop: int
    # Of the whole, if the server knows.
    size_bytes: int | None
    content_type: bytes

    @classmethod
    def of(cls, headers: Headers) -> "_Part":
        if found := _CONTENT_RANGE.fullmatch(b",".join(values(headers, b"content-range"))):
            start, stop, size = int(found[1]), int(found[2]) + 1, int(found[3] or _FAR)
            if start < stop <= size:
                content_type = b", ".join(values(headers, b"content-type"))
                return cls(start, stop, size if found[3] else None, content_type)
        raise OutageError(_BAD_PART)

    def content_range(self, span: Span) -> bytes:
        return f"bytes {span[0]}-{span[1] - 1}/{self.size_bytes or '*'}".encode()


def is_cut_otherwise(response: UpstreamResponse) -> bool:
    """For a request whose ranges were not widened: whether it got only some of the bytes."""
    if found := _CONTENT_RANGE.fullmatch(response.header(b"content-range")):
        return int(found[1]) > 0 or int(found[2]) + 1 != int(found[3] or 0)
    # Some APIs count rows in a Content-Range, with no unit or one of their own.
    return not re.match(rb"(items )?[\d*]", response.header(b"content-range"))


class Ranges:
    """Those of one request."""

    def __init__(self, headers: Headers, mask: Mask) -> None:
        """Raises DeniedError."""
        self._mask = mask
        self._margin_bytes = mask.longest_bytes
        self._if_range = values(headers, b"if-range")
        (self._name, text), *others = (h for h in headers if h[0].lower() in RANGE_HEADERS)
        unit, _, listed = text.partition(b"=")
        found = [_RANGE.fullmatch(each) for each in listed.replace(b",", b" ").split()]
        self._spans = [(int(f[1]), int(f[2] or _FAR) + 1) for f in found if f and f[1]]
        self._suffixes = [int(f[3]) for f in found if f and f[3]]
        if (
            others
            or unit.lower() != b"bytes"
            or not (0 < len(found) <= MAX_RANGES and all(found))
            or any(start >= stop for start, stop in self._spans)
        ):
            raise DeniedError(
                f"where it signs in, the proxy takes one Range of at most {MAX_RANGES} byte ranges",
                "Write it as in bytes=0-99, or ask for pages in the query.",
            )

    def widened(self, headers: Headers) -> Headers:
        margin = self._margin_bytes
        spans = _joined((max(0, start - margin), stop + margin) for start, stop in self._spans)
        texts = [f"{start}-{stop - 1 if stop < _FAR else ''}" for start, stop in spans]
        if self._suffixes:
            texts.append(f"-{min(max(self._suffixes) + margin, _FAR)}")
        return [*without(headers, RANGE_HEADERS), (self._name, f"bytes={','.join(texts)}".encode())]

    def can_cut(self, response: UpstreamResponse) -> bool:
        """Servers that do take ranges send all of a file if the widened ones come to that much."""
        if response.status != HTTPStatus.OK:
            return response.status == HTTPStatus.PARTIAL_CONTENT
        etag = response.header(b"etag")
        return bool(response.header(b"content-range")) or (
            response.header(b"accept-ranges").lower() == b"bytes"
            and bool(response.length_bytes)
            and (not self._if_range or (self._if_range == [etag] and etag.startswith(b'"')))
        )

    async def cut(self, response: UpstreamResponse, body: Body) -> UpstreamResponse:
        """The ranges that the client asked for, masked. Raises OutageError."""
        reader = BufferedByteReceiveStream(_Chunks(body))
        parts = _parts(response, reader)
        if (part := await anext(parts, None)) is None:
            raise OutageError(_BAD_PART)
        wanted = self._within(part.size_bytes)
        response = replace(response, status=HTTPStatus.PARTIAL_CONTENT, reason=b"Partial Content")
        if not wanted:
            return _unsatisfiable(part)
        untrue = (b"content-range", *CONTENT_CHECKSUMS)
        spans = self._take(list(wanted), part)
        if len(self._spans) + len(self._suffixes) > 1 and (len(wanted) > 1 or spans != wanted):
            boundary = secrets.token_hex(16).encode()
            kind = (b"Content-Type", b"multipart/byteranges; boundary=" + boundary)
            headers = [*response.headers_for(None, b"content-type", *untrue), kind]
            body = self._multipart(boundary, wanted, part, parts, reader)
            return replace(response, headers=headers, body=body)
        if not spans:
            raise OutageError(_BAD_PART)
        ((start, stop),) = spans
        headers = response.headers_for(stop - start, b"content-type", *untrue)
        headers += [(b"Content-Type", part.content_type)] if part.content_type else []
        headers.append((b"Content-Range", part.content_range((start, stop))))
        return replace(response, headers=headers, body=self._single(spans, part, reader))

    def _within(self, size_bytes: int | None) -> list[Span]:
        if size_bytes is None:
            if self._suffixes:
                raise OutageError(_BAD_PART)
            return _joined(self._spans)
        ends = [(max(0, size_bytes - length), size_bytes) for length in self._suffixes]
        spans = ((start, min(stop, size_bytes)) for start, stop in (*self._spans, *ends))
        return _joined(span for span in spans if span[0] < span[1])

    def _take(self, wanted: list[Span], part: _Part) -> list[Span]:
        """Move out of `wanted` what the part has with both its margins."""
        first = part.start and part.start + self._margin_bytes
        last = part.stop if part.stop == part.size_bytes else part.stop - self._margin_bytes
        taken = [(start, min(stop, last)) for start, stop in wanted if first <= start < last]
        rests = ((last if first <= start < last else start, stop) for start, stop in wanted)
        wanted[:] = [(start, stop) for start, stop in rests if start < stop]
        return taken

    async def _single(
        self, spans: list[Span], part: _Part, reader: BufferedByteReceiveStream
    ) -> Body:
        stop = min(part.stop, spans[0][1] + self._margin_bytes)
        async for _, data in self._pieces(spans, part.start, stop, reader):
            yield data
        if stop == part.stop:
            await anext(reader, None)  # Its end, after which the connection can be used again.

    async def _multipart(
        self,
        boundary: bytes,
        wanted: list[Span],
        part: _Part | None,
        parts: AsyncIterator[_Part],
        reader: BufferedByteReceiveStream,
    ) -> Body:
        while part is not None:
            spans = self._take(wanted, part)
            stop = part.stop if wanted else min(part.stop, spans[-1][1] + self._margin_bytes)
            kind = self._mask.whole(part.content_type or b"application/octet-stream")
            async for begun, data in self._pieces(spans, part.start, stop, reader):
                if begun is not None:
                    head = b"\r\n--%s\r\nContent-Type: %s\r\nContent-Range: %s\r\n\r\n"
                    yield head % (boundary, kind, part.content_range(begun))
                yield data
            if not wanted:
                yield b"\r\n--%s--\r\n" % boundary
                return
            part = await anext(parts, None)
        raise OutageError(_BAD_PART)

    async def _pieces(
        self, spans: list[Span], offset: int, stop: int, reader: BufferedByteReceiveStream
    ) -> AsyncIterator[tuple[Span | None, bytes]]:
        """Read from `offset` to `stop`. The first piece of each span comes with that span."""
        unread_bytes = stop - offset
        while unread_bytes:
            try:
                data = await reader.receive(min(unread_bytes, CHUNK_BYTES))
            except anyio.EndOfStream:
                raise OutageError(_BAD_PART) from None
            unread_bytes -= len(data)
            shown = self._mask.feed(data) + (b"" if unread_bytes else self._mask.finish())
            for span in spans:
                if piece := shown[max(0, span[0] - offset) : max(0, span[1] - offset)]:
                    yield span if span[0] >= offset else None, piece
            offset += len(shown)


def _joined(spans: Iterable[Span]) -> list[Span]:
    """In order, and with no overlap."""
    joined: list[Span] = []
    for start, stop in sorted(spans):
        if joined and start < joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined


def _unsatisfiable(part: _Part) -> UpstreamResponse:
    """Only a margin was inside the file. S3's clients look for its own words in the body."""
    status = HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
    error = "<Error><Code>InvalidRange</Code><ActualObjectSize>{}</ActualObjectSize></Error>"
    body = error.format(part.size_bytes).encode()
    headers = [
        (b"Content-Range", f"bytes */{part.size_bytes}".encode()),
        (b"Content-Type", b"application/xml"),
        (b"Content-Length", b"%d" % len(body)),
    ]
    return UpstreamResponse(status, status.phrase.encode(), headers, body_of(body))


async def _parts(
    response: UpstreamResponse, reader: BufferedByteReceiveStream
) -> AsyncIterator[_Part]:
    """The caller reads the bytes of each before it asks for the next."""
    content_type = response.header(b"content-type")
    if response.header(b"content-range"):
        part = _Part.of(response.headers)
        if response.length_bytes not in (None, part.stop - part.start):
            raise OutageError(_BAD_PART)
        yield part
    elif response.status == HTTPStatus.OK and response.length_bytes:
        yield _Part(0, response.length_bytes, response.length_bytes, content_type)
    else:
        boundary = BytesHeaderParser().parsebytes(b"Content-Type: " + content_type).get_boundary()
        try:
            while boundary:
                await reader.receive_until(f"--{boundary}".encode(), _MAX_PART_HEAD_BYTES)
                if await reader.receive_exactly(2) == b"--":
                    return
                head = await reader.receive_until(b"\r\n\r\n", _MAX_PART_HEAD_BYTES)
                yield _Part.of(_PART_FIELD.findall(head[:_MAX_PART_HEAD_BYTES]))
        except (anyio.IncompleteRead, anyio.DelimiterNotFound):
            raise OutageError(_BAD_PART) from None


class _Chunks(ObjectReceiveStream[bytes]):
    def __init__(self, body: Body) -> None:
        self._body = body

    async def receive(self) -> bytes:
        if (data := await anext(self._body, None)) is None:
            raise anyio.EndOfStream
        return data

    async def aclose(self) -> None:
        """The relay owns the connection."""
