"""Joins a server in the guest, or the client of a forwarded port, to the host's gateway.

The host never dials a guest: it could not reach a server on the guest's own localhost that way.
"""

import errno
import select
import socket
import struct

from .loop import Loop
from .protocol import FORWARD_ADDRESS, GATEWAY_PORT, GUEST_ADDRESS, HOST_ADDRESS, RefusedError

_MAX_RELAYS = 1024
_CHUNK_BYTES = 64 * 1024
_CHUNKS_PER_TURN = 4
_REFUSAL_WAIT_MS = 200
_EVENTS = select.EPOLLIN | select.EPOLLOUT | select.EPOLLET
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class _Flow:
    """One direction."""

    def __init__(self, source: socket.socket, sink: socket.socket, first: bytes = b"") -> None:
        self._source = source
        self._sink = sink
        self._unsent = first
        self.ended = False

    def move(self) -> bool:
        """Whether more could be moved at once. Raises OSError if the source has broken."""
        for _ in range(_CHUNKS_PER_TURN):
            try:
                if not self.ended:
                    self._pass_on(self._unsent or self._source.recv(_CHUNK_BYTES))
            except BlockingIOError:
                return False
        return not self.ended

    def _pass_on(self, data: bytes) -> None:
        self._unsent = data
        try:
            if data:
                self._unsent = data[self._sink.send(data) :]
                return
            self._sink.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            raise
        except OSError:
            pass  # Its last words may be on their way, in the other direction.
        self.ended = True


class Relays:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._count = 0

    def open(self, port: int, token: bytes, *, localhost: bool) -> None:
        server = _connect(
            ("127.0.0.1", "::1", GUEST_ADDRESS) if localhost else (GUEST_ADDRESS,), port
        )
        self._join(server, HOST_ADDRESS, GATEWAY_PORT, token)

    def forward(self, client: socket.socket, port: int) -> None:
        client.setblocking(False)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._join(client, FORWARD_ADDRESS, port, b"")

    def _join(self, local: socket.socket, address: str, port: int, first: bytes) -> None:
        """Takes the socket over."""
        try:
            if self._count >= _MAX_RELAYS:
                raise RefusedError("too_many_connections")
            host = _connect((address,), port)
        except BaseException:
            local.close()
            raise
        flows = (_Flow(local, host, first), _Flow(host, local))

        def pump() -> None:
            if host.fileno() < 0:
                return
            try:
                if sum(flow.move() for flow in flows):
                    self._loop.call_later(0, pump)
            except OSError:
                self._close(local, host, reset=True)
            else:
                if all(flow.ended for flow in flows):
                    self._close(local, host, reset=False)

        self._count += 1
        for each in (local, host):
            self._loop.watch(each.fileno(), _EVENTS, pump)

    def _close(self, *sockets: socket.socket, reset: bool) -> None:
        self._count -= 1
        for each in sockets:
            self._loop.unwatch(each.fileno())
            if reset:
                each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            each.close()


def _connect(addresses: tuple[str, ...], port: int) -> socket.socket:
    """Within the guest a refusal is known at once, or on gVisor a moment later."""
    for address in addresses:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        client = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        number = client.connect_ex((address, port))
        if number == errno.EINPROGRESS:
            if address not in (HOST_ADDRESS, FORWARD_ADDRESS):
                outcome = select.poll()
                outcome.register(client, select.POLLOUT)
                outcome.poll(_REFUSAL_WAIT_MS)
            number = client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if not number:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return client
        client.close()
    raise RefusedError("not_listening")
