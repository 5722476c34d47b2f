"""Accepting connections for uvicorn, with the deadlines and the cap that it lacks.

uvicorn waits for ever for a request's head, and for a client to read. Its own cap on connections
turns away the newcomer, so that a few thousand idle sockets would keep everybody out. Here it is
the longest-idle connection that makes room, or one whose request has not been admitted.
"""

import asyncio
import math
import resource
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal

import anyio
import anyio.lowlevel
import h11
import uvicorn
from anyio.abc import TaskGroup
from uvicorn.protocols.http.h11_impl import H11Protocol

from sandbox_core.network.connections import accept

MAX_CONNECTIONS = 8192
# For the TLS handshake, and then for the head of each request.
HEAD_TIMEOUT_S = 10
# For a client to take what has been written for it.
WRITE_TIMEOUT_S = 60
_ACCEPT_RETRY_S = 0.1
_TOO_SLOW = b"HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"

_Phase = Literal["waiting", "busy", "writing"]


class Connections:
    def __init__(self, server: uvicorn.Server, tls: ssl.SSLContext | None) -> None:
        self._server = server
        self._tls = tls
        # Each may need a second descriptor, for its call to the daemon.
        self._most = min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 3)
        # In the order in which they last changed their phase.
        self._open: dict[anyio.CancelScope, _Protocol] = {}

    async def accept_all(self, listener: socket.socket, tasks: TaskGroup) -> None:
        """Until cancelled. The connections live on in `tasks`."""
        while True:
            await anyio.lowlevel.checkpoint()
            try:
                accepted = await accept(listener)
            except OSError:  # Out of descriptors, most likely. That passes.
                await anyio.sleep(_ACCEPT_RETRY_S)
                continue
            if len(self._open) >= self._most and not self._make_room():
                accepted.close()
                continue
            scope = anyio.CancelScope()
            self._open[scope] = protocol = _Protocol(self._server, partial(self._enter, scope))
            self._enter(scope, "waiting")
            tasks.start_soon(self._serve, accepted, scope, protocol)

    def _make_room(self) -> bool:
        oldest = next((scope for scope, each in self._open.items() if not each.is_admitted), None)
        if oldest is not None:
            del self._open[oldest]
            oldest.cancel()
        return oldest is not None

    def _enter(self, scope: anyio.CancelScope, phase: _Phase) -> None:
        if scope in self._open:
            self._open[scope] = self._open.pop(scope)
        timeout_s = {"waiting": HEAD_TIMEOUT_S, "busy": math.inf, "writing": WRITE_TIMEOUT_S}[phase]
        scope.deadline = asyncio.get_running_loop().time() + timeout_s

    async def _serve(
        self, accepted: socket.socket, scope: anyio.CancelScope, protocol: "_Protocol"
    ) -> None:
        try:
            with scope, suppress(OSError):
                _end_if_dead(accepted)
                await asyncio.get_running_loop().connect_accepted_socket(
                    lambda: protocol, accepted, ssl=self._tls
                )
                await protocol.closed.wait()
        finally:
            self._open.pop(scope, None)
            protocol.cut()


def _end_if_dead(accepted: socket.socket) -> None:
    """So that a client which has vanished does not hold a call, or its last bytes, for ever."""
    accepted.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, WRITE_TIMEOUT_S)
    accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, WRITE_TIMEOUT_S * 1000)
    accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


class _Protocol(H11Protocol):
    """Tells of each change between waiting for a request, working on one and writing."""

    def __init__(self, server: uvicorn.Server, on_phase: Callable[[_Phase], None]) -> None:
        super().__init__(server.config, server.server_state, {})
        self.closed = anyio.Event()
        self._on_phase = on_phase
        self._state: tuple[_Phase, object] = ("waiting", None)

    @property
    def is_admitted(self) -> bool:
        """Whether its request holds one of a tenant's places, of which there are only so many."""
        return self.cycle is not None and bool(self.scope["state"].get("is_admitted"))

    def cut(self) -> None:
        if self.transport is not None and not self.closed.is_set():
            if self.conn.our_state is h11.IDLE and self.conn.trailing_data[0]:
                self.transport.write(_TOO_SLOW)
            self.transport.abort()

    def _review(self) -> None:
        is_busy = self.cycle is not None and not self.cycle.response_complete
        phase: _Phase = "writing" if self.flow.write_paused else "busy" if is_busy else "waiting"
        if (phase, self.cycle) != self._state:
            self._state = phase, self.cycle
            self._on_phase(phase)

    def handle_events(self) -> None:
        super().handle_events()
        self._review()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._review()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._review()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._review()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.closed.set()
