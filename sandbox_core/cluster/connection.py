"""A connection to a node: mutual TLS, a request, its reply, and then frames or a tunnel."""

import socket
import ssl
import struct
from contextlib import ExitStack
from ipaddress import ip_address
from typing import Literal

import anyio
from pydantic import BaseModel

from sandbox_core.network import uplink
from sandbox_core.network.http import OutageError
from sandbox_core.network.streams import FairScheduler, Flow, TcpStream, TlsStream
from sandbox_core.rpc.protocol import MAX_MESSAGE_BYTES, Message
from sandbox_core.system.addresses import Address

VERSION = 2
HANDSHAKE_TIMEOUT_S = 10
# A node hangs up on a connection that has had no call for this long.
IDLE_TIMEOUT_S = 120
UNREACHABLE = "the machine's host cannot be reached"

_FRAME_TIMEOUT_S = 60
# A tunnel's reply waits for its machine to wake.
_TUNNEL_REPLY_TIMEOUT_S = 120
# Well within what a node takes of connections that have yet to show a certificate.
_HANDSHAKES_AT_ONCE = 16
_LENGTH = struct.Struct(">I")


class ConnectRequest(BaseModel):
    """`calls` and `port` are for the coordinator alone, `transfer` and `service` for nodes."""

    version: int = VERSION
    purpose: Literal["calls", "port", "transfer", "service"]
    # The port's label, the transfer's ticket or the service's id.
    key: str = ""
    # Toward a service: its port, and the networks on which it was found.
    port: int = 0
    networks: tuple[str, ...] = ()


class ConnectReply(BaseModel):
    refusal: str | None = None


class NodeConnection:
    """Owns its socket. Every failure is an OSError, also when a frame takes too long."""

    def __init__(
        self, connected: socket.socket, context: ssl.SSLContext, flow: Flow | None = None
    ) -> None:
        self.flow = flow or Flow(FairScheduler(), IDLE_TIMEOUT_S, lambda: None)
        server_name = None if context.protocol == ssl.PROTOCOL_TLS_SERVER else "node"
        self.stream = TlsStream(TcpStream(connected, self.flow), context, server_name)

    async def send_frame(self, data: bytes) -> None:
        with anyio.fail_after(_FRAME_TIMEOUT_S):
            await self.stream.send(_LENGTH.pack(len(data)) + data)

    async def receive_frame(self, timeout_s: float = _FRAME_TIMEOUT_S) -> bytes:
        with anyio.fail_after(timeout_s):
            (size_bytes,) = _LENGTH.unpack(await self._receive_exactly(_LENGTH.size))
            if size_bytes > MAX_MESSAGE_BYTES:
                raise ConnectionAbortedError("a frame is too large")
            return await self._receive_exactly(size_bytes)

    async def _receive_exactly(self, size_bytes: int) -> bytes:
        data = bytearray()
        while len(data) < size_bytes:
            if not (part := await self.stream.receive(size_bytes - len(data))):
                raise ConnectionResetError
            data += part
        return bytes(data)

    async def send(self, message: BaseModel) -> None:
        await self.send_frame(message.model_dump_json().encode())

    async def receive(self, kind: type[Message], timeout_s: float = _FRAME_TIMEOUT_S) -> Message:
        return kind.model_validate_json(await self.receive_frame(timeout_s))

    async def wait_for_more(self) -> None:
        await self.stream.peek()

    def close(self) -> None:
        self.stream.close()


class NodeDialer:
    """To one node. The caller owns each connection."""

    def __init__(self, address: str, context: ssl.SSLContext) -> None:
        self.address = address
        self._context = context
        self._handshakes = anyio.CapacityLimiter(_HANDSHAKES_AT_ONCE)

    async def dial(self, request: ConnectRequest, flow: Flow | None = None) -> NodeConnection:
        """Raises OSError, or OutageError with the node's refusal."""
        host, port = Address.parse(self.address)
        with ExitStack() as unless_returned:
            with anyio.fail_after(HANDSHAKE_TIMEOUT_S):
                async with self._handshakes:
                    connected = await uplink.connect(ip_address(host), port)
                    unless_returned.enter_context(connected)
                    connection = NodeConnection(connected, self._context, flow)
                    await connection.stream.handshake()
                    await connection.send(request)
            timeout_s = _TUNNEL_REPLY_TIMEOUT_S if flow else HANDSHAKE_TIMEOUT_S
            reply = await connection.receive(ConnectReply, timeout_s)
            if reply.refusal is not None:
                raise OutageError(reply.refusal)
            unless_returned.pop_all()
        return connection

    async def open_tunnel(self, request: ConnectRequest, flow: Flow) -> TlsStream:
        """To a server in a guest. Raises OutageError."""
        try:
            return (await self.dial(request, flow)).stream
        except OSError:
            raise OutageError(UNREACHABLE) from None
