"""Ends the connections that a restored guest had with the world. See sock_diag(7).

Their other ends have gone without a word, so a program that only reads would wait for ever.
"""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from . import libc
from .procfs import read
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


def probe_outside_connections() -> None:
    """For gVisor, which can end none. Each is made to send, and the host answers with a reset."""
    tables = b"".join(read(f"/proc/net/{name}") for name in ("tcp", "tcp6"))
    if _OWN[::-1].hex().upper().encode() not in tables:
        return
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), ExitStack() as stack:  # It may be ending.
            process = os.pidfd_open(int(pid))
            stack.callback(os.close, process)
            for number in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    if os.readlink(f"/proc/{pid}/fd/{number}").startswith("socket:"):
                        _probe_if_outside(libc.pidfd_getfd(process, int(number)))


def _probe_if_outside(descriptor: int) -> None:
    with socket.socket(fileno=descriptor) as each:
        if each.family in _OWN_AS and each.type == socket.SOCK_STREAM:
            own, peer = each.getsockname()[0], each.getpeername()[0]
            if own.endswith(GUEST_ADDRESS) and peer != own:
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
                each.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                # No keepalive goes out while data awaits its acknowledgement, and a restored
                # gVisor has no timer that would send that data again. A FIN does go out.
                each.shutdown(socket.SHUT_WR)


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
