"""The server's end of one connection from a guest: dialling it, and saying why that failed."""

import ssl
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from http import HTTPStatus

import anyio

from policies.network.hosts import Pattern
from policies.network.presets import Source
from policies.network.route import DeniedError, EgressRoute
from sandbox_core.network import dialer
from sandbox_core.network.dialer import DIAL_TIMEOUT_S, UpstreamDialer
from sandbox_core.network.host_settings import HostSettings, UpstreamProxy
from sandbox_core.network.http import (
    HTTP1,
    HTTP2,
    OutageError,
    RequestError,
    UnreadableError,
    refusal_by_server,
)
from sandbox_core.network.injection.leases import Leases
from sandbox_core.network.messages import BadRequestError
from sandbox_core.network.redirects import Redirects
from sandbox_core.network.streams import Flow, Stream, TlsStream
from sandbox_core.network.traffic import TrafficMonitor

_UNUSABLE_PROXY = "this host's proxy setting is unusable; see `firecell doctor`"


@dataclass(frozen=True)
class EgressContext:
    """What the connections of one machine share."""

    dialer: UpstreamDialer
    monitor: TrafficMonitor
    leases: Leases
    redirects: Redirects
    settings: Callable[[], HostSettings]
    # With which to verify a server, and offer it that protocol.
    trust: Callable[[str | None], Awaitable[ssl.SSLContext]]
    identity: Callable[[str], Awaitable[ssl.SSLContext]]
    # Counts bytes that are about to go out. Raises DeniedError.
    meter: Callable[[int], None]
    # One of the connections that the machine may have. Raises DeniedError.
    slot: Callable[[], AbstractContextManager[None]]


class _NoCommonProtocolError(UnreadableError):
    pass


class Outbound:
    def __init__(self, route: EgressRoute, context: EgressContext, flow: Flow) -> None:
        self.route = route
        self.context = context
        self.label = str(Pattern.of(route.host, route.port))
        # Whether the guest's TLS ends here, so that the proxy has to speak it to the server.
        self.is_terminated = False
        # One that was dialled to see who speaks first, until something takes it over.
        self.spare: Stream | None = None
        self._flow = flow

    def drop_spare(self) -> None:
        spare, self.spare = self.spare, None
        if spare is not None:
            spare.close()

    def proxy(self, source: Source | None, protocol: str | None) -> UpstreamProxy | None:
        route, settings = self.route, self.context.settings()
        if route.pin is not None or (source and source.real_host):
            return None
        try:
            return settings.proxy_for(route.host, route.port, plain_http=self.is_plain(protocol))
        except OSError as error:
            raise OutageError(_UNUSABLE_PROXY) from error

    def is_plain(self, protocol: str | None) -> bool:
        """Whether it would go through an upstream proxy by request, and not by tunnel."""
        return protocol == HTTP1 and not self.is_terminated

    async def connect(self, source: Source | None = None, protocol: str | None = None) -> Stream:
        """For a tunnel, or else for requests in `protocol`, or the other that the server has."""
        if protocol == HTTP2 and isinstance(self.spare, TlsStream):
            self.drop_spare()
        with anyio.move_on_after(DIAL_TIMEOUT_S):
            try:
                return await self._connect(source, protocol)
            except _NoCommonProtocolError:
                # Offered both at once, most servers would choose HTTP/2, which is slower here.
                return await self._connect(source, HTTP1 if protocol == HTTP2 else HTTP2)
        raise OutageError(f"the server did not answer within {DIAL_TIMEOUT_S} s")

    async def _connect(self, source: Source | None, protocol: str | None) -> Stream:
        context, route = self.context, self.route
        server, self.spare = self.spare, None
        try:
            if server is None:
                if protocol is None:  # A request has been recorded as it was admitted.
                    context.monitor.allowed(self.label)
                proxy = self.proxy(source, protocol)
                server = tcp = await context.dialer.dial(route, source, proxy, self._flow)
                if proxy is not None and not self.is_plain(protocol):
                    await dialer.open_tunnel(tcp, proxy, route.host, route.port)
                tcp.meter = context.meter
            if not self.is_terminated:
                server.protocol = protocol
            elif not isinstance(server, TlsStream):
                name = dialer.server_name(route, source)
                server = TlsStream(server, await context.trust(protocol), name)
                await _verify(server, protocol)
            context.monitor.reached(self.label)
            return server
        except BaseException:
            if server is not None:
                server.close()
            raise

    def explain(self, error: RequestError) -> tuple[HTTPStatus, str]:
        status, remedy = HTTPStatus.FORBIDDEN, self.route.passthrough_remedy
        if not self.is_terminated:  # HTTP without TLS is always read.
            remedy = f"use TLS, and {remedy}"
        if isinstance(error, UnreadableError):
            error = DeniedError(str(error), error.remedy or f"To connect directly, {remedy}")
        elif isinstance(error, OutageError):
            self.context.monitor.failed(self.label, str(error))
            return HTTPStatus.BAD_GATEWAY, f"{self.label} is allowed, but {error}."
        elif isinstance(error, BadRequestError):
            status = HTTPStatus.BAD_REQUEST
            error = DeniedError(str(error), f"To send it unchanged, {remedy}")
        self.context.monitor.denied(self.label, error)
        return status, f"denied for {self.label}: {error.rule}."


async def _verify(server: TlsStream, protocol: str | None) -> None:
    try:
        await server.handshake()
    except ssl.SSLCertVerificationError as error:
        raise OutageError(
            f"its certificate is not trusted ({error.verify_message}); for a private CA, the "
            "operator sets upstream.ca_file"
        ) from error
    except OSError as error:
        if "alert no application protocol" in str(error):
            kind = _NoCommonProtocolError if protocol else UnreadableError
            raise kind("the server takes no protocol that the proxy offers (ALPN)") from error
        raise refusal_by_server(error) or OutageError("TLS with the server failed") from error
