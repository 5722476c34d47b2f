"""One connection from a guest to the outside: finding out what it speaks, and holding it to that.

    TLS ──▶ SNI must be the name dialled ──▶ passed through, or terminated and looked at again
    HTTP ─▶ for each request, Host must be that name and the rules must admit it
    other ▶ tunnelled, if the route carries any protocol

The address that the guest dialled only tells which name it meant. The server is found by that name.
"""

import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import anyio

from policies.network.hosts import WEB_PORTS, is_address
from policies.network.route import DeniedError, EgressRoute
from sandbox_core.concurrency.tasks import first_of
from sandbox_core.credentials.lease import Revocable
from sandbox_core.network import client_hello
from sandbox_core.network.admission import Admission
from sandbox_core.network.http import HTTP2, OutageError, refusal_by_server
from sandbox_core.network.outbound import EgressContext, Outbound
from sandbox_core.network.relay import Http1Relay, Http2Relay
from sandbox_core.network.streams import Stream, TlsStream, tunnel

HANDSHAKE_TIMEOUT_S = 60
# On a web port the client speaks first. After this long, the server gets its chance.
CLIENT_FIRST_S = 1
# How long a client may be silent on another port, where only HTTP is allowed.
SILENCE_S = 5
_REQUEST_LINE = re.compile(rb"[A-Z-]+ \S+ HTTP/1\.[01]\r?\n")
_HTTP2_LINE = b"PRI * HTTP/2.0\r\n"
_BINARY = re.compile(rb"[\0-\x08]")


