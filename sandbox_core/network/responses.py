"""A server's response on its way to the client. Each step that changes it wraps its body."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from sandbox_core.network.http_heads import Headers, values

Body = AsyncIterator[bytes]

# Of the bytes that were sent, and so untrue of any others.
CONTENT_CHECKSUMS = (b"content-md5", b"content-digest", b"x-ms-content-crc64", b"x-amz-checksum-")


@dataclass(frozen=True)
class UpstreamResponse:
    status: int
    reason: bytes
    headers: Headers = field(repr=False)
    # None where HTTP allows none, as after HEAD. It raises OutageError instead of ending early.
    body: Body | None

    def header(self, name: bytes) -> bytes:
        return b", ".join(values(self.headers, name))

    @property
    def length_bytes(self) -> int | None:
        length = self.header(b"content-length")
        return int(length) if length and not self.header(b"transfer-encoding") else None

    def headers_for(self, length_bytes: int | None, *untrue: bytes) -> Headers:
        """For another body, without those whose names start as one of `untrue` does."""
        unwanted = (b"content-length", b"transfer-encoding", *untrue)
        kept = [pair for pair in self.headers if not pair[0].lower().startswith(unwanted)]
        return kept if length_bytes is None else [*kept, (b"Content-Length", b"%d" % length_bytes)]


async def body_of(start: bytes, rest: Body | None = None) -> Body:
    yield start
    if rest is not None:
        async for data in rest:
            yield data


async def read_ahead(body: Body, limit_bytes: int) -> bytes:
    """All of it, or else more than the limit. The rest can still be read."""
    held = bytearray()
    async for data in body:
        held += data
        if len(held) > limit_bytes:
            break
    return bytes(held)
