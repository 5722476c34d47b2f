"""The daemon's sockets inside one engine's network namespace. All that a guest sends ends here."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import anyio

from sandbox_core.concurrency.descriptors import close_after_waiters
from sandbox_core.engines.errors import EngineError
from sandbox_core.engines.launch_plan import MAX_MESSAGE_BYTES

Sender = tuple[str, int]
_MAX_QUERY_BYTES = 4096
_T = TypeVar("_T")


class Listeners:
    """Until `collect` and after `close`, waiting on them raises anyio.ClosedResourceError."""

    def __init__(self) -> None:
        self._sockets: dict[str, socket.socket] = {}

    def expect_on(self, connection: socket.socket) -> None:
        """Takes over the connection on which the launcher sends them."""
        connection.setblocking(False)
        self._sockets["connection"] = connection

    async def collect(self) -> None:
        """The caller sets the deadline."""
        message, descriptors, _, _ = await self._when_readable(
            "connection", lambda connection: socket.recv_fds(connection, MAX_MESSAGE_BYTES, 2)
        )
        self.close()
        for name, descriptor in zip(("tcp", "dns"), descriptors, strict=False):
            os.set_inheritable(descriptor, False)
            self._sockets[name] = socket.socket(fileno=descriptor)
            self._sockets[name].setblocking(False)
        if "dns" not in self._sockets:
            raise EngineError(
                f"its network could not be made ({message.decode() or 'the launcher ended'}); "
                "the host needs the kernel modules nf_tables and nft_tproxy"
            )

    async def accept(self) -> socket.socket:
        """Its own address is the one that the guest dialled. The caller owns it."""
        return (await self._when_readable("tcp", socket.socket.accept))[0]

    async def receive_query(self) -> tuple[bytes, Sender]:
        return await self._when_readable("dns", lambda dns: dns.recvfrom(_MAX_QUERY_BYTES))

    def send_reply(self, packet: bytes, sender: Sender) -> None:
        """If it cannot go at once it is dropped, and the guest asks again."""
        with suppress(OSError, KeyError):
            self._sockets["dns"].sendto(packet, sender)

    async def _when_readable(self, name: str, read: Callable[[socket.socket], _T]) -> _T:
        while name in self._sockets:
            try:
                return read(self._sockets[name])
            except BlockingIOError:
                await anyio.wait_readable(self._sockets[name])
        raise anyio.ClosedResourceError

    def close(self) -> None:
        while self._sockets:
            _, each = self._sockets.popitem()
            close_after_waiters(each.fileno(), each.close)
