"""Exposed ports: one listener on the host's loopback, which finds the machine by `Host`.

Each has a random name under `localhost`. That name is all that guards it, from other users of the
host and from web pages, and it gives each port an origin and cookies of its own.
"""

import errno
import re
import secrets
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Protocol

import anyio
from anyio import to_thread

from sandbox_core.network.connections import OpenConnections, accept_each
from sandbox_core.network.gateway import Peer
from sandbox_core.network.http import Onward, OutageError, ReadBody, relay_http
from sandbox_core.network.http_heads import BadRequestError, Head, Headers, host_header
from sandbox_core.network.streams import Pace, Stream, TcpStream, Turns
from sandbox_core.network.tunnels import Work, all_of

MAX_CONNECTIONS = 512
_DOMAIN = ".localhost"
_FIRST_REQUEST_TIMEOUT_S = 30
_IDLE_TIMEOUT_S = 900
_BIND_TRIES = 16
_COOKIE_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.IGNORECASE)


class Server(Peer, Protocol):
    async def wake(self) -> None:
        """Raises OutageError."""


Find = Callable[[str], tuple[Server, int] | None]
"""From a label to a machine and its port, if that is exposed and policy allows it now."""


def new_label() -> str:
    return secrets.token_hex(16)


class Ingress:
    def __init__(self, port_file: Path, find: Find) -> None:
        self._port_file = port_file
        self._find = find
        self._turns = Turns()
        self._open = OpenConnections()
        self._listeners: list[socket.socket] = []
        self._opening = anyio.Lock()
        self._opened = anyio.Event()

    def url(self, label: str) -> str | None:
        if not self._listeners:
            return None
        return f"http://{label}{_DOMAIN}:{self._listeners[0].getsockname()[1]}/"

    async def open(self) -> None:
        """Begin to listen, if it does not yet. Raises OSError."""
        async with self._opening:
            if not self._listeners:
                with anyio.CancelScope(shield=True):
                    self._listeners = await to_thread.run_sync(_listen, self._port_file)
                self._opened.set()

    async def run(self) -> None:
        def serve(listener: socket.socket) -> Work:
            return lambda: accept_each(lambda: _accept(listener), self._handle, self._turns)

        try:
            await self._opened.wait()
            await all_of(*map(serve, self._listeners))
        finally:
            for listener in self._listeners:
                listener.close()

    def review(self) -> None:
        self._open.review()

    async def _handle(self, accepted: socket.socket) -> None:
        if len(self._open) < MAX_CONNECTIONS:
            visit = _Visit(self._find, self._turns)
            with self._open.hold(visit.pace, visit.is_allowed):
                await relay_http(TcpStream(accepted, visit.pace), visit)


class _NotExposedError(Exception):
    pass


class _Visit:
    """The gate for one connection. A client may ask for another port with each request."""

    def __init__(self, find: Find, turns: Turns) -> None:
        self._find = find
        self._label = ""
        self._target: tuple[Server, int] | None = None
        self.pace = Pace(turns, _FIRST_REQUEST_TIMEOUT_S, self._on_traffic)

    def _on_traffic(self) -> None:
        if self._target is not None:
            self._target[0].on_traffic()

    def is_allowed(self) -> bool:
        return self._target is None or self._find(self._label) == self._target

    async def admit(self, head: Head, read_body: ReadBody) -> Onward:
        if head.host is None or not head.host.endswith(_DOMAIN):
            raise _NotExposedError
        self._label = head.host.removesuffix(_DOMAIN)
        self._target = self._find(self._label)
        if self._target is None:
            raise _NotExposedError
        self.pace.set_idle_timeout(_IDLE_TIMEOUT_S)
        await self._target[0].wake()
        return Onward(self._label, [host_header(head.host, head.port), *head.headers])

    async def connect(self) -> Stream:
        assert self._target is not None
        server, port = self._target
        return await server.connect(port, self.pace, localhost=True)

    def response_headers(self, headers: Headers) -> Headers:
        """A cookie for a whole domain would be sent to whatever else runs on this host."""
        return [
            (
                name,
                _COOKIE_DOMAIN.sub(b"", value).strip() if name.lower() == b"set-cookie" else value,
            )
            for name, value in headers
        ]

    def explain(self, error: Exception) -> tuple[HTTPStatus, str]:
        if isinstance(error, _NotExposedError):
            return HTTPStatus.NOT_FOUND, "no port is exposed under this name."
        if isinstance(error, BadRequestError):
            return HTTPStatus.BAD_REQUEST, f"{error}."
        if isinstance(error, OutageError):
            return HTTPStatus.BAD_GATEWAY, f"{error}."
        raise error


async def _accept(listener: socket.socket) -> socket.socket:
    while True:
        try:
            return listener.accept()[0]
        except BlockingIOError:
            await anyio.wait_readable(listener)


def _listen(port_file: Path) -> list[socket.socket]:
    """On the same port as last time if that is free, so that URLs outlive the daemon."""
    port = 0
    with suppress(FileNotFoundError, ValueError):
        port = int(port_file.read_text(encoding="ascii")) % 2**16
    for _ in range(_BIND_TRIES):
        with ExitStack() as bound:
            try:
                listeners = _bind(port, bound)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                port = 0
                continue
            port_file.write_text(str(listeners[0].getsockname()[1]), encoding="ascii")
            bound.pop_all()
            return listeners
    raise OSError(errno.EADDRINUSE, "no port is free")


def _bind(port: int, bound: ExitStack) -> list[socket.socket]:
    listeners = [bound.enter_context(socket.create_server(("127.0.0.1", port)))]
    # Browsers try IPv6 first. Whoever else listened there would learn the names.
    try:
        address = ("::1", listeners[0].getsockname()[1])
        listeners.append(bound.enter_context(socket.create_server(address, family=socket.AF_INET6)))
    except OSError as error:
        if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
            raise
    for listener in listeners:
        listener.setblocking(False)
    return listeners
