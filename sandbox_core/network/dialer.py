"""Connecting to the outside. A name is resolved once, and only a checked address is dialled."""

import errno
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from ipaddress import IPv4Address, IPv6Address, ip_address

import anyio
import h11
from anyio import to_thread

from policies.network.addresses import address_class, is_internal
from policies.network.hosts import Pattern
from policies.network.presets import Source
from policies.network.route import DeniedError, Route
from sandbox_core.network.host_settings import HostSettings, UpstreamProxy
from sandbox_core.network.http import OutageError
from sandbox_core.network.http_heads import MAX_RESPONSE_HEAD_BYTES
from sandbox_core.network.streams import Pace, TcpStream

Address = IPv4Address | IPv6Address

DIAL_TIMEOUT_S = 20
_NEXT_ADDRESS_AFTER_S = 4
_MAX_ADDRESSES = 8
_LOOKUPS_AT_ONCE = 8


def resolve(host: str) -> list[Address]:
    """Blocks. Empty if the name is unknown."""
    try:
        found = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
    except socket.gaierror:
        return []
    return list(dict.fromkeys(ip_address(each[4][0]) for each in found))


def is_own(address: Address) -> bool:
    """Whether this host has the address. The kernel is asked, and no packet is sent."""
    try:
        with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
            probe.bind((str(address), 0))
            # Where any address can be bound, only a real one can then be a source.
            probe.connect((str(address), 9))
    except OSError as error:
        not_ours = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT, errno.ENETUNREACH, errno.EINVAL)
        return error.errno not in not_ours
    return True


def _family(address: Address) -> socket.AddressFamily:
    return socket.AF_INET if address.version == 4 else socket.AF_INET6


async def connect(address: Address, port: int) -> socket.socket:
    client = socket.socket(_family(address), socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        number = client.connect_ex((str(address), port))
        if number == errno.EINPROGRESS:
            await anyio.wait_writable(client)
            number = client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if number:
            raise OSError(number, os.strerror(number))
    except BaseException:
        client.close()
        raise
    return client


@dataclass(frozen=True)
class Outside:
    """All that a dialer asks of the system."""

    resolve: Callable[[str], list[Address]] = resolve
    is_own: Callable[[Address], bool] = is_own
    connect: Callable[[Address, int], Awaitable[socket.socket]] = connect


def server_name(route: Route, source: Source | None) -> str:
    return (source and source.real_host) or route.host


def proxy_for(
    settings: HostSettings, route: Route, source: Source | None, *, plain_http: bool
) -> UpstreamProxy | None:
    if route.pin is not None or (source and source.real_host):
        return None
    try:
        return settings.proxy_for(route.host, route.port, plain_http=plain_http)
    except OSError as error:
        raise OutageError("this host's proxy setting is unusable; see `firecell doctor`") from error


class Dialer:
    """For one machine, whose slow lookups then hold up no other."""

    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        self._lookups = anyio.CapacityLimiter(_LOOKUPS_AT_ONCE)

    async def dial(
        self, route: Route, source: Source | None, proxy: UpstreamProxy | None, pace: Pace
    ) -> TcpStream:
        """To the server, or else to `proxy`. Raises DeniedError or OutageError."""
        if route.pin is not None:
            addresses, port = await self._resolve(route.pin[0]), route.pin[1]
        else:
            found = await self._resolve(server_name(route, source))
            addresses, port = self._permitted(found, route, source), route.port
        if proxy is not None:
            # Behind a proxy, outside names often do not resolve. It then judges the address.
            addresses, port = await self._resolve(proxy.host), proxy.port
        whose = "the upstream proxy" if proxy else "the server"
        if not addresses:
            raise OutageError(f"the name of {whose} does not resolve")
        return TcpStream(await self._connect(addresses, port, whose), pace)

    async def _resolve(self, host: str) -> list[Address]:
        try:
            return [ip_address(host)]
        except ValueError:
            return await to_thread.run_sync(
                self._outside.resolve, host, abandon_on_cancel=True, limiter=self._lookups
            )

    def _permitted(
        self, found: list[Address], route: Route, source: Source | None
    ) -> list[Address]:
        def obstacle(address: Address) -> str | None:
            kind = address_class(address)
            mirror = source if source is not None and source.is_mirror else None
            may_be_this_host = mirror is not None and not mirror.is_linked
            if not (
                kind == "public"
                or (mirror is not None and is_internal(address))
                or (may_be_this_host and kind == "loopback")
            ):
                return f"a {kind} address"
            if may_be_this_host:
                return None
            return "an address of this host" if self._outside.is_own(address) else None

        obstacles = {address: obstacle(address) for address in found[: 4 * _MAX_ADDRESSES]}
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
            with anyio.move_on_after(None if address == last else _NEXT_ADDRESS_AFTER_S):
                try:
                    return await self._outside.connect(address, port)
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
    try:
        await stream.send(
            parser.send(h11.Request(method="CONNECT", target=target, headers=headers))
        )
        parser.send(h11.EndOfMessage())
        while not isinstance(event := parser.next_event(), h11.Response):
            if event is h11.NEED_DATA:
                parser.receive_data(await stream.receive())
    except (OSError, h11.RemoteProtocolError) as error:
        raise OutageError("the upstream proxy broke off") from error
    if not HTTPStatus.OK <= event.status_code < HTTPStatus.MULTIPLE_CHOICES:
        raise OutageError(f"the upstream proxy answered {event.status_code}")
    stream.unread(parser.trailing_data[0])
