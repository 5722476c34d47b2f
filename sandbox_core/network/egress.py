"""One connection from a guest to the outside: finding out what it speaks, and holding it to that.

    TLS ──▶ SNI must be the name dialled ──▶ passed through, or terminated and looked at again
    HTTP ─▶ for each request, Host must be that name and the rules must admit it
    other ▶ tunnelled, if the route carries any protocol

The address that the guest dialled only tells which name it meant. The server is found by that name.
"""

import re
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus

import anyio

from policies.network.hosts import WEB_PORTS, Pattern, is_address
from policies.network.presets import Source
from policies.network.route import DeniedError, EgressRoute, RequestSummary
from sandbox_core.concurrency.tasks import first_of
from sandbox_core.credentials.lease import Lease
from sandbox_core.network import client_hello, dialer
from sandbox_core.network.dialer import DIAL_TIMEOUT_S, UpstreamDialer
from sandbox_core.network.host_settings import HostSettings, UpstreamProxy
from sandbox_core.network.http import OutageError, ReadBody, Relay, RequestError, UpstreamRequest
from sandbox_core.network.injection.leases import Leases
from sandbox_core.network.injection.signing_in import sign_in
from sandbox_core.network.messages import (
    BadRequestError,
    Headers,
    RequestHead,
    host_header,
    without,
)
from sandbox_core.network.redirects import Redirects
from sandbox_core.network.streams import Stream, TlsStream, tunnel
from sandbox_core.network.traffic import TrafficMonitor

HANDSHAKE_TIMEOUT_S = 60
# On a web port the client speaks first. After this long, the server gets its chance.
CLIENT_FIRST_S = 1
# How long a client may be silent on another port, where only HTTP is allowed.
SILENCE_S = 5
_REQUEST_LINE = re.compile(rb"[A-Z-]+ \S+ HTTP/1\.[01]\r?\n")
_UNUSABLE_PROXY = "this host's proxy setting is unusable; see `firecell doctor`"
_OTHER_PROTOCOLS = "For another protocol, ask the operator for a rule with passthrough = true."


@dataclass(frozen=True)
class EgressContext:
    """What the connections of one machine share."""

    dialer: UpstreamDialer
    monitor: TrafficMonitor
    leases: Leases
    redirects: Redirects
    settings: Callable[[], HostSettings]
    trust: Callable[[], Awaitable[ssl.SSLContext]]
    identity: Callable[[str], Awaitable[ssl.SSLContext]]
    # Counts bytes that are about to go out. Raises DeniedError.
    meter: Callable[[int], None]


