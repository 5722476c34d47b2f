"""Relaying HTTP/1.1. Each message is parsed and written anew, and bodies stream both ways at once.

Redirects go back to the client, so each hop is judged afresh. A request's trailers are dropped.
"""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Protocol

import anyio
import h11

from policies.network.route import DeniedError
from sandbox_core.concurrency.tasks import all_of
from sandbox_core.network import messages
from sandbox_core.network.messages import (
    BadRequestError,
    Body,
    Headers,
    RequestHead,
    UpstreamResponse,
)
from sandbox_core.network.streams import CHUNK_BYTES, Stream, tunnel

# One chunk can hold thousands of tiny messages.
_EVENTS_PER_TURN = 16
# Some servers drop a client that closes its half. One that answers this soon is never told.
HALF_CLOSE_DELAY_S = 1
_MALFORMED = "a request must be valid HTTP/1, with a head under 32 KiB"
_NO_BODY = (HTTPStatus.NO_CONTENT, HTTPStatus.NOT_MODIFIED)
MAX_HELD_BODY_BYTES = 1024 * 1024
# Checking a body is slower than passing it on, so less is done in each turn.
_CHECKED_CHUNK_BYTES = 16 * 1024

ReadBody = Callable[[], Awaitable[bytes]]
"""The request's whole body, which then does not stream. Raises BadRequestError if it is large."""


class OutageError(Exception):
    """A server that was allowed could not be used. The message is the host's own."""


# What a client is told of. Any other error is its own doing or a fault of ours, and cuts it off.
RequestError = BadRequestError | DeniedError | OutageError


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

    def scrubbed(self, headers: Headers) -> Headers:
        return [(self.scrub(name), self.scrub(value)) for name, value in headers]


class RelayHooks(Protocol):
    """Decides on each request of one connection."""

    async def admit(self, head: RequestHead, read_body: ReadBody) -> UpstreamRequest: ...

    async def connect(self) -> Stream:
        """For the request last admitted. The caller owns the stream."""

    def response_headers(self, headers: Headers) -> Headers: ...

    def explain(self, error: RequestError) -> tuple[HTTPStatus, str]: ...


@dataclass
class _Side:
    stream: Stream
    parser: h11.Connection
    _events: int = 0

    async def next_event(self, max_bytes: int = CHUNK_BYTES) -> object:
        self._events += 1
        if self._events % _EVENTS_PER_TURN == 0:
            await self.stream.flow.take_turn()
        while (event := self.parser.next_event()) is h11.NEED_DATA:
            self.parser.receive_data(await self.stream.receive(max_bytes))
        return event

    async def send(self, event: h11.Event) -> None:
        if data := b"".join(self.parser.send_with_data_passthrough(event) or ()):
            await self.stream.send(data)

    async def next_of_response(self) -> object:
        try:
            return await self.next_event()
        except (OSError, h11.RemoteProtocolError) as error:
            raise OutageError("the server broke off, or did not speak HTTP/1") from error

    def can_go_again(self) -> bool:
        return self.parser.our_state is h11.DONE and self.parser.their_state is h11.DONE

    def hand_back(self) -> Stream:
        self.stream.unread(self.parser.trailing_data[0])
        return self.stream


