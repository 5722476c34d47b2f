"""The two ends of a connection in HTTP/1."""

from http import HTTPStatus

import anyio
import h11

from sandbox_core.network import messages
from sandbox_core.network.http import OutageError, UnreadableError, refusal_by_server
from sandbox_core.network.messages import Headers
from sandbox_core.network.streams import CHUNK_BYTES, Stream

# One chunk can hold thousands of tiny messages.
_EVENTS_PER_TURN = 16
# The type, flags and stream of the frame with which a server opens HTTP/2, after its length.
_SETTINGS_FRAME = b"\x04\0\0\0\0\0"


class _Http1Side:
    def __init__(self, stream: Stream, parser: h11.Connection) -> None:
        self.stream = stream
        self.flow = stream.flow
        self.parser = parser
        self._events = 0

    async def next_event(self, max_bytes: int = CHUNK_BYTES) -> object:
        self._events += 1
        if self._events % _EVENTS_PER_TURN == 0:
            await self.flow.take_turn()
        while (event := self.parser.next_event()) is h11.NEED_DATA:
            self.parser.receive_data(await self.stream.receive(max_bytes))
        return event

    async def send(self, *events: h11.Event) -> None:
        parts = (self.parser.send_with_data_passthrough(event) or () for event in events)
        if data := b"".join(piece for part in parts for piece in part):
            await self.stream.send(data)

    def go_again(self) -> bool:
        """Make ready for another request, if the last one allows that."""
        is_done = self.parser.our_state is h11.DONE and self.parser.their_state is h11.DONE
        if is_done:
            self.parser.start_next_cycle()
        return is_done

    def hand_back(self) -> Stream:
        self.stream.unread(self.parser.trailing_data[0])
        return self.stream


class Http1Client(_Http1Side):
    def __init__(self, stream: Stream) -> None:
        super().__init__(stream, h11.Connection(h11.SERVER, messages.MAX_REQUEST_HEAD_BYTES))

    @property
    def awaits_continue(self) -> bool:
        return self.parser.they_are_waiting_for_100_continue

    @property
    def is_sending(self) -> bool:
        return self.parser.their_state is h11.SEND_BODY

    @property
    def _is_old(self) -> bool:
        return self.parser.their_http_version == b"1.0"

    async def send(self, *events: h11.Event) -> None:
        first = events[0]
        is_interim = isinstance(first, h11.InformationalResponse) and (
            first.status_code != HTTPStatus.SWITCHING_PROTOCOLS
        )
        if not (is_interim and self._is_old):
            await super().send(*events)

    def trailers_taken(self, head: Headers, trailers: Headers) -> Headers:
        """Clients look only for those that were announced, which gRPC's never are."""
        if self._is_old or messages.length_bytes(head) is not None:
            return []
        announced = messages.tokens(head, b"trailer")
        return [each for each in trailers if messages.is_grpc(head) or each[0].lower() in announced]

    async def wait_for_half_close(self) -> None:
        if self.parser.trailing_data[0] or await self.stream.peek():
            await anyio.sleep_forever()


class Http1Server(_Http1Side):
    ended_with_head = False

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream, h11.Connection(h11.CLIENT, messages.MAX_RESPONSE_HEAD_BYTES))

    @property
    def ended_abruptly(self) -> bool:
        return self.stream.ended_abruptly

    async def next_event(self, max_bytes: int = CHUNK_BYTES) -> object:
        try:
            return await super().next_event(max_bytes)
        except (OSError, h11.RemoteProtocolError) as error:
            if self.parser.trailing_data[0].startswith(_SETTINGS_FRAME, 3):
                raise UnreadableError(
                    "the server speaks only HTTP/2, and the client did not insist on it",
                    "Have the client speak only HTTP/2, as a gRPC client does.",
                ) from error
            broke_off = OutageError("the server broke off, or did not speak HTTP/1")
            raise refusal_by_server(error) or broke_off from error

    async def half_close(self) -> None:
        await self.stream.send_eof()

    def go_again(self) -> bool:
        return not self.parser.trailing_data[0] and super().go_again()

    def close(self) -> None:
        if self.parser.our_state is not h11.SEND_BODY:  # Half a body ends in a reset.
            self.stream.linger()
        self.stream.close()
