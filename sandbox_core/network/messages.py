"""HTTP messages, from what was received to what is sent on. No I/O."""

import re
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from http import HTTPStatus

import h11

from policies.network.hosts import BadHostError, parse_authority
from policies.network.route import RequestSummary
from sandbox_core.network.streams import CHUNK_BYTES

Headers = list[tuple[bytes, bytes]]
Body = AsyncIterator[bytes]

MAX_REQUEST_HEAD_BYTES = 32 * 1024
MAX_RESPONSE_HEAD_BYTES = 128 * 1024
# Of a request that came in HTTP/2. No request line can say this, since it has no dot.
VERSION_2 = b"2"

_FOR_ONE_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te upgrade "
    b"http2-settings".split()
)
_FRAMING = frozenset({b"content-length", b"transfer-encoding"})
_OVERRIDES = frozenset(
    b"x-http-method x-http-method-override x-method-override x-original-url x-rewrite-url".split()
)
# Behind a shared reverse proxy, these can choose the site in place of `Host`. A mirror may also
# build its redirects from them, and a preset follows those.
_OTHER_HOSTS = frozenset(
    {b"x-forwarded-host", b"x-host", b"x-http-host-override", b"forwarded"}
    | {b"x-forwarded-port", b"x-forwarded-server", b"x-original-host"}
    | {b"x-artifactory-override-base-url", b"x-jfrog-override-base-url"}
)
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
    is_http2: bool = False
    # Whether it asked for a protocol that the server will not be offered.
    lost_its_upgrade: bool = False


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
        return length_bytes(self.headers)

    def headers_for(self, length_bytes: int | None, *untrue: bytes) -> Headers:
        """For another body, without those whose names start as one of `untrue` does."""
        kept = without_prefixes(self.headers, (*_FRAMING, *untrue))
        return kept if length_bytes is None else [*kept, (b"Content-Length", b"%d" % length_bytes)]


def read_head(request: h11.Request) -> RequestHead:
    """Raises BadRequestError."""
    found = dict(request.headers)
    if request.http_version not in (b"1.0", b"1.1", VERSION_2):
        raise BadRequestError("a request line must be of HTTP/1.0 or HTTP/1.1")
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
        summary,
        request.target,
        host,
        port,
        headers + (WEBSOCKET if summary.websocket else []),
        is_http2=request.http_version == VERSION_2,
        # A client that offers HTTP/2 in this way goes on without it.
        lost_its_upgrade=found.get(b"upgrade", b"h2c") != b"h2c" and not summary.websocket,
    )


def _among(names: Iterable[bytes], known: frozenset[bytes]) -> list[bytes]:
    """CGI and its heirs read a hyphen and an underscore alike."""
    return [name for name in names if name.replace(b"_", b"-") in known]


def is_websocket(message: h11.Request | h11.InformationalResponse) -> bool:
    return [value.lower() for value in values(message.headers, b"upgrade")] == [b"websocket"]


def end_to_end(message: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    named = tokens(message.headers, b"connection")
    return without(message.headers.raw_items(), _FOR_ONE_HOP.union(named) - _FRAMING)


def for_every_hop(trailers: Headers) -> Headers:
    return without(trailers, _FOR_ONE_HOP | _FRAMING)


def is_grpc(headers: Headers) -> bool:
    """Not gRPC-Web, which needs neither HTTP/2 nor trailers."""
    kinds = tokens(headers, b"content-type")
    return any(re.match(rb"application/grpc($|[+;])", kind) for kind in kinds)


def length_bytes(headers: Headers) -> int | None:
    """Of headers that h11 has checked."""
    lengths = values(headers, b"content-length")
    return int(lengths[0]) if lengths and not values(headers, b"transfer-encoding") else None


def may_have_body(method: bytes, response: h11.Response) -> bool:
    has_none = response.status_code in (HTTPStatus.NO_CONTENT, HTTPStatus.NOT_MODIFIED)
    return method != b"HEAD" and not has_none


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


def without_prefixes(headers: Headers, prefixes: tuple[bytes, ...]) -> Headers:
    return [(name, value) for name, value in headers if not name.lower().startswith(prefixes)]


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


class BodyReader:
    """For a body that has frames of its own. Reading past its end raises EOFError."""

    def __init__(self, body: Body) -> None:
        self._body = body
        self._unread = memoryview(b"")

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    async def has_more(self) -> bool:
        while not self._unread:
            if (data := await anext(self._body, None)) is None:
                return False
            self._unread = memoryview(data)
        return True

    async def pieces(self, size_bytes: int) -> Body:
        while size_bytes:
            if not await self.has_more():
                raise EOFError
            piece = bytes(self._unread[: min(size_bytes, CHUNK_BYTES)])
            self._unread, size_bytes = self._unread[len(piece) :], size_bytes - len(piece)
            yield piece

    async def exactly(self, size_bytes: int) -> bytes:
        return b"".join([piece async for piece in self.pieces(size_bytes)])
