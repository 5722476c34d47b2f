"""The host's network as the proxy uses it, and which addresses it may dial."""

import errno
import os
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_address

import anyio

from policies.network.addresses import address_class, is_internal
from policies.network.presets import Source

Address = IPv4Address | IPv6Address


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
class Uplink:
    resolve: Callable[[str], list[Address]] = resolve
    is_own: Callable[[Address], bool] = is_own
    connect: Callable[[Address, int], Awaitable[socket.socket]] = connect
    # Of every host of the cluster, if this is a node of one. Ray listens there.
    cluster: set[Address] = field(default_factory=set)

    def obstacle(self, address: Address, source: Source | None) -> str | None:
        """What the address is, if that forbids dialling it."""
        kind = address_class(address)
        mirror = source if source is not None and source.is_mirror else None
        may_be_this_host = mirror is not None and not mirror.is_linked
        if not (
            kind == "public"
            or (mirror is not None and is_internal(address))
            or (may_be_this_host and kind == "loopback")
        ):
            return f"a {kind} address"
        if address in self.cluster and not may_be_this_host:
            return "an address of this cluster"
        return None if may_be_this_host or not self.is_own(address) else "an address of this host"
