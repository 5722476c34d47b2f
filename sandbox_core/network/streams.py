"""Byte streams for the proxy, plain and with TLS.

anyio's own are not used because the proxy needs three things that they lack: to put bytes back
after looking at them, to close one direction of TLS, and to move many TLS records in one step.

A stream ends in a reset unless `finish` was called. So a peer can tell a connection that was cut,
by policy or by the daemon's death, from one that came to its end.
"""

import socket
import ssl
import struct
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import anyio
import anyio.lowlevel

from sandbox_core.concurrency.tasks import all_of

CHUNK_BYTES = 128 * 1024
# How long a peer that is being seen off may be silent, and how long it may go on sending.
_FINISH_SILENCE_S = 2
_FINISH_S = 30
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_END_ON_CLOSE = struct.pack("ii", 0, 0)


class FairScheduler:
    """Lets one machine do one piece of work at a time, with a turn of the event loop between.

    However many connections it opens, it then delays a tool call no more than one would.
    """

    def __init__(self) -> None:
        self._queue = anyio.Lock(fast_acquire=True)

    async def take(self) -> None:
        async with self._queue:
            await anyio.lowlevel.checkpoint()


class Flow:
    """Shared by both sides of a connection. `scope` ends it, also when nothing moves for long."""

    def __init__(
        self, scheduler: FairScheduler, idle_timeout_s: float, on_traffic: Callable[[], None]
    ) -> None:
        self.take_turn = scheduler.take
        self.on_traffic = on_traffic
        self._idle_timeout_s = idle_timeout_s
        self._moved_at = anyio.current_time()
        self.scope = anyio.CancelScope(deadline=self._moved_at + idle_timeout_s)

    def set_idle_timeout(self, idle_timeout_s: float) -> None:
        self._idle_timeout_s = idle_timeout_s
        self.scope.deadline = self._moved_at + idle_timeout_s

    def moved(self) -> None:
        now = anyio.current_time()
        # Moving a deadline costs more than moving a chunk.
        if now - self._moved_at > 0.1:
            self._moved_at, self.scope.deadline = now, now + self._idle_timeout_s
            self.on_traffic()


