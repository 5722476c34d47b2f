"""HTTP messages, from what was received to what is sent on. No I/O."""

from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field

import h11

from policies.network.hosts import BadHostError, parse_authority
from policies.network.route import RequestSummary

Headers = list[tuple[bytes, bytes]]
Body = AsyncIterator[bytes]

MAX_REQUEST_HEAD_BYTES = 32 * 1024
MAX_RESPONSE_HEAD_BYTES = 128 * 1024

_FOR_ONE_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te upgrade "
    b"http2-settings".split()
)
_FRAMING = frozenset({b"content-length", b"transfer-encoding"})
_OVERRIDES = frozenset(
    b"x-http-method x-http-method-override x-method-override x-original-url x-rewrite-url".split()
)
# Behind a shared reverse proxy, these can choose the site in place of `Host`.
_OTHER_HOSTS = frozenset({b"x-forwarded-host", b"x-host", b"x-http-host-override", b"forwarded"})
WEBSOCKET: Headers = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
# Of the bytes that were sent, and so untrue of any others.
CONTENT_CHECKSUMS = (b"content-md5", b"content-digest", b"x-ms-content-crc64", b"x-amz-checksum-")


class BadRequestError(Exception):
    """A request that is not passed on, whoever it is for. The message never quotes it."""


@dataclass(frozen=True)
class RequestHead:
    summary: RequestSummary
    target: bytes
    # From `Host`, which only HTTP/1.0 may leave out.
    host: str | None
    port: int | None
    # Without `Host`, and without those that were meant for the proxy alone.
    headers: Headers


@dataclass(frozen=True)
class UpstreamResponse:
    """On its way to the client. Each step that changes it wraps its body."""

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


def read_head(request: h11.Request) -> RequestHead:
    """Raises BadRequestError."""
    found = dict(request.headers)
    if request.http_version not in (b"1.0", b"1.1"):
        raise BadRequestError("only HTTP/1 is spoken here")
    if request.method == b"CONNECT" or not request.target.startswith(b"/"):
        raise BadRequestError("a request must be for a path, and not for another proxy")
    # The answer would hold whatever password the proxy had added.
    if request.method.upper() in (b"TRACE", b"TRACK"):
        raise BadRequestError("TRACE is never passed on")
    chunked = b"transfer-encoding" in found
    if chunked and (b"content-length" in found or request.http_version == b"1.0"):
        raise BadRequestError("the length of a request must not be ambiguous")
    try:
        host, port = parse_authority(found[b"host"]) if b"host" in found else (None, None)
    except BadHostError:
        raise BadRequestError("Host must be a host name") from None
    has_body = chunked or int(found.get(b"content-length", 0)) > 0
    path, _, query = request.target.decode("ascii").partition("?")
    summary = RequestSummary(
        request.method.decode("ascii"),
        path,
        query,
        has_body,
        websocket=is_websocket(request) and request.method == b"GET" and not has_body,
        overrides=bool(_among(found, _OVERRIDES)),
    )
    headers = without(end_to_end(request), [b"host", b"trailer", *_among(found, _OTHER_HOSTS)])
    return RequestHead(
        summary, request.target, host, port, headers + (WEBSOCKET if summary.websocket else [])
    )


def _among(names: Iterable[bytes], known: frozenset[bytes]) -> list[bytes]:
    """CGI and its heirs read a hyphen and an underscore alike."""
    return [name for name in names if name.replace(b"_", b"-") in known]


def is_websocket(message: h11.Request | h11.InformationalResponse) -> bool:
    return [value.lower() for value in values(message.headers, b"upgrade")] == [b"websocket"]


def end_to_end(message: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    named = tokens(message.headers, b"connection")
    return without(message.headers.raw_items(), _FOR_ONE_HOP.union(named) - _FRAMING)


def is_framed(response: h11.Response) -> bool:
    """If not, only the end of the connection ends its body."""
    return not _FRAMING.isdisjoint(name for name, _ in response.headers)


def will_close(response: h11.Response) -> bool:
    return response.http_version == b"1.0" or b"close" in tokens(response.headers, b"connection")


def values(headers: Iterable[tuple[bytes, bytes]], wanted: bytes) -> list[bytes]:
    return [value for name, value in headers if name.lower() == wanted]


def tokens(headers: Iterable[tuple[bytes, bytes]], wanted: bytes) -> list[bytes]:
    """The items of a header that is a list, in lower case."""
    items = b",".join(values(headers, wanted)).lower().split(b",")
    return [item.strip() for item in items if item.strip()]


def without(headers: Iterable[tuple[bytes, bytes]], names: Iterable[bytes]) -> Headers:
    unwanted = set(names)
    return [(name, value) for name, value in headers if name.lower() not in unwanted]


def host_header(host: str, port: int | None) -> tuple[bytes, bytes]:
    """Made from the parsed values, so that the server sees what was checked."""
    return b"Host", (host if port is None else f"{host}:{port}").encode()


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