class Relay:
    def __init__(self, client: Stream, hooks: RelayHooks) -> None:
        self._hooks = hooks
        self._client = _Side(client, h11.Connection(h11.SERVER, messages.MAX_REQUEST_HEAD_BYTES))
        self._server: _Side | None = None
        self._server_key: Hashable = None
        self._held_body: bytes | None = None
        self._trailers: Headers = []
        self._method = b""
        self._has_body = False

    async def run(self) -> None:
        """Until the client is done, or is refused. The caller still has to close the client."""
        try:
            while await self._exchange() and self._client.can_go_again():
                self._client.parser.start_next_cycle()
            await self._client.stream.finish()
        except h11.RemoteProtocolError:
            if not self._client.parser.trailing_data[1]:  # Or else it has hung up halfway.
                await self._refuse(BadRequestError(_MALFORMED))
        except (BadRequestError, DeniedError, OutageError) as error:
            await self._refuse(error)
        finally:
            self._hang_up()

    async def _exchange(self) -> bool:
        self._method, self._held_body, self._trailers = b"", None, []
        # In small steps, since h11 checks its limit only on a head that is not yet whole.
        request = await self._client.next_event(messages.MAX_REQUEST_HEAD_BYTES // 8)
        if not isinstance(request, h11.Request):
            return False
        self._method = request.method
        head = messages.read_head(request)
        self._has_body = head.summary.has_body
        upstream = await self._hooks.admit(head, self._hold_body)
        server = await self._server_for(upstream)
        with suppress(ConnectionError):  # Reading says what became of it.
            await server.send(
                h11.Request(method=request.method, target=upstream.target, headers=upstream.headers)
            )
        await self._both_ways(server, upstream)
        if server.parser.their_state is h11.SWITCHED_PROTOCOL:
            await tunnel(self._client.hand_back(), server.hand_back())
            return False
        if server.can_go_again() and not server.parser.trailing_data[0]:
            server.parser.start_next_cycle()
        else:
            self._hang_up()
        return True

    async def _hold_body(self) -> bytes:
        if self._client.parser.they_are_waiting_for_100_continue:
            await self._client.send(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        while isinstance(event := await self._client.next_event(), h11.Data):
            body += event.data
            if len(body) > MAX_HELD_BODY_BYTES:
                raise BadRequestError("a body that the proxy has to sign must be under 1 MiB")
        self._held_body = bytes(body)
        return self._held_body

    async def _server_for(self, upstream: UpstreamRequest) -> _Side:
        is_same = self._server_key == upstream.server
        if self._server and not (is_same and self._server.stream.is_quiet()):
            self._hang_up()
        if self._server is None:
            parser = h11.Connection(h11.CLIENT, messages.MAX_RESPONSE_HEAD_BYTES)
            self._server = _Side(await self._hooks.connect(), parser)
            self._server_key = upstream.server
        return self._server

    async def _both_ways(self, server: _Side, upstream: UpstreamRequest) -> None:
        """A server may answer before the body is over, or ask for it with 100 Continue."""
        uploading, watching = anyio.CancelScope(), anyio.CancelScope()

        async def upload() -> None:
            with uploading:
                await self._upload(server, upstream.check_body)
                with watching:
                    await self._pass_on_hanging_up(server)

        async def download() -> None:
            wants_the_rest = await self._download(server, upstream)
            watching.cancel()
            if not wants_the_rest:
                uploading.cancel()

        await all_of(upload, download)

    async def _upload(self, server: _Side, check: Callable[[bytes], None] | None) -> None:
        if self._held_body is not None:
            with suppress(OSError):
                await server.send(h11.Data(self._held_body))
                await server.send(h11.EndOfMessage())
            return None
        while True:
            event = await self._client.next_event(_CHECKED_CHUNK_BYTES if check else CHUNK_BYTES)
            if check and isinstance(event, h11.Data):
                check(bytes(event.data))
                await self._client.stream.flow.take_turn()
            try:
                if not isinstance(event, h11.Data):
                    return await server.send(h11.EndOfMessage())
                await server.send(event)
            except OSError:
                return None  # It may have answered first, to say why.

    async def _pass_on_hanging_up(self, server: _Side) -> None:
        """Or a client that gave up on a silent server would hold its place until it was idle."""
        await anyio.sleep(HALF_CLOSE_DELAY_S)
        if not self._client.parser.trailing_data[0] and not await self._client.stream.peek():
            with suppress(OSError):
                await server.stream.send_eof()

    async def _download(self, server: _Side, upstream: UpstreamRequest) -> bool:
        """Returns whether the server still takes what is left of the request's body."""
        while isinstance(event := await server.next_of_response(), h11.InformationalResponse):
            await self._pass_interim(event, upstream)
            if event.status_code == HTTPStatus.SWITCHING_PROTOCOLS:
                return False
        assert isinstance(event, h11.Response)
        has_body = self._method != b"HEAD" and event.status_code not in _NO_BODY
        ends_by_closing = has_body and not messages.is_framed(event)
        response = UpstreamResponse(
            event.status_code,
            event.reason,
            self._hooks.response_headers(messages.end_to_end(event)),
            self._body(server, ends_by_closing=ends_by_closing) if has_body else None,
        )
        for step in upstream.steps:
            response = await step(response)
        is_early = self._has_body and self._client.parser.their_state is h11.SEND_BODY
        # A client that is not told would send its next request where its body is expected, or to a
        # connection that is about to be closed.
        is_last = self._client.parser.they_are_waiting_for_100_continue or (
            is_early and (ends_by_closing or messages.will_close(event))
        )
        await self._pass_response(response, upstream, is_last=is_last)
        return not is_last or event.status_code < HTTPStatus.MULTIPLE_CHOICES

    async def _body(self, server: _Side, *, ends_by_closing: bool) -> Body:
        while isinstance(event := await server.next_of_response(), h11.Data):
            yield event.data
        assert isinstance(event, h11.EndOfMessage)
        # RFC 9112, section 9.8. Passed on, it would get an ending that vouches for it.
        if ends_by_closing and server.stream.ended_abruptly:
            raise OutageError("the server broke off TLS in an answer of no stated length")
        self._trailers = event.headers.raw_items()

    async def _pass_interim(
        self, event: h11.InformationalResponse, upstream: UpstreamRequest
    ) -> None:
        headers = upstream.scrubbed(self._hooks.response_headers(messages.end_to_end(event)))
        if event.status_code == HTTPStatus.SWITCHING_PROTOCOLS:
            if not messages.is_websocket(event):
                raise OutageError("the server switched to a protocol that was not asked for")
            headers += messages.WEBSOCKET
        elif self._client.parser.their_http_version == b"1.0":
            return
        status, reason = event.status_code, upstream.scrub(event.reason)
        interim = h11.InformationalResponse(status_code=status, headers=headers, reason=reason)
        await self._client.send(interim)

    async def _pass_response(
        self, response: UpstreamResponse, upstream: UpstreamRequest, *, is_last: bool
    ) -> None:
        client, headers = self._client, upstream.scrubbed(response.headers)
        headers += [(b"Connection", b"close")] if is_last else []
        reason = upstream.scrub(response.reason)
        await client.send(h11.Response(status_code=response.status, headers=headers, reason=reason))
        if response.body is not None:
            async for data in response.body:
                if data:
                    await client.send(h11.Data(data))
                if upstream.steps:  # They can make much of one chunk.
                    await client.stream.flow.take_turn()
        # One may be all that tells of a failure. Clients look only for those that were announced.
        is_chunked = response.length_bytes is None and client.parser.their_http_version != b"1.0"
        announced = messages.tokens(headers, b"trailer") if is_chunked else []
        kept = self._hooks.response_headers(self._trailers) if self._trailers else []
        trailers = [pair for pair in kept if pair[0].lower() in announced]
        await client.send(h11.EndOfMessage(headers=upstream.scrubbed(trailers)))

    async def _refuse(self, error: RequestError) -> None:
        status, text = self._hooks.explain(error)
        if self._client.parser.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return  # Too late for words. The reset tells the client that it lacks something.
        self._hang_up()
        body = f"firecell: {text}\n".encode()
        headers = [
            ("Content-Type", "text/plain; charset=utf-8"),
            ("Content-Length", str(len(body))),
            ("Connection", "close"),
        ]
        response = h11.Response(status_code=status, headers=headers, reason=status.phrase)
        await self._client.send(response)
        if self._method != b"HEAD":
            await self._client.send(h11.Data(body))
        await self._client.send(h11.EndOfMessage())
        await self._client.stream.finish()

    def _hang_up(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            if server.parser.our_state is not h11.SEND_BODY:  # Half a body ends in a reset.
                server.stream.linger()
            server.stream.close()
