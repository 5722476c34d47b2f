"""Connecting to the outside. A name is resolved once, and only a checked address is dialled."""

import os
import socket
from collections.abc import Sequence
from http import HTTPStatus
from ipaddress import ip_address

import anyio
import h11
from anyio import to_thread

from policies.network.addresses import address_class
from policies.network.hosts import Pattern
from policies.network.presets import Source
from policies.network.route import DeniedError, EgressRoute
from sandbox_core.network.host_settings import UpstreamProxy
from sandbox_core.network.http import OutageError
from sandbox_core.network.messages import MAX_RESPONSE_HEAD_BYTES
from sandbox_core.network.streams import Flow, TcpStream
from sandbox_core.network.uplink import Address, Uplink

DIAL_TIMEOUT_S = 20
# How long one address may be silent before the next is tried.
NEXT_ADDRESS_AFTER_S = 4
_MAX_ADDRESSES = 8
_LOOKUPS_AT_ONCE = 8


def server_name(route: EgressRoute, source: Source | None) -> str:
    return (source and source.real_host) or route.host


class UpstreamDialer:
    """For one machine, whose slow lookups then hold up no other."""

    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self._lookups = anyio.CapacityLimiter(_LOOKUPS_AT_ONCE)
        # Only these may redirect to a private address, or a public registry could open any.
        self._private_mirrors: set[str] = set()

    async def dial(
        self, route: EgressRoute, source: Source | None, proxy: UpstreamProxy | None, flow: Flow
    ) -> TcpStream:
        """To the server, or else to `proxy`. Raises DeniedError or OutageError."""
        if source and source.sent_by and source.sent_by not in self._private_mirrors:
            source = None
        if route.pin is not None:
            addresses, port = await self._resolve(route.pin[0]), route.pin[1]
        else:
            found = await self._resolve(server_name(route, source))
            addresses, port = self._permitted(found, route, source), route.port
        kinds = set(map(address_class, addresses))
        if source and source.is_mirror and kinds and "public" not in kinds:
            self._private_mirrors.add(route.host)
        if proxy is not None:
            # Behind a proxy, outside names often do not resolve. It then judges the address.
            addresses, port = await self._resolve(proxy.host), proxy.port
        whose = "the upstream proxy" if proxy else "the server"
        if not addresses:
            raise OutageError(f"the name of {whose} does not resolve")
        return TcpStream(await self._connect(addresses, port, whose), flow)

    async def _resolve(self, host: str) -> list[Address]:
        try:
            return [ip_address(host)]
        except ValueError:
            return await to_thread.run_sync(
                self._uplink.resolve, host, abandon_on_cancel=True, limiter=self._lookups
            )

    def _permitted(
        self, found: list[Address], route: EgressRoute, source: Source | None
    ) -> list[Address]:
        found = found[: 4 * _MAX_ADDRESSES]
        obstacles = {address: self._uplink.obstacle(address, source) for address in found}
        permitted = [address for address, why in obstacles.items() if why is None]
        if found and not permitted:
            raise DeniedError(
                f"it leads to {obstacles[found[0]]}, which only upstream.pin in the policy opens",
                f"Ask the operator to pin {Pattern(route.host, route.port)}.",
            )
        return permitted

    async def _connect(self, addresses: Sequence[Address], port: int, whose: str) -> socket.socket:
        # IPv4 first, since a broken route for IPv6 is the more common, and the slower to show.
        *others, last = sorted(addresses, key=lambda address: address.version)[:_MAX_ADDRESSES]
        failure = None
        for address in (*others, last):
            with anyio.move_on_after(None if address == last else NEXT_ADDRESS_AFTER_S):
                try:
                    return await self._uplink.connect(address, port)
                except OSError as error:
                    failure = failure or error
        why = os.strerror(failure.errno) if failure and failure.errno else "no answer"
        raise OutageError(f"could not connect to {whose}: {why}") from failure


def proxy_headers(proxy: UpstreamProxy) -> list[tuple[bytes, bytes]]:
    return [(b"Proxy-Authorization", proxy.authorization.encode())] if proxy.authorization else []


async def open_tunnel(stream: TcpStream, proxy: UpstreamProxy, host: str, port: int) -> None:
    """Have the proxy at the other end of `stream` connect it to a server."""
    parser = h11.Connection(h11.CLIENT, MAX_RESPONSE_HEAD_BYTES)
    target = f"{host}:{port}".encode()
    headers = [(b"Host", target), *proxy_headers(proxy)]
    request = h11.Request(method="CONNECT", target=target, headers=headers)
    try:
        await stream.send(parser.send(request))
        parser.send(h11.EndOfMessage())
        while not isinstance(event := parser.next_event(), h11.Response):
            if event is h11.NEED_DATA:
                parser.receive_data(await stream.receive())
    except (OSError, h11.RemoteProtocolError) as error:
        raise OutageError("the upstream proxy broke off") from error
    if not HTTPStatus.OK <= event.status_code < HTTPStatus.MULTIPLE_CHOICES:
        raise OutageError(f"the upstream proxy answered {event.status_code}")
    stream.unread(parser.trailing_data[0])
