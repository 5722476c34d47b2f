"""Ends the connections that a restored guest had with the world. See sock_diag(7).

Their other ends have gone without a word, so a program that only reads would wait for ever.
"""

import socket
import struct
from collections.abc import Iterator

from .protocol import GUEST_ADDRESS

_NETLINK_SOCK_DIAG = 4
_DUMP, _DESTROY = 20, 21
_REQUEST, _ALL = 0x1, 0x300
_HEADER = struct.Struct("=IHH8x")
_ID_BYTES = 48
# Established, or closed in one direction only.
_STATES = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8
_OPENING = 1 << 2 | 1 << 3
_OWN = socket.inet_aton(GUEST_ADDRESS)
# Java and others reach IPv4 through sockets of IPv6.
_OWN_AS = {socket.AF_INET: _OWN + bytes(12), socket.AF_INET6: bytes(10) + b"\xff\xff" + _OWN}


def has_outside_connections() -> bool:
    """Also one that is only being made."""
    try:
        if not _has_tcp_sockets():
            return False
        with _kernel() as kernel:
            return bool(_outside_connections(kernel, _STATES | _OPENING))
    except OSError:
        return True


def drop_outside_connections() -> None:
    with _kernel() as kernel:
        for family, identity in _outside_connections(kernel, _STATES):
            kernel.send(_message(_DESTROY, _REQUEST, family, _STATES, identity))


def _has_tcp_sockets() -> bool:
    """Much cheaper to ask, and mostly enough."""
    for path, none in (("sockstat", b"TCP: inuse 0 "), ("sockstat6", b"TCP6: inuse 0\n")):
        with open(f"/proc/net/{path}", "rb", buffering=0) as file:
            if none not in file.read(4096):
                return True
    return False


def _kernel() -> socket.socket:
    """It answers within each call."""
    kind = socket.SOCK_RAW | socket.SOCK_NONBLOCK
    return socket.socket(socket.AF_NETLINK, kind, _NETLINK_SOCK_DIAG)


def _outside_connections(kernel: socket.socket, states: int) -> list[tuple[int, bytes]]:
    return [
        (family, identity)
        for family, own in _OWN_AS.items()
        for identity in _connections(kernel, family, states)
        if identity[4:20] == own and identity[20:36] != own
    ]


def _connections(kernel: socket.socket, family: int, states: int) -> Iterator[bytes]:
    """For each, two ports, the local address, the remote one, and what else names it."""
    kernel.send(_message(_DUMP, _REQUEST | _ALL, family, states, bytes(_ID_BYTES)))
    while data := kernel.recv(64 * 1024):
        while data:
            length, kind, _ = _HEADER.unpack_from(data)
            if kind != _DUMP:
                return
            yield data[_HEADER.size + 4 :][:_ID_BYTES]
            data = data[(length + 3) & ~3 :]


def _message(kind: int, flags: int, family: int, states: int, identity: bytes) -> bytes:
    body = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, states) + identity
    return _HEADER.pack(_HEADER.size + len(body), kind, flags) + body