class Stream(ABC):
    """Every failure is an OSError. One task may receive while another sends."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self._unread = b""
        # Whether it ended with no farewell, where its protocol has one.
        self.ended_abruptly = False
        # By its name in ALPN, if both ends have agreed on one.
        self.protocol: str | None = None

    async def receive(self, max_bytes: int = CHUNK_BYTES) -> bytes:
        """Empty at the end of the stream. Cancelling loses nothing."""
        data = self._unread or await self._receive()
        self._unread = data[max_bytes:]
        return data[:max_bytes]

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread

    async def peek(self) -> bytes:
        data = await self.receive()
        self.unread(data)
        return data

    def is_quiet(self) -> bool:
        """Whether the peer has neither said more nor hung up."""
        return not self._unread

    async def finish(self) -> None:
        """End in good order. Closing with input unread would reset, and lose what was sent."""
        last_moment = anyio.current_time() + _FINISH_S
        with suppress(OSError), anyio.move_on_after(_FINISH_SILENCE_S) as scope:
            await self.send_eof()
            self.linger()
            while await self.receive():
                scope.deadline = min(last_moment, anyio.current_time() + _FINISH_SILENCE_S)

    @abstractmethod
    async def _receive(self) -> bytes: ...

    @abstractmethod
    async def send(self, data: bytes) -> None: ...

    @abstractmethod
    async def send_eof(self) -> None: ...

    @abstractmethod
    def linger(self) -> None:
        """Have `close` deliver what is left to send, instead of resetting."""

    @abstractmethod
    def close(self) -> None: ...


class TcpStream(Stream):
    """Owns its socket."""

    def __init__(self, connected: socket.socket, flow: Flow) -> None:
        super().__init__(flow)
        self._socket = connected
        self._drained = False
        self._broken_off = False
        # The kernel tells of a reset once. If `send` is told, reading would find a clean end.
        self._was_reset = False
        # Told of all that is about to be sent, and may forbid it by raising.
        self.meter: Callable[[int], None] | None = None
        connected.setblocking(False)
        if connected.family != socket.AF_UNIX:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        reset_on_close(connected)

    async def _receive(self) -> bytes:
        while True:
            if self._drained:
                await anyio.wait_readable(self._socket)
            await self.flow.take_turn()
            if self._broken_off:
                raise ConnectionResetError
            try:
                data = self._socket.recv(CHUNK_BYTES)
            except BlockingIOError:
                self._drained = True
            else:
                if self._was_reset and not data:
                    raise ConnectionResetError
                self._drained = len(data) < CHUNK_BYTES
                self.flow.moved()
                return data

    async def send(self, data: bytes) -> None:
        if self.meter is not None:
            self.meter(len(data))
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self._socket.send(rest) :]
            except BlockingIOError:
                await anyio.wait_writable(self._socket)
                self.flow.moved()
            except ConnectionResetError:
                self._was_reset = True
                raise

    async def send_eof(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def is_quiet(self) -> bool:
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError) and super().is_quiet()
        return False

    def abort(self) -> None:
        """From any task, for a peer that has gone without a word. The owner must still close it."""
        self._broken_off = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def linger(self) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _END_ON_CLOSE)

    def close(self) -> None:
        self._socket.close()


class TlsStream(Stream):
    """Closing it closes `inner`."""

    def __init__(self, inner: Stream, context: ssl.SSLContext, server_name: str | None) -> None:
        """With a `server_name`, this is the client's end. Call `handshake` first."""
        super().__init__(inner.flow)
        self._inner = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(
            self._incoming, self._outgoing, server_name is None, server_name
        )
        self._ended = False

    async def handshake(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._flush()
                if not (data := await self._inner.receive()):
                    raise ConnectionResetError from None
                self._incoming.write(data)
            else:
                self.protocol = self._tls.selected_alpn_protocol()
                return await self._flush()

    def peer_certificate(self) -> bytes:
        """In DER. Empty if it showed none."""
        return self._tls.getpeercert(binary_form=True) or b""

    async def _receive(self) -> bytes:
        while not (data := self._decrypt()) and not self._ended:
            # Many servers hang up without TLS's own farewell, so the reader has to judge that.
            if not (records := await self._inner.receive()):
                self.ended_abruptly = True
                break
            self._incoming.write(records)
        return data

    def _decrypt(self) -> bytes:
        parts = []
        try:
            while part := self._tls.read(16 * 1024):
                parts.append(part)
            self._ended = True
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self._ended = True
        # Each key update that a peer asks for waits here until something is sent.
        if self._outgoing.pending > CHUNK_BYTES:
            raise ConnectionAbortedError
        return b"".join(parts)

    async def send(self, data: bytes) -> None:
        self._tls.write(data)
        await self._flush()

    async def send_eof(self) -> None:
        # OpenSSL would take any record that it finds while shutting down for an error.
        self._unread += self._decrypt()
        with suppress(ssl.SSLWantReadError):
            self._tls.unwrap()
        await self._flush()
        await self._inner.send_eof()

    async def _flush(self) -> None:
        if self._outgoing.pending:
            await self._inner.send(self._outgoing.read())

    def is_quiet(self) -> bool:
        waiting = self._ended or self._incoming.pending
        return not waiting and super().is_quiet() and self._inner.is_quiet()

    def linger(self) -> None:
        self._inner.linger()

    def close(self) -> None:
        self._inner.close()


def reset_on_close(connected: socket.socket) -> None:
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)


async def tunnel(
    one: Stream,
    other: Stream,
    to_one: Callable[[AsyncIterator[bytes]], AsyncIterator[bytes]] = aiter,
) -> None:
    """Copy each into the other, until both directions have ended. One can outlast the other.

    What `other` sends goes through `to_one`.
    """
    await all_of(lambda: _copy(_chunks(one), other), lambda: _copy(to_one(_chunks(other)), one))
    one.linger()
    other.linger()


async def _chunks(source: Stream) -> AsyncIterator[bytes]:
    while data := await source.receive():
        yield data


async def _copy(source: AsyncIterator[bytes], sink: Stream) -> None:
    async for data in source:
        try:
            await sink.send(data)
        except ConnectionError:
            # Its last words may be on their way. The other direction brings them, and the end.
            return
    with suppress(OSError):
        await sink.send_eof()
