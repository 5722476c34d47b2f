"""A stream of HTTP/2 as one end of an exchange.

Every head is made into h11's, which refuses whatever HTTP/1 could not say or would read otherwise.
So nothing can be smuggled to a server that speaks that, and one set of checks serves both.
"""

from http import HTTPStatus
from urllib.parse import quote

import anyio
import h11
from h2.exceptions import ProtocolError

from sandbox_core.network import messages
from sandbox_core.network.http import OutageError, refusal_by_server
from sandbox_core.network.http2.connection import Http2Stream, ResetError
from sandbox_core.network.http2.frames import LimitError
from sandbox_core.network.messages import BadRequestError, Headers, values, without
from sandbox_core.network.streams import CHUNK_BYTES

_CHUNKED = (b"transfer-encoding", b"chunked")
# Servers of HTTP/1 want a length with these, even of nothing.
_WITH_A_BODY = (b"POST", b"PUT", b"PATCH")
_GRPC_STATUSES = {HTTPStatus.FORBIDDEN: b"7", HTTPStatus.BAD_GATEWAY: b"14"}
_GRPC_INTERNAL = b"13"


class ServerResetError(OutageError):
    def __init__(self, code: int) -> None:
        super().__init__("the server reset the request")
        self.code = code


class _Http2Side:
    def __init__(self, stream: Http2Stream, scheme: bytes) -> None:
        self.stream = stream
        self.flow = stream.flow
        self._scheme = scheme
        self._method = b""
        # What a stated length still promises. The library checks it only if data ends the stream.
        self._promised_bytes: int | None = None

    async def _next_of_body(self, max_bytes: int) -> h11.Data | h11.EndOfMessage:
        """Raises h11.LocalProtocolError if the message is malformed."""
        data = await self.stream.receive(max_bytes)
        if self._promised_bytes is not None:
            self._promised_bytes -= len(data)
            if self._promised_bytes < 0 or (self._promised_bytes and not data):
                raise h11.LocalProtocolError("the body is not of its stated length")
        return h11.Data(data) if data else h11.EndOfMessage(headers=self.stream.trailers)

    async def _send(self, head: Headers, events: tuple[h11.Event, ...]) -> None:
        match events[0]:
            case h11.Data(data=data):
                await self.stream.send(data)
            case h11.EndOfMessage(headers=trailers):
                await self.stream.send_head(messages.for_every_hop(list(trailers)), ends=True)
            case h11.Request() | h11.Response() | h11.InformationalResponse() as message:
                fields = without(message.headers, [b"host"])
                if messages.length_bytes(fields) is None:
                    fields = without(fields, [b"content-length"])
                await self.stream.send_head(head + fields, ends=len(events) > 1)


