"""Connections into a guest. Its agent opens them from inside, when asked, and shows a token."""

import secrets
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import anyio

from sandbox_core.guest.agent.protocol import TOKEN_BYTES
from sandbox_core.network.http import OutageError
from sandbox_core.network.streams import Flow, TcpStream

MAX_UNKNOWN = 256
CONNECT_TIMEOUT_S = 15


@dataclass
class _Pending:
    flow: Flow
    connected: anyio.Event = field(default_factory=anyio.Event)
    stream: TcpStream | None = None


class ReverseConnections:
    def __init__(self) -> None:
        self._pending: dict[bytes, _Pending] = {}
        self._unknown = 0

    async def expect(self, invite: Callable[[bytes], Awaitable[None]], flow: Flow) -> TcpStream:
        """`invite` passes a token to the agent. The caller owns the stream."""
        token = secrets.token_bytes(TOKEN_BYTES)
        pending = self._pending[token] = _Pending(flow)
        try:
            await invite(token)
            with anyio.move_on_after(CONNECT_TIMEOUT_S):
                await pending.connected.wait()
            if pending.stream is None:
                raise OutageError("the machine did not take the connection")
            return pending.stream
        except BaseException:
            if pending.stream is not None:
                pending.stream.close()
            raise
        finally:
            self._pending.pop(token, None)

    async def identify(self, accepted: socket.socket) -> TcpStream | None:
        """Takes the socket over. The result belongs to whoever expected it."""
        self._unknown += 1
        with accepted:
            try:
                token = await _token(accepted) if self._unknown <= MAX_UNKNOWN else b""
            finally:
                self._unknown -= 1
            pending = self._pending.pop(token, None)
            if pending is None:
                return None
            pending.stream = TcpStream(socket.socket(fileno=accepted.detach()), pending.flow)
            pending.connected.set()
            return pending.stream


async def _token(accepted: socket.socket) -> bytes:
    token = b""
    accepted.setblocking(False)
    with anyio.move_on_after(CONNECT_TIMEOUT_S):
        while len(token) < TOKEN_BYTES:
            await anyio.wait_readable(accepted)
            if not (data := accepted.recv(TOKEN_BYTES - len(token))):
                break
            token += data
    return token
