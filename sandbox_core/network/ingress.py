"""Exposed ports: one listener, which finds the machine by `Host`.

Each has a random name, under the operator's domain or else under `localhost` on the loopback. That
name is all that guards it, and it gives each port an origin and cookies of its own.
"""

import errno
import re
import secrets
import socket
import ssl
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Protocol

import anyio
from anyio import to_thread

from sandbox_core.concurrency.tasks import Work, all_of
from sandbox_core.config import IngressSite
from sandbox_core.network.connections import OpenConnections, accept, accept_each
from sandbox_core.network.gateway import Peer
from sandbox_core.network.http import OutageError, ReadBody, RequestError, UpstreamRequest
from sandbox_core.network.messages import (
    BadRequestError,
    Headers,
    RequestHead,
    host_header,
    without,
)
from sandbox_core.network.relay import Http1Relay
from sandbox_core.network.streams import FairScheduler, Flow, Stream, TcpStream, TlsStream
from sandbox_core.system.addresses import Address
from sandbox_core.system.tls import server_context

MAX_CONNECTIONS = 2048
MAX_CONNECTIONS_PER_TENANT = 512
MAX_CONNECTIONS_PER_MACHINE = 128
# The idle limit of a connection that has yet to name an exposed port.
FIRST_REQUEST_TIMEOUT_S = 30
_IDLE_TIMEOUT_S = 900
_BIND_TRIES = 16
_COOKIE_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.IGNORECASE)


class ExposedMachine(Peer, Protocol):
    tenant: str

    async def wake(self) -> None:
        """Raises OutageError."""


Find = Callable[[str], tuple[ExposedMachine, int] | None]
"""From a label to a machine and its port, if that is exposed and policy allows it now."""


def new_label() -> str:
    return secrets.token_hex(16)


class IngressProxy:
    def __init__(self, port_file: Path, find: Find, site: IngressSite | None = None) -> None:
        self._port_file = port_file
        self._site = site
        self._tls: ssl.SSLContext | None = None
        # In the order in which they came.
        self._connections: dict[_IngressConnection, None] = {}
        self._find = find
        self._scheduler = FairScheduler()
        self._open = OpenConnections()
        self._listeners: list[socket.socket] = []
        self._opening = anyio.Lock()
        self._opened = anyio.Event()

    def url(self, label: str) -> str | None:
        if not self._listeners:
            return None
        port = self._listeners[0].getsockname()[1]
        if self._site is None:
            return f"http://{label}.localhost:{port}/"
        port = self._site.url_port or (port if self._tls else 443)
        return f"https://{label}.{self._site.domain}{'' if port == 443 else f':{port}'}/"

    async def open(self) -> None:
        """Begin to listen, if it does not yet. Raises OSError."""
        async with self._opening:
            if not self._listeners:
                await self._load_certificate()
                with anyio.CancelScope(shield=True):
                    self._listeners = await to_thread.run_sync(self._listen)
                self._opened.set()

    def _listen(self) -> list[socket.socket]:
        if self._site is None:
            return _listen_on_loopback(self._port_file)
        return [Address.parse(self._site.listen).listen()]

    async def follow_certificate(self) -> None:
        """So that a renewed one is used without a restart. If this raises, the last one stays."""
        if self._listeners:
            await self._load_certificate()

    async def _load_certificate(self) -> None:
        if (site := self._site) and site.tls_cert and site.tls_key:
            self._tls = await to_thread.run_sync(server_context, site.tls_cert, site.tls_key)

    async def run(self) -> None:
        def serve(listener: socket.socket) -> Work:
            return lambda: accept_each(lambda: accept(listener), self._handle, self._scheduler)

        try:
            await self._opened.wait()
            await all_of(*map(serve, self._listeners))
        finally:
            for listener in self._listeners:
                listener.close()

    def review(self) -> None:
        self._open.review()

    async def _handle(self, accepted: socket.socket) -> None:
        if len(self._connections) >= MAX_CONNECTIONS and not self._drop_oldest_unidentified():
            return
        connection = _IngressConnection(self._find, self._scheduler, self._site, self._connections)
        self._connections[connection] = None
        try:
            with self._open.hold(connection.flow, connection.is_allowed):
                stream: Stream = TcpStream(accepted, connection.flow)
                if self._tls is not None:
                    stream = TlsStream(stream, self._tls, None)
                    await stream.handshake()
                await Http1Relay(stream, connection).run()
        finally:
            self._connections.pop(connection, None)

    def _drop_oldest_unidentified(self) -> bool:
        """So that those who know no name cannot keep out those who do."""
        oldest = next((each for each in self._connections if each.machine is None), None)
        if oldest is not None:
            del self._connections[oldest]
            oldest.flow.scope.cancel()
        return oldest is not None


