"""Taking requests from a client, in HTTP/1 or HTTP/2, and telling it of those that fail."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from http import HTTPStatus

import anyio
import anyio.lowlevel
import h11
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError

from policies.network.route import DeniedError
from sandbox_core.network.exchange import Exchange
from sandbox_core.network.http import OutageError, RelayHooks, RequestError
from sandbox_core.network.http1 import Http1Client, Http1Server
from sandbox_core.network.http2.connection import MAX_STREAMS, Http2Connection, Http2Stream
from sandbox_core.network.http2.frames import LimitError
from sandbox_core.network.http2.sides import Http2Client, ServerResetError
from sandbox_core.network.messages import MAX_REQUEST_HEAD_BYTES, BadRequestError
from sandbox_core.network.streams import Stream, tunnel
from sandbox_core.network.upstreams import Upstreams

_MALFORMED = "a request must be valid HTTP/1, with a head under 32 KiB"
_MALFORMED_2 = (
    f"a connection must be valid HTTP/2, with heads under 32 KiB and at most {MAX_STREAMS} streams"
)


class Http1Relay:
    def __init__(self, client: Stream, hooks: RelayHooks) -> None:
        self._client = Http1Client(client)
        self._hooks = hooks
        self._upstreams = Upstreams()
        self._method = b""

    async def run(self) -> None:
        """Until the client is done, or is refused. The caller still has to close the client."""
        try:
            await self._upstreams.during(self._serve)
            await self._client.stream.finish()
        except h11.RemoteProtocolError:
            if not self._client.parser.trailing_data[1]:  # Or else it has hung up halfway.
                await self._refuse(BadRequestError(_MALFORMED))
        except (BadRequestError, DeniedError, OutageError) as error:
            await self._refuse(error)

    async def _serve(self) -> None:
        while await self._exchange() and self._client.go_again():
            pass

    async def _exchange(self) -> bool:
        self._method = b""
        # In small steps, since h11 checks its limit only on a head that is not yet whole.
        request = await self._client.next_event(MAX_REQUEST_HEAD_BYTES // 8)
        if not isinstance(request, h11.Request):
            return False
        self._method = request.method
        exchange = Exchange(self._client, request, self._hooks)
        upstream = await exchange.admit()
        async with self._upstreams.use(upstream.server, self._hooks) as server:
            await exchange.relay(server, upstream)
            if self._client.parser.our_state is h11.SWITCHED_PROTOCOL:
                assert isinstance(server, Http1Server)
                await tunnel(self._client.hand_back(), server.hand_back(), upstream.scrub_frames)
        return True

    async def _refuse(self, error: RequestError) -> None:
        status, text = self._hooks.explain(error)
        if self._client.parser.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return  # Too late for words. The reset tells the client that it lacks something.
        body = f"firecell: {text}\n".encode()
        headers = [
            ("Content-Type", "text/plain; charset=utf-8"),
            ("Content-Length", str(len(body))),
            ("Connection", "close"),
        ]
        response = h11.Response(status_code=status, headers=headers, reason=status.phrase)
        data = [] if self._method == b"HEAD" else [h11.Data(body)]
        await self._client.send(response, *data, h11.EndOfMessage())
        await self._client.stream.finish()


class Http2Relay:
    """A request that is refused ends only its own stream."""

    def __init__(
        self,
        client: Stream,
        new_hooks: Callable[[], AbstractContextManager[RelayHooks]],
        explain: Callable[[RequestError], tuple[HTTPStatus, str]],
    ) -> None:
        """Each stream gets hooks of its own. Making them may raise DeniedError."""
        self._client = client
        self._new_hooks = new_hooks
        self._explain = explain
        self._upstreams = Upstreams()

    async def run(self) -> None:
        """Until the client is done, or is refused. The caller still has to close the client."""
        await self._upstreams.during(self._serve)
        await self._client.finish()

    async def _serve(self) -> None:
        def accept(stream: Http2Stream) -> None:
            tasks.start_soon(self._serve_stream, Http2Client(stream, connection.scheme))

        connection = Http2Connection(self._client, accept)
        try:
            async with anyio.create_task_group() as tasks:
                await connection.run()
        except ExceptionGroup as faults:
            raise faults.exceptions[0] from None
        if isinstance(connection.failure, LimitError):
            self._explain(BadRequestError(str(connection.failure)))
        elif isinstance(connection.failure, ProtocolError):
            self._explain(BadRequestError(_MALFORMED_2))

    async def _serve_stream(self, client: Http2Client) -> None:
        code: int = ErrorCodes.INTERNAL_ERROR
        try:
            with client.stream.scope:
                await self._exchange(client)
        except ServerResetError as error:
            self._explain(error)
            # It may say that the request is safe to repeat. Some clients take 0 for a whole answer.
            code = error.code or code
        except (BadRequestError, DeniedError, OutageError) as error:
            status, text = self._explain(error)
            if not client.has_answer:  # Or else it is too late for words.
                with suppress(OSError):
                    client.refuse(status, f"firecell: {text}")
        except (EOFError, OSError, LimitError, ProtocolError):
            if client.stream.failure is None:  # Or else the client has gone.
                raise
        finally:
            client.stream.close(code)

    async def _exchange(self, client: Http2Client) -> None:
        request = await client.request()
        await anyio.lowlevel.checkpoint_if_cancelled()
        with self._new_hooks() as hooks:
            exchange = Exchange(client, request, hooks)
            upstream = await exchange.admit()
            async with self._upstreams.use(upstream.server, hooks) as server:
                await exchange.relay(server, upstream)
