"""Runs in a guest, with an address and a port. It greets, or after an upgrade echoes lines."""

import os
import socket
import sys
import threading


def serve(connection: socket.socket) -> None:
    with connection, connection.makefile("rb") as lines:
        head = b"".join(iter(lambda: lines.readline().rstrip(b"\r\n"), b"")).lower()
        if b"upgrade: websocket" in head:
            connection.sendall(
                b"HTTP/1.1 101 \r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
            )
            for line in lines:
                connection.sendall(line)
        else:
            connection.sendall(b"HTTP/1.0 200 OK\r\n\r\nhello from %s\n" % os.uname()[1].encode())


listener = socket.create_server((sys.argv[1], int(sys.argv[2])))
if os.fork() == 0:
    os.closerange(0, 3)
    while True:
        threading.Thread(target=serve, args=(listener.accept()[0],)).start()
