"""What the relay asks of those who use it, and of each version of HTTP."""

import base64
import binascii
import ssl
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Protocol

import h11

from policies.network.route import DeniedError
from sandbox_core.network.messages import (
    BadRequestError,
    Body,
    Headers,
    RequestHead,
    UpstreamResponse,
)
from sandbox_core.network.streams import CHUNK_BYTES, Flow, Stream

# Their names in TLS (ALPN).
HTTP1, HTTP2 = "http/1.1", "h2"

ReadBody = Callable[[], Awaitable[bytes]]
"""The request's whole body, which is then held and sent on. Raises BadRequestError if it is large.

It may be called more than once.
"""


class OutageError(Exception):
    """A server that was allowed could not be used. The message is the host's own."""


class UnreadableError(OutageError):
    """It is the proxy that stands in the way: a connection that was passed through might work."""

    def __init__(self, why: str, remedy: str | None = None) -> None:
        """With a `remedy`, there is an easier way than that."""
        super().__init__(why)
        self.remedy = remedy


# What a client is told of. Any other error is its own doing or a fault of ours, and cuts it off.
RequestError = BadRequestError | DeniedError | OutageError


def refusal_by_server(error: BaseException) -> UnreadableError | None:
    """What it means if the server has ended TLS with an alert about the proxy's handshake."""
    # Python has no name for some alerts, so only OpenSSL's words tell them apart.
    words = str(error) if isinstance(error, ssl.SSLError) else ""
    if "alert certificate required" in words or "alert bad certificate" in words:
        return UnreadableError("the server wants a client certificate, and the proxy has none")
    if "alert handshake failure" in words or "alert protocol version" in words:
        return UnreadableError(
            "the server refused the proxy's TLS, and may want a client certificate or an old cipher"
        )
    return None


@dataclass(frozen=True)
class UpstreamRequest:
    """How to send a request on. Those with one `server` may share a connection."""

    server: Hashable
    target: bytes = field(repr=False)
    headers: Headers = field(repr=False)
    # Given each chunk of the body before it is sent, which it may forbid by raising.
    check_body: Callable[[bytes], None] | None = None
    # What the final answer goes through, in this order. Each may refuse it by raising.
    steps: Sequence[Callable[[UpstreamResponse], Awaitable[UpstreamResponse]]] = ()
    # For every text in the head or the trailers of any answer.
    scrub: Callable[[bytes], bytes] = bytes
    # For all that the server sends once it has switched to WebSocket.
    scrub_frames: Callable[[Body], Body] = aiter

    def scrubbed(self, headers: Headers) -> Headers:
        return [(self.scrub(name), self.scrub(self._inside(name, text))) for name, text in headers]

    def _inside(self, name: bytes, text: bytes) -> bytes:
        """gRPC's binary fields must stay valid base64, so they are scrubbed decoded first."""
        if not name.lower().endswith(b"-bin"):
            return text
        try:
            data = base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
        except binascii.Error:
            return text
        shown = self.scrub(data)
        return text if shown == data else base64.b64encode(shown).rstrip(b"=")


class RelayHooks(Protocol):
    """Decides on one request after another: those of a connection, or that of an HTTP/2 stream."""

    async def admit(self, head: RequestHead, read_body: ReadBody) -> UpstreamRequest: ...

    async def connect(self) -> Stream:
        """For the request last admitted. The caller owns the stream, and speaks its `protocol`."""

    def response_headers(self, headers: Headers) -> Headers: ...

    def explain(self, error: RequestError) -> tuple[HTTPStatus, str]: ...


class Side(Protocol):
    """One end of an exchange. Both versions of HTTP are put into h11's events."""

    async def next_event(self, max_bytes: int = CHUNK_BYTES) -> object: ...

    async def send(self, *events: h11.Event) -> None:
        """A head with no body comes with its end, since HTTP/2 says both in one frame."""


class ClientSide(Side, Protocol):
    flow: Flow

    @property
    def awaits_continue(self) -> bool: ...

    @property
    def is_sending(self) -> bool:
        """Whether some of its request has yet to be read."""

    def trailers_taken(self, head: Headers, trailers: Headers) -> Headers: ...

    async def wait_for_half_close(self) -> None: ...


class ServerSide(Side, Protocol):
    """Receiving raises only OutageError or DeniedError."""

    @property
    def ended_with_head(self) -> bool: ...

    @property
    def ended_abruptly(self) -> bool: ...

    async def half_close(self) -> None: ...
