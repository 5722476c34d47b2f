"""The daemon's way to a live bundle's layered files. Everything here blocks."""

import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sandbox_core.engines.layers import forms, orders
from sandbox_core.engines.layers.layered_file import LayeredFile
from sandbox_core.system.files import opened

_ORDER_TIMEOUT_S = 120


def is_served(path: Path) -> bool:
    return orders.socket_of(path).exists()


def connect(path: Path) -> socket.socket:
    """Raises ConnectionError if its server has ended. Nothing ever arrives on it unasked."""
    with (
        opened(orders.socket_of(path), os.O_PATH) as address,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection,
    ):
        connection.settimeout(_ORDER_TIMEOUT_S)
        connection.connect(f"/proc/self/fd/{address}")
        return connection.dup()


class ServedFile:
    """As `LayeredFile`, by way of its server. Also raises ConnectionError and TimeoutError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection = connect(path)

    def close(self) -> None:
        self._connection.close()

    def _ask(self, order: bytes) -> bool:
        self._connection.send(order)
        if not (answer := self._connection.recv(orders.ANSWER.size)):
            raise ConnectionResetError
        number, result = orders.ANSWER.unpack(answer)
        if number:
            raise OSError(number, os.strerror(number))
        return bool(result)

    def update(self, pieces: Iterable[tuple[int, bytes]]) -> None:
        message = bytearray(orders.UPDATE)
        for offset, data in pieces:
            for at in range(0, len(data), orders.MAX_PIECE_BYTES):
                part = memoryview(data)[at : at + orders.MAX_PIECE_BYTES]
                if len(message) + orders.PIECE.size + len(part) > orders.MAX_MESSAGE_BYTES:
                    self._connection.send(message)
                    message = bytearray(orders.UPDATE)
                message += orders.PIECE.pack(offset + at, len(part))
                message += part
        self._connection.send(message)
        self.ping()

    def merge(self) -> None:
        """In steps, between which the guest is served."""
        self._ask(orders.BEGIN_MERGE)
        while self._ask(orders.MERGE_STEP):
            pass

    def save_to(self, directory: Path) -> None:
        self._ask(orders.SAVE)
        outbox = orders.outbox_of(self._path)
        for each in outbox.iterdir():
            each.rename(directory / each.name)
        outbox.rmdir()

    def reload(self) -> None:
        """Its VMM must be paused, and have no page that the file lacks."""
        self._ask(orders.RELOAD)

    def ping(self) -> None:
        """Returns once all earlier orders have been carried out, whoever gave them."""
        self._ask(orders.PING)


@contextmanager
def open_layered(path: Path) -> Iterator[LayeredFile | ServedFile]:
    """If it has no server, nothing may write to it. A plain file then becomes its first layer."""
    if is_served(path):
        with closing(ServedFile(path)) as served:
            yield served
        return
    if not forms.is_layered(path):
        forms.link_as_layered(path, path)
    with closing(LayeredFile(path, durable=False)) as file:
        yield file
        file.flush()