class EgressConnection:
    def __init__(self, guest: Stream, route: EgressRoute, context: EgressContext) -> None:
        self._guest = guest
        self._route = route
        self._context = context
        self._label = str(Pattern.of(route.host, route.port))
        self._terminated = False
        # One that was dialled to see who speaks first, until something takes it over.
        self._server: Stream | None = None
        self._source: Source | None = None
        # What it has come to rely on, which any later route must allow too.
        self._passed_through = False
        self._tunnelled = False
        self._summary: RequestSummary | None = None
        self._leases: set[Lease] = set()

    @property
    def has_outlived_a_lease(self) -> bool:
        return not all(lease.is_live for lease in self._leases)

    def follow(self, route: EgressRoute) -> None:
        """Go on under a new route. Raises DeniedError if that does not allow what it is doing."""
        source = route.admit(self._summary) if self._summary else None
        if (
            route.pin != self._route.pin
            or (self._passed_through and not route.passes_tls_through)
            or (self._tunnelled and not route.carries_any_protocol)
            or (_is_mirror(self._source) and not _is_mirror(source))
            or (_signs_in(self._source) and not _signs_in(source))
        ):
            raise DeniedError("the policy for this host has changed", "Connect again.")
        self._route = route

    async def run(self) -> None:
        try:
            await self._run()
        except (DeniedError, OutageError) as error:
            self.explain(error)
        finally:
            if self._server is not None:
                self._server.close()

    async def _run(self) -> None:
        start = await self._first_bytes()
        if start and client_hello.looks_like_tls(start):
            await self._check_hello()
            if self._route.passes_tls_through:
                self._passed_through = True
                return await self._tunnel()
            await self._terminate()
            start = await self._first_bytes()
        if self._route.carries_any_protocol and not _REQUEST_LINE.match(start):
            self._tunnelled = True
            return await self._tunnel()
        # Taken for the start of a head, a greeting such as SSH's would get no answer at all.
        line, is_whole, _ = start.partition(b"\n")
        if is_whole and b" HTTP/" not in line:
            raise DeniedError("only HTTP is allowed on this port", _OTHER_PROTOCOLS)
        return await Relay(self._guest, self).run()

    async def _first_bytes(self) -> bytes:
        """What the guest says first. Empty if the server speaks before it, as in SSH."""
        if not self._route.carries_any_protocol:
            # Its client may be waiting for a greeting, which will never come.
            with anyio.move_on_after(None if self._route.port in WEB_PORTS else SILENCE_S):
                return await self._guest.peek()
            raise DeniedError("only HTTP is allowed on this port", _OTHER_PROTOCOLS)
        # Many an upstream proxy carries plain HTTP to a port to which it opens no tunnel.
        if self._route.port in WEB_PORTS or self._proxy(plain_http=False) is not None:
            with anyio.move_on_after(CLIENT_FIRST_S):
                return await self._guest.peek()
        self._server = await self.connect()
        hear_guest = self._guest.peek
        if await first_of(hear_guest, self._server.peek) is hear_guest:
            return await self._guest.peek()
        return b""

    async def _check_hello(self) -> None:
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

    async def _terminate(self) -> None:
        self._guest = TlsStream(self._guest, await self._context.identity(self._route.host), None)
        self._terminated = True
        try:
            with anyio.fail_after(HANDSHAKE_TIMEOUT_S):
                await self._guest.handshake()
        except ssl.SSLError as error:
            raise OutageError(
                "the client refused TLS with firecell's proxy; have it trust the system's CAs"
            ) from error

    async def _tunnel(self) -> None:
        self._server = await self.connect()
        await tunnel(self._guest, self._server)

    async def admit(self, head: RequestHead, read_body: ReadBody) -> UpstreamRequest:
        await self._context.monitor.wait_for_room()
        route = self._route
        if head.host not in (None, route.host) or head.port not in (None, route.port):
            raise DeniedError(
                "Host must be the name and port that were dialled",
                "Leave that header to the client.",
            )
        summary = replace(head.summary, tls=self._terminated)
        source = route.admit(summary)
        port = head.port if head.host else Pattern.of(route.host, route.port).port
        headers = [host_header(route.host, port), *head.headers]
        head = replace(head, summary=summary, headers=headers)
        use = self._context.leases.use_of(route, head)
        self._summary, self._source = summary, source
        if use.lease is not None:
            self._leases.add(use.lease)
        upstream = await sign_in(route, source, self._context.leases, use, head, read_body)
        if source is not None and source.redirects_join:
            learn = partial(self._context.redirects.learn, source, summary)
            upstream = replace(upstream, steps=[*upstream.steps, learn])
        if use.lease is not None:
            use.lease.was_used = True
            self._context.monitor.credential_used(use.lease, self._label, summary)
        self._context.monitor.allowed(self._label, summary.method)
        proxy = None if self._terminated else self._proxy(plain_http=True)
        upstream = replace(upstream, server=(_is_mirror(source), proxy))
        if proxy is None:
            return upstream
        if self._server is not None:
            self._server.close()  # Plain HTTP goes through a proxy by request, not by tunnel.
            self._server = None
        # Not from `Host`, which may leave out the port and so send the proxy to port 80.
        origin = f"http://{route.host}" if route.port == 80 else f"http://{route.host}:{route.port}"
        headers = upstream.headers + dialer.proxy_headers(proxy)
        return replace(upstream, target=origin.encode() + upstream.target, headers=headers)

    def _proxy(self, *, plain_http: bool) -> UpstreamProxy | None:
        route, settings = self._route, self._context.settings()
        if route.pin is not None or (self._source and self._source.real_host):
            return None
        try:
            return settings.proxy_for(route.host, route.port, plain_http=plain_http)
        except OSError as error:
            raise OutageError(_UNUSABLE_PROXY) from error

    async def connect(self) -> Stream:
        """With TLS if the guest's has been terminated, so that the server is always verified."""
        server, self._server = self._server, None
        try:
            with anyio.move_on_after(DIAL_TIMEOUT_S):
                if server is None:
                    if self._summary is None:  # A request has been recorded as it was admitted.
                        self._context.monitor.allowed(self._label)
                    plain_http = self._summary is not None and not self._terminated
                    proxy = self._proxy(plain_http=plain_http)
                    server = tcp = await self._context.dialer.dial(
                        self._route, self._source, proxy, self._guest.flow
                    )
                    if proxy is not None and not plain_http:
                        await dialer.open_tunnel(tcp, proxy, self._route.host, self._route.port)
                    tcp.meter = self._context.meter
                if self._terminated and not isinstance(server, TlsStream):
                    name = dialer.server_name(self._route, self._source)
                    server = TlsStream(server, await self._context.trust(), name)
                    await _verify(server)
                self._context.monitor.reached(self._label)
                return server
            raise OutageError(f"the server did not answer within {DIAL_TIMEOUT_S} s")
        except BaseException:
            if server is not None:
                server.close()
            raise

    def response_headers(self, headers: Headers) -> Headers:
        # Again for each answer, since a connection can outlast the job that opened it.
        self._context.monitor.reached(self._label)
        is_signed_in = self._route.credentials or _signs_in(self._source)
        return without(headers, [b"set-cookie"]) if is_signed_in else headers

    def explain(self, error: RequestError) -> tuple[HTTPStatus, str]:
        if isinstance(error, OutageError):
            self._context.monitor.failed(self._label, str(error))
            return HTTPStatus.BAD_GATEWAY, f"{self._label} is allowed, but {error}."
        status = HTTPStatus.FORBIDDEN
        if isinstance(error, BadRequestError):
            status, error = HTTPStatus.BAD_REQUEST, DeniedError(str(error), _OTHER_PROTOCOLS)
        self._context.monitor.denied(self._label, error)
        return status, f"denied for {self._label}: {error.rule}."


def _is_mirror(source: Source | None) -> bool:
    return source is not None and source.is_mirror


def _signs_in(source: Source | None) -> bool:
    return source is not None and source.signs_in


async def _verify(server: TlsStream) -> None:
    try:
        await server.handshake()
    except ssl.SSLCertVerificationError as error:
        raise OutageError(
            f"its certificate is not trusted ({error.verify_message}); for a private CA, the "
            "operator sets upstream.ca_file"
        ) from error
    except OSError as error:
        raise OutageError("TLS with the server failed") from error
