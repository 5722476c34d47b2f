"""Unix sockets at paths of any length.

A socket address holds 107 bytes, so paths are reached through /proc/self/fd instead.
"""

import os
import socket
import struct
from contextlib import ExitStack, suppress
from pathlib import Path

from anyio.abc import SocketAttribute, UNIXSocketStream

_BACKLOG = 512


async def connect(path: Path) -> UNIXSocketStream:
    """Connect to the socket at `path`, and never to one that a link there points at.

    A jailed VMM controls the directory of its sockets. Following a link would let it aim the
    daemon at any socket on the host.
    """
    descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    client = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        client.connect(f"/proc/self/fd/{descriptor}")
        return await UNIXSocketStream.from_socket(client)
    except BaseException:
        client.close()
        raise
    finally:
        os.close(descriptor)


def is_listening(path: Path) -> bool:
    """Blocks."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as client, ExitStack() as stack:
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        stack.callback(os.close, descriptor)
        client.setblocking(False)
        client.connect(f"/proc/self/fd/{descriptor}")
        return True
    return False


def listen(path: Path) -> socket.socket:
    """Listen at `path`, in place of any socket that was left there."""
    path.unlink(missing_ok=True)
    directory = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    server = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        server.bind(f"/proc/self/fd/{directory}/{path.name}")
        server.listen(_BACKLOG)
    except BaseException:
        server.close()
        raise
    finally:
        os.close(directory)
    return server


def peer_pid(stream: UNIXSocketStream) -> int:
    """The process at the other end, as the kernel names it to us."""
    raw = stream.extra(SocketAttribute.raw_socket)
    credentials = raw.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return int(struct.unpack("iII", credentials)[0])
