"""Both ends of a download, as cheap as they can be: `GET /N` is answered with N bytes.

Run as a program, with an address and a file of keys, this is the server. It prints its two ports.
"""

import base64
import os
import socket
import ssl
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from sandbox_core.network.authority import Authority

HOST = "files.example.com"
# It looks like a token, so a search for one cannot skip it.
_BLOCK = memoryview(base64.b64encode(os.urandom(768 * 1024)))


def fetch(port: int, ca_file: str | None, size_bytes: int, count: int, reuse: bool) -> float:
    """The seconds for each of `count` requests. With a `ca_file` they use TLS."""
    context = ssl.create_default_context(cafile=ca_file) if ca_file else None
    connections, requests = (1, count) if reuse else (count, 1)
    buffer = bytearray(len(_BLOCK))
    started = time.perf_counter()
    for _ in range(connections):
        client = socket.create_connection(("127.0.0.1", port), timeout=60)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with context.wrap_socket(client, server_hostname=HOST) if context else client as server:
            for _ in range(requests):
                server.sendall(f"GET /{size_bytes} HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
                head, _, start = server.recv(len(buffer)).partition(b"\r\n\r\n")
                if not head.startswith(b"HTTP/1.1 200"):
                    raise RuntimeError(f"the answer was {head + start!r}")
                left = size_bytes - len(start)
                while left:
                    if not (received := server.recv_into(buffer)):
                        raise ConnectionResetError
                    left -= received
    return (time.perf_counter() - started) / count


def _answer(client: socket.socket, context: ssl.SSLContext | None) -> None:
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with (
        suppress(OSError),
        context.wrap_socket(client, server_side=True) if context else client as stream,
    ):
        while request := stream.recv(4096):
            left = int(request.split()[1][1:])
            stream.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % left)
            while left:
                left -= stream.send(_BLOCK[:left])


def _accept(listener: socket.socket, context: ssl.SSLContext | None) -> None:
    while True:
        threading.Thread(target=_answer, args=(listener.accept()[0], context), daemon=True).start()


def main(address: str, keys: str) -> None:
    for context in (None, Authority.open(Path(keys)).context_for(HOST)):
        listener = socket.create_server((address, 0))
        threading.Thread(target=_accept, args=(listener, context), daemon=True).start()
        print(listener.getsockname()[1], flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
