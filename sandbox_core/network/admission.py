"""Judging a guest's requests, whichever version of HTTP they came in."""

from dataclasses import replace
from functools import partial
from http import HTTPStatus

from policies.network.hosts import Pattern
from policies.network.presets import Source
from policies.network.reads import is_json
from policies.network.route import DeniedError, EgressRoute, RequestSummary
from sandbox_core.credentials.lease import Revocable
from sandbox_core.network import dialer
from sandbox_core.network.http import (
    HTTP1,
    HTTP2,
    ReadBody,
    RequestError,
    UnreadableError,
    UpstreamRequest,
)
from sandbox_core.network.injection.signing_in import sign_in
from sandbox_core.network.messages import (
    Headers,
    RequestHead,
    UpstreamResponse,
    host_header,
    is_grpc,
    values,
    without,
)
from sandbox_core.network.outbound import Outbound
from sandbox_core.network.streams import Stream

_WANTS_THE_UPGRADE = (HTTPStatus.BAD_REQUEST, HTTPStatus.UPGRADE_REQUIRED)


class Admission:
    """The relay's hooks. It adds each lease that a request uses to `leases`."""

    def __init__(self, outbound: Outbound, leases: set[Revocable]) -> None:
        self._outbound = outbound
        self._context = outbound.context
        self._leases = leases
        # Of the request last admitted.
        self._summary: RequestSummary | None = None
        self._source: Source | None = None
        self._protocol = HTTP1

    def holds_under(self, route: EgressRoute) -> bool:
        """Whether its request would still get all that it got. Raises DeniedError."""
        source = route.admit(self._summary) if self._summary else None
        return all(has(source) for has in (_is_mirror, _signs_in) if has(self._source))

    async def admit(self, head: RequestHead, read_body: ReadBody) -> UpstreamRequest:
        await self._context.monitor.wait_for_room()
        body_reads = await self._body_reads(head, read_body)
        outbound, route = self._outbound, self._outbound.route  # As it is after those waits.
        if head.host not in (None, route.host) or head.port not in (None, route.port):
            raise DeniedError(
                "Host must be the name and port that were dialled",
                "Leave that header to the client.",
            )
        summary = replace(head.summary, tls=outbound.is_terminated, body_reads=body_reads)
        source = route.admit(summary)
        port = head.port if head.host else Pattern.of(route.host, route.port).port
        headers = [host_header(route.host, port), *head.headers]
        head = replace(head, summary=summary, headers=headers)
        use = self._context.leases.use_of(route, head)
        self._summary, self._source = summary, source
        wants_http2 = head.is_http2 or (outbound.is_terminated and is_grpc(headers))
        self._protocol = HTTP2 if wants_http2 else HTTP1
        if use.lease is not None:
            self._leases.add(use.lease)
        upstream = await sign_in(route, source, self._context.leases, use, head, read_body)
        if source is not None and source.redirects_join:
            learn = partial(self._context.redirects.learn, source, summary)
            upstream = replace(upstream, steps=[*upstream.steps, learn])
        if use.lease is not None:
            self._leases.add(use.lease.secret_in_use())
            use.lease.was_used = True
            self._context.monitor.credential_used(use.lease, outbound.label, summary)
        self._context.monitor.allowed(outbound.label, summary.method)
        if head.lost_its_upgrade:
            upstream = replace(upstream, steps=[*upstream.steps, self._explain_lost_upgrade])
        return self._addressed(upstream)

    async def _body_reads(self, head: RequestHead, read_body: ReadBody) -> bool:
        check = self._outbound.route.body_check(head.summary)
        forms = (values(head.headers, name) for name in (b"content-type", b"content-encoding"))
        return check is not None and is_json(*forms) and check(await read_body())

    def _addressed(self, upstream: UpstreamRequest) -> UpstreamRequest:
        outbound, route, protocol = self._outbound, self._outbound.route, self._protocol
        proxy = outbound.proxy(self._source, protocol) if outbound.is_plain(protocol) else None
        upstream = replace(upstream, server=(_is_mirror(self._source), proxy, protocol))
        if proxy is None:
            return upstream
        outbound.drop_spare()  # That one is a tunnel.
        # Not from `Host`, which may leave out the port and so send the proxy to port 80.
        origin = f"http://{route.host}" if route.port == 80 else f"http://{route.host}:{route.port}"
        headers = upstream.headers + dialer.proxy_headers(proxy)
        return replace(upstream, target=origin.encode() + upstream.target, headers=headers)

    async def _explain_lost_upgrade(self, response: UpstreamResponse) -> UpstreamResponse:
        if response.status in _WANTS_THE_UPGRADE:
            self.explain(UnreadableError("the proxy passes on no Upgrade except to WebSocket"))
        return response

    async def connect(self) -> Stream:
        return await self._outbound.connect(self._source, self._protocol)

    def response_headers(self, headers: Headers) -> Headers:
        # Again for each answer, since a connection can outlast the job that opened it.
        self._context.monitor.reached(self._outbound.label)
        is_signed_in = self._outbound.route.credentials or _signs_in(self._source)
        return without(headers, [b"set-cookie"]) if is_signed_in else headers

    def explain(self, error: RequestError) -> tuple[HTTPStatus, str]:
        return self._outbound.explain(error)


def _is_mirror(source: Source | None) -> bool:
    return source is not None and source.is_mirror


def _signs_in(source: Source | None) -> bool:
    return source is not None and source.signs_in
