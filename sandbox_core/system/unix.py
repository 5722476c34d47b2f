"""Unix sockets at paths of any length.

A socket address holds 107 bytes, so paths are reached through /proc/self/fd instead.
"""

import os
import secrets
import socket
import struct
from contextlib import suppress
from pathlib import Path

from anyio.abc import SocketAttribute, UNIXSocketStream

from sandbox_core.system.files import opened

_BACKLOG = 512


def _connected(path: Path) -> socket.socket:
    """Connect to the socket at `path`, and never to one that a link there points at.

    A jailed VMM controls the directory of its sockets. Following a link would let it aim the
    daemon at any socket on the host.
    """
    with opened(path, os.O_PATH | os.O_NOFOLLOW) as target:
        return connect_by_handle(target)


def connect_by_handle(handle: int) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as client:
        client.setblocking(False)
        client.connect(f"/proc/self/fd/{handle}")
        return client.dup()


async def connect(path: Path) -> UNIXSocketStream:
    return await UNIXSocketStream.from_socket(_connected(path))


def is_listening(path: Path) -> bool:
    """Blocks."""
    with suppress(OSError), _connected(path):
        return True
    return False


def listen(path: Path) -> socket.socket:
    """Listen at `path`, in place of any socket that was left there."""
    path.unlink(missing_ok=True)
    with opened(path.parent, os.O_PATH | os.O_DIRECTORY) as directory:
        address = f"/proc/self/fd/{directory}/{path.name}"
        return socket.create_server(address, family=socket.AF_UNIX, backlog=_BACKLOG)


def listen_unnamed(directory: Path) -> tuple[socket.socket, int]:
    """A listener that has no name, and the only handle by which to connect to it."""
    path = directory / f"{secrets.token_hex(8)}.sock"
    try:
        with listen(path) as listener:
            return listener.dup(), os.open(path, os.O_PATH)
    finally:
        path.unlink(missing_ok=True)


def peer_pid(stream: UNIXSocketStream) -> int:
    """The process at the other end, as the kernel names it to us."""
    raw = stream.extra(SocketAttribute.raw_socket)
    credentials = raw.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return int(struct.unpack("iII", credentials)[0])
