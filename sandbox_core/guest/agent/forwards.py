"""Listens at the guest's localhost, on each port that the host forwards to its own.

This only makes the address the familiar one. It is the host that decides which ports get through.
"""

import select
import socket
from contextlib import suppress
from functools import partial

from .loop import Loop
from .protocol import RefusedError
from .relays import Relays

_LOOPBACK = ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"))


class Forwards:
    def __init__(self, loop: Loop, relays: Relays) -> None:
        self._loop = loop
        self._relays = relays
        self._listeners: dict[int, list[socket.socket]] = {}

    def follow(self, ports: set[int]) -> None:
        """A machine from a snapshot has listeners that are no longer wanted."""
        for port in self._listeners.keys() - ports:
            for listener in self._listeners.pop(port):
                self._loop.unwatch(listener.fileno())
                listener.close()
        for port in ports - self._listeners.keys():
            self._listeners[port] = []
            for family, address in _LOOPBACK:
                with suppress(OSError):  # A server of the image's own has the port.
                    self._listen(socket.create_server((address, port), family=family), port)

    def _listen(self, listener: socket.socket, port: int) -> None:
        self._listeners[port].append(listener)
        listener.setblocking(False)
        self._loop.watch(listener.fileno(), select.EPOLLIN, partial(self._accept, listener, port))

    def _accept(self, listener: socket.socket, port: int) -> None:
        with suppress(OSError, RefusedError):
            self._relays.forward(listener.accept()[0], port)
