"""One connection in HTTP/2 and its streams, at either end.

A stream's window opens only as its data is passed on, so that window is all that it can make the
proxy hold. The connection's window opens at once, so a stream that is stalled holds up no other.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import anyio
import hpack
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes, Settings

from policies.network.route import DeniedError
from sandbox_core.concurrency.tasks import first_of
from sandbox_core.network import messages
from sandbox_core.network.http2.frames import (
    HEADER_BYTES,
    MAX_FRAME_BYTES,
    PREFACE,
    FrameReader,
    FrameType,
    LimitError,
)
from sandbox_core.network.messages import Headers
from sandbox_core.network.streams import CHUNK_BYTES, Stream, TlsStream

MAX_STREAMS = 100
# A server is far away, and a guest is near.
SERVER_WINDOW_BYTES = 1024 * 1024
GUEST_WINDOW_BYTES = 256 * 1024
# Streams that are reset before they are answered, and changes of settings. Each costs a peer next
# to nothing, and the first would pass the flood on to a server.
MAX_DISRUPTIONS = 500
DISRUPTION_PERIOD_S = 10
_MAX_SETTINGS = 64
_MAX_UNREAD_HEADS = 16
# Beyond this a peer is not read, so one that only asks, as with PING, and never listens must wait.
_MAX_UNSENT_BYTES = 4 * CHUNK_BYTES
_CONNECTION_WINDOW_BYTES = 16 * 1024 * 1024
_CLOSING_S = 2

# At a lower level it logs headers, and so secrets.
logging.getLogger("hpack").setLevel(logging.INFO)


class ResetError(ConnectionResetError):
    """The peer has ended one stream."""

    def __init__(self, code: int) -> None:
        self.code = code


class _PlainEncoder(hpack.Encoder):
    """With no compression, a secret's likeness to a guest's guess changes no length.

    Nor can a peer grow the table, and hpack's Huffman coder takes quadratic time.
    """

    def encode(self, headers: Iterable[Any], huffman: bool = False) -> bytes:
        return super().encode([hpack.NeverIndexedHeaderTuple(*each) for each in headers], huffman)


class _Codec(H2Connection):
    MAX_CLOSED_STREAMS = 1024


class _Signal:
    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    async def wait_until(self, is_ready: Callable[[], object]) -> None:
        while not is_ready():
            self._event = self._event or anyio.Event()
            await self._event.wait()

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None


class Http2Connection:
    def __init__(self, stream: Stream, accept: "Callable[[Http2Stream], None] | None") -> None:
        """With `accept`, which is given each request's stream, this is the server's end."""
        self.flow = stream.flow
        self.scheme = b"https" if isinstance(stream, TlsStream) else b"http"
        self.streams: set[Http2Stream] = set()
        # Why it has ended.
        self.failure: Exception | None = None
        self._stream = stream
        self._accept = accept
        self._by_id: dict[int, Http2Stream] = {}
        self._unsent = bytearray()
        self._unacknowledged_bytes = 0
        self._changed = _Signal()
        self._has_settings = self._is_going_away = False
        self._disruptions = deque[float](maxlen=MAX_DISRUPTIONS)
        self.window_bytes = GUEST_WINDOW_BYTES if accept else SERVER_WINDOW_BYTES
        head_bytes = messages.MAX_REQUEST_HEAD_BYTES if accept else messages.MAX_RESPONSE_HEAD_BYTES
        self._frames = FrameReader(stream, head_bytes)
        self.codec = _Codec(H2Configuration(client_side=not accept))
        self.codec.encoder = _PlainEncoder()
        self.codec.decoder.max_header_list_size = head_bytes
        settings = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.INITIAL_WINDOW_SIZE: self.window_bytes,
            SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: head_bytes,
        }
        self.codec.local_settings = Settings(not accept, settings)
        self.codec.initiate_connection()
        self.codec.increment_flow_control_window(_CONNECTION_WINDOW_BYTES)
        self.flush()

    @property
    def has_room(self) -> bool:
        most = self.codec.remote_settings.max_concurrent_streams
        is_ending = self.failure or self._is_going_away
        return self._has_settings and not is_ending and len(self.streams) < most

    async def wait_for_settings(self) -> None:
        await self._changed.wait_until(lambda: self._has_settings or self.failure)

    async def run(self) -> None:
        """Until it has a `failure`. The caller still has to close the stream."""

        async def read() -> None:
            await first_of(self._read, lambda: self._changed.wait_until(lambda: self.failure))
            await anyio.sleep(_CLOSING_S)

        await first_of(read, self._write)

    def end(self, failure: Exception, code: int = ErrorCodes.NO_ERROR) -> None:
        if self.failure is None:
            self.failure = failure
            if not isinstance(failure, ProtocolError):  # The library has said its own farewell.
                self.codec.close_connection(code)
            for stream in self.streams:
                stream.fail(failure)
            self.flush()

    def flush(self) -> None:
        self._unsent += self.codec.data_to_send()
        self._changed.notify()

    async def wait_to_send(self, is_ready: Callable[[], object]) -> None:
        await self._changed.wait_until(
            lambda: self.failure or (len(self._unsent) < CHUNK_BYTES and is_ready())
        )

    def register(self, stream: "Http2Stream", stream_id: int) -> None:
        stream.id, self._by_id[stream_id] = stream_id, stream

    def forget(self, stream: "Http2Stream") -> None:
        self.streams.discard(stream)
        self._by_id.pop(stream.id, None)

    async def _write(self) -> None:
        while self._unsent or not self.failure:
            await self._changed.wait_until(lambda: self._unsent or self.failure)
            data, self._unsent = bytes(self._unsent), bytearray()
            self._changed.notify()
            try:
                with suppress(OSError):  # The peer's last words may be on their way.
                    await self._stream.send(data)
            except DeniedError as error:
                return self.end(error)
        return None

    async def _read(self) -> None:
        try:
            if self._accept:
                self.codec.receive_data(await self._frames.take(len(PREFACE)))
            while True:
                await self._changed.wait_until(lambda: len(self._unsent) < _MAX_UNSENT_BYTES)
                kind, frame = await self._frames.next_frame()
                if self.failure:
                    return
                if kind == FrameType.GOAWAY:
                    self._go_away(int.from_bytes(frame[HEADER_BYTES : HEADER_BYTES + 4]))
                else:
                    for event in self.codec.receive_data(frame):
                        self._handle(event)
                self.flush()
        except LimitError as error:
            self.end(error, ErrorCodes.ENHANCE_YOUR_CALM)
        except (EOFError, OSError, ProtocolError) as error:
            self.end(error)

    def _go_away(self, last_id: int) -> None:
        """The library would take no frame after this one, though streams may still finish."""
        self._is_going_away = True
        for stream in self.streams:
            if not self._accept and not 0 < stream.id <= last_id:
                stream.fail(ResetError(ErrorCodes.REFUSED_STREAM))

    def _handle(self, event: events.Event) -> None:
        if isinstance(event, events.RemoteSettingsChanged):
            self._has_settings = True
            self._count_disruption()
            if len(self.codec.remote_settings) > _MAX_SETTINGS:
                raise LimitError(f"a connection may have at most {_MAX_SETTINGS} settings")
        elif isinstance(event, events.RequestReceived) and self._accept:
            self.register(accepted := Http2Stream(self), event.stream_id)
            self._accept(accepted)
        elif isinstance(event, events.DataReceived):
            self._unacknowledged_bytes += event.flow_controlled_length
            if self._unacknowledged_bytes >= _CONNECTION_WINDOW_BYTES // 4:
                self.codec.increment_flow_control_window(self._unacknowledged_bytes)
                self._unacknowledged_bytes = 0
        if stream := self._by_id.get(getattr(event, "stream_id", 0)):
            if isinstance(event, events.StreamReset) and not stream.has_sent_head:
                self._count_disruption()
            stream.handle(event)

    def _count_disruption(self) -> None:
        now, times = anyio.current_time(), self._disruptions
        if len(times) == MAX_DISRUPTIONS and now - times[0] < DISRUPTION_PERIOD_S:
            raise LimitError(
                f"a connection may cancel at most {MAX_DISRUPTIONS} requests or settings in "
                f"{DISRUPTION_PERIOD_S} s"
            )
        times.append(now)


class Http2Stream:
    """Its owner must close it. What had arrived before a failure can still be received."""

    def __init__(self, connection: Http2Connection) -> None:
        self.flow = connection.flow
        # Given by the first head, since streams must open in the order of their numbers.
        self.id = 0
        # Cancelled when it fails.
        self.scope = anyio.CancelScope()
        self.failure: Exception | None = None
        self.trailers: Headers = []
        self.has_sent_head = False
        self._connection = connection
        self._codec = connection.codec
        self._heads = deque[tuple[Headers, bool]]()
        self._data = bytearray()
        self._unacknowledged_bytes = 0
        self._has_sent_end = self._has_received_end = False
        self._changed = _Signal()
        connection.streams.add(self)

    def handle(self, event: events.Event) -> None:
        match event:
            case events.RequestReceived() | events.ResponseReceived():
                self._heads.append((_pairs(event.headers), event.stream_ended is not None))
            case events.InformationalResponseReceived() if len(self._heads) < _MAX_UNREAD_HEADS:
                self._heads.append((_pairs(event.headers), False))
            case events.DataReceived():
                self._data += event.data
                self._acknowledge(event.flow_controlled_length - len(event.data))  # Padding
            case events.TrailersReceived():
                self.trailers = _pairs(event.headers)
            case events.StreamEnded():
                self._has_received_end = True
            case events.StreamReset():
                self.fail(ResetError(event.error_code))
        self._changed.notify()

    def fail(self, failure: Exception) -> None:
        self.failure = self.failure or failure
        self.scope.cancel()
        self._changed.notify()

    async def receive_head(self) -> tuple[Headers, bool]:
        """With whether the stream ends there."""
        await self._changed.wait_until(lambda: self._heads or self.failure)
        if not self._heads and self.failure:
            raise self.failure
        return self._heads.popleft()

    async def receive(self, max_bytes: int) -> bytes:
        """Empty at its end."""
        await self._changed.wait_until(lambda: self._data or self._has_received_end or self.failure)
        if not self._data and not self._has_received_end and self.failure:
            raise self.failure
        if self._data:
            await self.flow.take_turn()
        data = bytes(self._data[:max_bytes])
        del self._data[:max_bytes]
        self._acknowledge(len(data))
        return data

    def _acknowledge(self, size_bytes: int) -> None:
        self._unacknowledged_bytes += size_bytes
        is_due = self._unacknowledged_bytes >= self._connection.window_bytes // 4
        if is_due and self._is_open:
            self._codec.increment_flow_control_window(self._unacknowledged_bytes, self.id)
            self._unacknowledged_bytes = 0
            self._connection.flush()

    @property
    def _is_open(self) -> bool:
        """The library's word, which can be ahead of the events that it has yet to hand over."""
        known = self._codec.streams.get(self.id)
        return known is not None and not known.closed and not self._connection.failure

    @property
    def sendable_bytes(self) -> int:
        """How much `put` may be given."""
        return min(self._codec.local_flow_control_window(self.id), CHUNK_BYTES)

    async def send_head(self, headers: Headers, *, ends: bool) -> None:
        """Or trailers. Raises OSError."""
        await self._connection.wait_to_send(lambda: True)
        self.put_head(headers, ends=ends)

    async def send(self, data: bytes) -> None:
        """Raises OSError."""
        rest = memoryview(data)
        while rest:
            await self._connection.wait_to_send(lambda: self.failure or self.sendable_bytes > 0)
            self._check()
            size_bytes = self.sendable_bytes
            self.put(rest[:size_bytes])
            rest = rest[size_bytes:]

    def put_head(self, headers: Headers, *, ends: bool) -> None:
        self._check()
        if not self.id:
            self._connection.register(self, self._codec.get_next_available_stream_id())
        if headers:
            self._codec.send_headers(self.id, headers, end_stream=ends)
        else:
            self._codec.end_stream(self.id)
        self.has_sent_head, self._has_sent_end = True, ends
        self._connection.flush()

    def put(self, data: bytes | memoryview) -> None:
        for start in range(0, len(data), MAX_FRAME_BYTES):
            self._codec.send_data(self.id, data[start : start + MAX_FRAME_BYTES])
        self._connection.flush()

    def _check(self) -> None:
        if self.failure:
            raise BrokenPipeError

    def close(self, code: int = ErrorCodes.CANCEL) -> None:
        """With a reset, unless both directions have ended."""
        if self._is_open:
            has_answered = self._has_sent_end and not self._codec.config.client_side
            self._codec.reset_stream(self.id, ErrorCodes.NO_ERROR if has_answered else code)
        self.fail(ResetError(code))
        self._connection.forget(self)
        self._connection.flush()


def _pairs(headers: Iterable[tuple[Any, Any]]) -> Headers:
    return [(name, value) for name, value in headers]