class _NotExposedError(BadRequestError):
    pass


@dataclass(eq=False)
class _IngressConnection:
    """The relay's hooks for one connection. A client may ask for another port with each request."""

    _find: Find
    _scheduler: FairScheduler
    _site: IngressSite | None
    _others: Iterable["_IngressConnection"]

    def __post_init__(self) -> None:
        self._label = ""
        self._target: tuple[ExposedMachine, int] | None = None
        self.flow = Flow(self._scheduler, FIRST_REQUEST_TIMEOUT_S, self._on_traffic)

    @property
    def machine(self) -> ExposedMachine | None:
        return self._target and self._target[0]

    def _on_traffic(self) -> None:
        if self.machine is not None:
            self.machine.on_traffic()

    def is_allowed(self) -> bool:
        return self._target is None or self._find(self._label) == self._target

    async def admit(self, head: RequestHead, read_body: ReadBody) -> UpstreamRequest:
        self._label, _, domain = (head.host or "").partition(".")
        target, self._target = self._find(self._label), None
        if target is None or domain != (self._site.domain if self._site else "localhost"):
            raise _NotExposedError
        machine, in_use = target[0], [each.machine for each in self._others if each.machine]
        if (
            sum(each.tenant == machine.tenant for each in in_use) >= MAX_CONNECTIONS_PER_TENANT
            or in_use.count(machine) >= MAX_CONNECTIONS_PER_MACHINE
        ):
            raise OutageError("this machine has all the connections that it may have")
        self._target = target
        self.flow.set_idle_timeout(_IDLE_TIMEOUT_S)
        await machine.wake()
        headers = [host_header(f"{self._label}.{domain}", head.port), *head.headers]
        if self._site is not None:
            headers = [*without(headers, [b"x-forwarded-proto"]), (b"X-Forwarded-Proto", b"https")]
        return UpstreamRequest(self._label, head.target, headers)

    async def connect(self) -> Stream:
        assert self._target is not None
        machine, port = self._target
        return await machine.connect(port, self.flow, localhost=True)

    def response_headers(self, headers: Headers) -> Headers:
        """A cookie for the whole domain would go to other ports, and a referrer gives the name."""
        kept = [
            (name, _COOKIE_DOMAIN.sub(b"", text).strip() if name.lower() == b"set-cookie" else text)
            for name, text in without(headers, [b"referrer-policy"])
        ]
        return [*kept, (b"Referrer-Policy", b"same-origin")]

    def explain(self, error: RequestError) -> tuple[HTTPStatus, str]:
        if isinstance(error, _NotExposedError):
            return HTTPStatus.NOT_FOUND, "no port is exposed under this name."
        is_outage = isinstance(error, OutageError)
        return HTTPStatus.BAD_GATEWAY if is_outage else HTTPStatus.BAD_REQUEST, f"{error}."


def _listen_on_loopback(port_file: Path) -> list[socket.socket]:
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
    ipv4 = bound.enter_context(Address("127.0.0.1", port).listen())
    # Browsers try IPv6 first. Whoever else listened there would learn the names.
    try:
        return [ipv4, bound.enter_context(Address("::1", ipv4.getsockname()[1]).listen())]
    except OSError as error:
        if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
            raise
        return [ipv4]