class Http2Client(_Http2Side):
    awaits_continue = is_sending = has_answer = _is_grpc = False

    async def request(self) -> h11.Request:
        """Raises BadRequestError."""
        received, ends = await self.stream.receive_head()
        pseudo, headers = _split(received)
        self._method, self._is_grpc = pseudo[b":method"], messages.is_grpc(headers)
        if pseudo.get(b":scheme", self._scheme) != self._scheme:
            raise BadRequestError(f":scheme must be {self._scheme.decode()} on this connection")
        if b":authority" in pseudo:  # The library has seen to it that any `host` is the same.
            headers = [(b"host", pseudo[b":authority"]), *without(headers, [b"host"])]
        if not values(headers, b"content-length") and (not ends or self._method in _WITH_A_BODY):
            headers.append((b"content-length", b"0") if ends else _CHUNKED)
        try:
            request = h11.Request(
                method=self._method,
                target=pseudo.get(b":path", b"*"),
                headers=headers,
                http_version=messages.VERSION_2,
            )
        except h11.LocalProtocolError:
            raise BadRequestError("a request's method, path and headers must be valid") from None
        self._promised_bytes = messages.length_bytes(list(request.headers))
        self.is_sending = not ends
        self.awaits_continue = not ends and b"100-continue" in messages.tokens(headers, b"expect")
        return request

    async def next_event(self, max_bytes: int = CHUNK_BYTES) -> object:
        try:
            event = await self._next_of_body(max_bytes)
        except h11.LocalProtocolError:
            raise BadRequestError("a body must have its stated length and valid trailers") from None
        self.awaits_continue, self.is_sending = False, isinstance(event, h11.Data)
        return event

    async def send(self, *events: h11.Event) -> None:
        first, head = events[0], []
        if isinstance(first, h11.Response | h11.InformationalResponse):
            head = [(b":status", b"%d" % first.status_code)]
            self.awaits_continue = False
        await self._send(head, events)
        self.has_answer |= isinstance(first, h11.Response)

    def trailers_taken(self, head: Headers, trailers: Headers) -> Headers:
        return trailers

    async def wait_for_half_close(self) -> None:
        """A client that gives up resets its stream."""
        await anyio.sleep_forever()

    def refuse(self, status: HTTPStatus, text: str) -> None:
        """It never waits, so that a guest which does not read cannot pile refusals up."""
        if self._is_grpc:  # Its clients show no body.
            head = [
                (b":status", b"200"),
                (b"content-type", b"application/grpc"),
                (b"grpc-status", _GRPC_STATUSES.get(status, _GRPC_INTERNAL)),
                (b"grpc-message", quote(text, safe=" :,;").encode()),
            ]
            return self.stream.put_head(head, ends=True)
        head = [(b":status", b"%d" % status), (b"content-type", b"text/plain; charset=utf-8")]
        self.stream.put_head(head, ends=False)
        body = f"{text}\n".encode()
        if self._method != b"HEAD" and len(body) <= self.stream.sendable_bytes:
            self.stream.put(body)
        return self.stream.put_head([], ends=True)


class Http2Server(_Http2Side):
    ended_with_head = ended_abruptly = _is_in_body = False

    async def send(self, *events: h11.Event) -> None:
        first, head = events[0], []
        if isinstance(first, h11.Request):
            self._method, headers = first.method, list(first.headers)
            head = [
                (b":method", first.method),
                (b":scheme", self._scheme),
                (b":authority", values(headers, b"host")[0]),
                (b":path", first.target),
                *([(b"te", b"trailers")] if messages.is_grpc(headers) else []),
            ]
        await self._send(head, events)

    async def next_event(self, max_bytes: int = CHUNK_BYTES) -> object:
        try:
            return await (self._next_of_body(max_bytes) if self._is_in_body else self._next_head())
        except ResetError as error:
            raise ServerResetError(error.code) from None
        except (EOFError, OSError, LimitError, ProtocolError, h11.LocalProtocolError) as error:
            raise outage(error) from None  # The library's words may quote a secret.

    async def _next_head(self) -> h11.Response | h11.InformationalResponse:
        received, ends = await self.stream.receive_head()
        pseudo, headers = _split(received)
        if not (len(status := pseudo[b":status"]) == 3 and status.isdigit()):
            raise h11.LocalProtocolError("the status is no number")
        if status.startswith(b"1"):
            return h11.InformationalResponse(status_code=int(status), headers=headers)
        response = h11.Response(status_code=int(status), headers=headers)
        self._is_in_body, self.ended_with_head = True, ends
        if not messages.may_have_body(self._method, response):
            return response
        self._promised_bytes = messages.length_bytes(list(response.headers))
        if ends:
            await self._next_of_body(0)
        elif self._promised_bytes is None:
            return h11.Response(status_code=int(status), headers=[*headers, _CHUNKED])
        return response

    async def half_close(self) -> None:
        self.stream.close()


def outage(error: Exception) -> OutageError:
    return refusal_by_server(error) or OutageError("the server broke off, or did not speak HTTP/2")


def _split(headers: Headers) -> tuple[dict[bytes, bytes], Headers]:
    pseudo = {name: value for name, value in headers if name.startswith(b":")}
    return pseudo, without(headers, pseudo)
