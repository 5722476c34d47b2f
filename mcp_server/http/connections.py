"""The deadlines and the cap that uvicorn lacks, applied to its sockets from outside.

uvicorn waits for ever for a request's head, and for a client to read. Its own cap on connections
turns away the newcomer, so that a few thousand idle sockets would keep everybody out. Here it is
the longest-idle connection that makes room, or one whose request has not been admitted.
"""

import asyncio
import resource
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from sandbox_core.concurrency.clock import real_seconds

MAX_CONNECTIONS = 8192
# For the TLS handshake and the first request's head, and then for the head of each other request.
HEAD_TIMEOUT_S = 10
# For a client to take what has been written for it.
WRITE_TIMEOUT_S = 60


class CappedListener(socket.socket):
    """Give it to uvicorn as its socket, and serve the application through `serve`."""

    def __init__(self, listener: socket.socket, most: int = MAX_CONNECTIONS) -> None:
        super().__init__(fileno=listener.detach())
        # Each may need a second descriptor, for its call to the daemon.
        self._most = min(most, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 3)
        # By the addresses of both ends, in the order in which a request last began or ended.
        self._open: dict[tuple[Any, Any], _ClientSocket] = {}
        self._has_just_cut = False

    def accept(self) -> tuple[socket.socket, Any]:
        if self._has_just_cut:
            # The event loop accepts in bursts, and closes what was cut only between them.
            self._has_just_cut = False
            raise BlockingIOError
        accepted, peer = super().accept()
        if len(self._open) >= self._most:
            oldest = next((key for key, each in self._open.items() if not each.is_admitted), None)
            if oldest is None:
                accepted.close()
                raise ConnectionAbortedError  # The event loop takes this for a client that left.
            self._open.pop(oldest).cut()
            self._has_just_cut = True
        key = peer[:2], accepted.getsockname()[:2]
        self._open[key] = _ClientSocket(accepted, partial(self._forget, key))
        return self._open[key], peer

    async def serve(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        key = scope["client"], scope["server"]
        if (client := self._open.pop(key, None)) is None:  # It has been cut, or has left.
            return await Response(status_code=408)(scope, receive, send)
        self._open[key] = client
        client.begin(scope)
        try:
            return await app(scope, receive, send)
        finally:
            if self._open.get(key) is client:
                self._open[key] = self._open.pop(key)
                client.end(scope)

    def _forget(self, key: tuple[Any, Any], client: "_ClientSocket") -> None:
        if self._open.get(key) is client:
            del self._open[key]


class _ClientSocket(socket.socket):
    """uvicorn owns it. Shutting it down looks to uvicorn as if the client had hung up."""

    def __init__(
        self, accepted: socket.socket, on_close: Callable[["_ClientSocket"], None]
    ) -> None:
        super().__init__(fileno=accepted.detach())
        self._on_close = on_close
        # More than one only while a request winds up and the next has begun.
        self._requests: dict[int, Scope] = {}
        self._deadline = asyncio.get_running_loop().call_later(HEAD_TIMEOUT_S, self._stop_reading)
        # The kernel ends the connection of a client that has vanished, or does not read.
        timeout_s = real_seconds(WRITE_TIMEOUT_S)
        self.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, max(1, round(timeout_s)))
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(timeout_s * 1000))
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @property
    def is_admitted(self) -> bool:
        """Whether its request holds one of a tenant's places, of which there are only so many."""
        return any(scope["state"].get("is_admitted") for scope in self._requests.values())

    def begin(self, request: Scope) -> None:
        self._requests[id(request)] = request
        self._deadline.cancel()

    def end(self, request: Scope) -> None:
        del self._requests[id(request)]
        if not self._requests:
            loop = asyncio.get_running_loop()
            self._deadline = loop.call_later(HEAD_TIMEOUT_S, self._stop_reading)

    def _stop_reading(self) -> None:
        """The end of the last response may still be on its way."""
        self._deadline = asyncio.get_running_loop().call_later(WRITE_TIMEOUT_S, self.cut)
        self.cut(socket.SHUT_RD)

    def cut(self, how: int = socket.SHUT_RDWR) -> None:
        with suppress(OSError):
            self.shutdown(how)

    def close(self) -> None:
        self._deadline.cancel()
        self._on_close(self)
        super().close()
