"""One request and its answer, in either version of HTTP on either side.

Each message is parsed and written anew, and bodies stream both ways at once. Redirects go back to
the client, so each hop is judged afresh. A request's trailers are dropped.
"""

from contextlib import suppress
from http import HTTPStatus

import anyio
import h11

from sandbox_core.concurrency.tasks import all_of
from sandbox_core.network import messages
from sandbox_core.network.http import (
    ClientSide,
    OutageError,
    RelayHooks,
    ServerSide,
    UpstreamRequest,
)
from sandbox_core.network.messages import BadRequestError, Body, Headers, UpstreamResponse
from sandbox_core.network.streams import CHUNK_BYTES

# Some servers drop a client that closes its half. One that answers this soon is never told.
HALF_CLOSE_DELAY_S = 1
MAX_HELD_BODY_BYTES = 1024 * 1024
# Checking a body is slower than passing it on, so less is done in each turn.
_CHECKED_CHUNK_BYTES = 16 * 1024


class Exchange:
    """Call `admit`, and then `relay` with a server for what it returned."""

    def __init__(self, client: ClientSide, request: h11.Request, hooks: RelayHooks) -> None:
        """Raises BadRequestError."""
        self._client = client
        self._hooks = hooks
        self._method = request.method
        self._head = messages.read_head(request)
        self._held_body: bytes | None = None
        self._trailers: Headers = []

    async def admit(self) -> UpstreamRequest:
        return await self._hooks.admit(self._head, self._hold_body)

    async def _hold_body(self) -> bytes:
        if self._held_body is None:
            if self._client.awaits_continue:
                await self._client.send(h11.InformationalResponse(status_code=100, headers=[]))
            body = bytearray()
            while isinstance(event := await self._client.next_event(), h11.Data):
                body += event.data
                if len(body) > MAX_HELD_BODY_BYTES:
                    raise BadRequestError("a body that the proxy has to read must be under 1 MiB")
            self._held_body = bytes(body)
        return self._held_body

    async def relay(self, server: ServerSide, upstream: UpstreamRequest) -> None:
        """A server may answer before the body is over, or ask for it with 100 Continue."""
        uploading, watching = anyio.CancelScope(), anyio.CancelScope()

        async def upload() -> None:
            with uploading:
                await self._upload(server, upstream)
                with watching:
                    await self._pass_on_half_close(server)

        async def download() -> None:
            wants_the_rest = await self._download(server, upstream)
            watching.cancel()
            if not wants_the_rest:
                uploading.cancel()

        head = h11.Request(method=self._method, target=upstream.target, headers=upstream.headers)
        end = [] if self._head.summary.has_body else [h11.EndOfMessage()]
        await _offer(server, head, *end)
        await all_of(upload, download)

    async def _upload(self, server: ServerSide, upstream: UpstreamRequest) -> None:
        check = upstream.check_body
        async for data in self._request_body(_CHECKED_CHUNK_BYTES if check else CHUNK_BYTES):
            if check:
                check(data)
                await self._client.flow.take_turn()
            if not await _offer(server, h11.Data(data)):
                return
        if self._head.summary.has_body:
            await _offer(server, h11.EndOfMessage())

    async def _request_body(self, max_bytes: int) -> Body:
        if (held := self._held_body) is not None:
            for start in range(0, len(held), max_bytes):
                yield held[start : start + max_bytes]
        else:
            while isinstance(event := await self._client.next_event(max_bytes), h11.Data):
                yield bytes(event.data)

    async def _pass_on_half_close(self, server: ServerSide) -> None:
        """Or a client that gave up on a silent server would hold its place until it was idle."""
        await anyio.sleep(HALF_CLOSE_DELAY_S)
        await self._client.wait_for_half_close()
        with suppress(OSError):
            await server.half_close()

    async def _download(self, server: ServerSide, upstream: UpstreamRequest) -> bool:
        """Returns whether the server still takes what is left of the request's body."""
        while isinstance(event := await server.next_event(), h11.InformationalResponse):
            await self._pass_interim(event, upstream)
            if event.status_code == HTTPStatus.SWITCHING_PROTOCOLS:
                return False
        assert isinstance(event, h11.Response)
        has_body = messages.may_have_body(self._method, event) and not server.ended_with_head
        ends_by_closing = has_body and not messages.is_framed(event)
        response = UpstreamResponse(
            event.status_code,
            event.reason,
            self._hooks.response_headers(messages.end_to_end(event)),
            self._body(server, ends_by_closing=ends_by_closing) if has_body else None,
        )
        for step in upstream.steps:
            response = await step(response)
        is_early = self._head.summary.has_body and self._client.is_sending
        # A client that is not told would send its next request where its body is expected, or to a
        # connection that is about to be closed.
        is_last = self._client.awaits_continue or (
            is_early and (ends_by_closing or messages.will_close(event))
        )
        await self._pass_response(response, upstream, is_last=is_last)
        return not is_last or event.status_code < HTTPStatus.MULTIPLE_CHOICES

    async def _body(self, server: ServerSide, *, ends_by_closing: bool) -> Body:
        while isinstance(event := await server.next_event(), h11.Data):
            yield event.data
        assert isinstance(event, h11.EndOfMessage)
        # RFC 9112, section 9.8. Passed on, it would get an ending that vouches for it.
        if ends_by_closing and server.ended_abruptly:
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
        status, reason = event.status_code, upstream.scrub(event.reason)
        interim = h11.InformationalResponse(status_code=status, headers=headers, reason=reason)
        await self._client.send(interim)

    async def _pass_response(
        self, response: UpstreamResponse, upstream: UpstreamRequest, *, is_last: bool
    ) -> None:
        client, headers = self._client, upstream.scrubbed(response.headers)
        headers += [(b"Connection", b"close")] if is_last else []
        reason = upstream.scrub(response.reason)
        head = h11.Response(status_code=response.status, headers=headers, reason=reason)
        if response.body is None:
            return await client.send(head, h11.EndOfMessage())
        await client.send(head)
        async for data in response.body:
            if data:
                await client.send(h11.Data(data))
            if upstream.steps:  # They can make much of one chunk.
                await client.flow.take_turn()
        # One may be all that tells of a failure.
        kept = self._hooks.response_headers(self._trailers) if self._trailers else []
        if response.status == HTTPStatus.PARTIAL_CONTENT and upstream.steps:
            # The range may have been widened, and its checksum would give the margin away.
            kept = messages.without_prefixes(kept, messages.CONTENT_CHECKSUMS)
        trailers = upstream.scrubbed(client.trailers_taken(headers, kept))
        return await client.send(h11.EndOfMessage(headers=trailers))


async def _offer(server: ServerSide, *events: h11.Event) -> bool:
    """Whether it still listens. If not, it may have answered first, and reading will say."""
    try:
        await server.send(*events)
    except OSError:
        return False
    return True