class EgressConnection:
    def __init__(self, guest: Stream, route: EgressRoute, context: EgressContext) -> None:
        self._guest = guest
        self._context = context
        self._outbound = Outbound(route, context, guest.flow)
        # What it has come to rely on, which any later route must allow too.
        self._passed_through = False
        self._tunnelled = False
        self._admissions: set[Admission] = set()
        self._leases: set[Revocable] = set()

    @property
    def _route(self) -> EgressRoute:
        return self._outbound.route

    @property
    def has_outlived_a_lease(self) -> bool:
        return not all(lease.is_live for lease in self._leases)

    def follow(self, route: EgressRoute) -> None:
        """Go on under a new route. Raises DeniedError if that does not allow what it is doing."""
        if (
            not all(admission.holds_under(route) for admission in self._admissions)
            or route.pin != self._route.pin
            or (self._passed_through and not route.passes_tls_through)
            or (self._tunnelled and not route.carries_any_protocol)
        ):
            raise DeniedError("the policy for this host has changed", "Connect again.")
        self._outbound.route = route

    async def run(self) -> None:
        try:
            await self._run()
        except (DeniedError, OutageError) as error:
            self._outbound.explain(error)
        finally:
            self._outbound.drop_spare()

    async def _run(self) -> None:
        start = await self._first_bytes()
        if start and client_hello.looks_like_tls(start):
            hello = await self._check_hello()
            if self._route.passes_tls_through:
                self._passed_through = True
                return await self._tunnel()
            start = await self._terminate(hello)
        if self._guest.protocol == HTTP2 or start.startswith(_HTTP2_LINE):
            return await Http2Relay(self._guest, self._stream_hooks, self._outbound.explain).run()
        if self._route.carries_any_protocol and not _REQUEST_LINE.match(start):
            self._tunnelled = True
            return await self._tunnel()
        # Taken for the start of a head, a greeting such as SSH's would get no answer at all.
        line, is_whole, _ = start.partition(b"\n")
        if (is_whole or _BINARY.search(line)) and b" HTTP/" not in line:
            raise self._only_http()
        with self._hooks() as hooks:
            return await Http1Relay(self._guest, hooks).run()

    @contextmanager
    def _hooks(self) -> Iterator[Admission]:
        self._admissions.add(admission := Admission(self._outbound, self._leases))
        try:
            yield admission
        finally:
            self._admissions.remove(admission)

    @contextmanager
    def _stream_hooks(self) -> Iterator[Admission]:
        """A stream holds as much as a connection does, and may need one to the server."""
        with self._context.slot(), self._hooks() as hooks:
            yield hooks

    def _only_http(self) -> DeniedError:
        remedy = f"For another protocol, {self._route.passthrough_remedy}"
        return DeniedError("only HTTP is allowed on this port", remedy)

    async def _first_bytes(self) -> bytes:
        """What the guest says first. Empty if the server speaks before it, as in SSH."""
        if self._guest.protocol == HTTP2:
            return await self._guest.peek()
        if not self._route.carries_any_protocol:
            # Its client may be waiting for a greeting, which will never come.
            with anyio.move_on_after(None if self._route.port in WEB_PORTS else SILENCE_S):
                return await self._guest.peek()
            raise self._only_http()
        # Many an upstream proxy carries plain HTTP to a port to which it opens no tunnel.
        if self._route.port in WEB_PORTS or self._outbound.proxy(None, None) is not None:
            with anyio.move_on_after(CLIENT_FIRST_S):
                return await self._guest.peek()
        self._outbound.spare = server = await self._outbound.connect()
        hear_guest = self._guest.peek
        with _explaining_alerts():
            if await first_of(hear_guest, server.peek) is hear_guest:
                return await self._guest.peek()
        return b""

    async def _check_hello(self) -> bytes:
        seen = b""
        with anyio.fail_after(HANDSHAKE_TIMEOUT_S):
            while True:
                if not (data := await self._guest.receive()):
                    raise ConnectionResetError
                seen += data
                try:
                    name = client_hello.server_name(seen)
                except client_hello.IncompleteHelloError:
                    continue
                except client_hello.BadHelloError:
                    raise DeniedError("its TLS hello is malformed", "Use another client.") from None
                break
        self._guest.unread(seen)
        if name != self._route.host and not (name is None and is_address(self._route.host)):
            raise DeniedError(
                "the name in TLS (SNI) must be the name that was dialled",
                "Connect by the server's own name, with a client that sends it.",
            )
        return seen

    async def _terminate(self, hello: bytes) -> bytes:
        """Returns what the guest says first inside TLS."""
        identity = await self._context.identity(self._route.host)
        guest = self._guest = TlsStream(self._guest, identity, None)
        self._outbound.is_terminated = True
        direct = self._route.passthrough_remedy
        remedy = f"Have it trust the system's CAs. If it pins a certificate, {direct}"
        # Many clients judge a certificate only after the handshake, and then just hang up.
        doubt = DeniedError("the client hung up on seeing the proxy's certificate", remedy)
        try:
            with anyio.fail_after(HANDSHAKE_TIMEOUT_S):
                await guest.handshake()
        except ssl.SSLError as error:
            raise DeniedError("the client refused TLS with firecell's proxy", remedy) from error
        except ConnectionError:
            self._context.monitor.suspected(self._outbound.label, doubt)
            raise
        if guest.protocol is None and client_hello.offers_protocols(hello):
            rule = "the client offers no protocol that the proxy reads (ALPN)"
            doubt = DeniedError(rule, f"For another protocol, {direct}")
        start = b""
        with suppress(OSError):  # Whoever reads next finds that it has ended.
            start = await self._first_bytes()
        if not start and not guest.is_quiet():
            self._context.monitor.suspected(self._outbound.label, doubt)
        return start

    async def _tunnel(self) -> None:
        self._outbound.spare = server = await self._outbound.connect()
        with _explaining_alerts():
            await tunnel(self._guest, server)


@contextmanager
def _explaining_alerts() -> Iterator[None]:
    """In TLS 1.3, a server says that it wanted a certificate only after the handshake."""
    try:
        yield
    except ssl.SSLError as error:
        raise refusal_by_server(error) or error from None
