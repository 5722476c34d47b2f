"""Two named pipes as one stream. A later daemon can open them again, unlike a socket pair."""

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import ByteStream
from anyio.lowlevel import checkpoint

from sandbox_core.concurrency.descriptors import close_after_waiters


class Pipes(ByteStream):
    def __init__(self, outgoing: Path, incoming: Path) -> None:
        """Raises OSError if nothing has the other end."""
        with ExitStack() as stack:
            self._outgoing = os.open(outgoing, os.O_WRONLY | os.O_NONBLOCK)
            stack.callback(os.close, self._outgoing)
            self._incoming = os.open(incoming, os.O_RDONLY | os.O_NONBLOCK)
            stack.pop_all()
        self._is_closed = False

    async def receive(self, max_bytes: int = 65536) -> bytes:
        await checkpoint()
        while not self._is_closed:
            try:
                if data := os.read(self._incoming, max_bytes):
                    return data
                raise anyio.EndOfStream
            except BlockingIOError:
                await anyio.wait_readable(self._incoming)
        raise anyio.ClosedResourceError

    async def send(self, item: bytes) -> None:
        rest = memoryview(item)
        while rest:
            if self._is_closed:
                raise anyio.ClosedResourceError
            try:
                rest = rest[os.write(self._outgoing, rest) :]
            except BlockingIOError:
                await anyio.wait_writable(self._outgoing)
            except BrokenPipeError as error:
                raise anyio.BrokenResourceError from error

    async def send_eof(self) -> None:
        """The guest holds both ends of each pipe, so it would never see one."""

    async def aclose(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            for descriptor in (self._outgoing, self._incoming):
                close_after_waiters(descriptor, partial(os.close, descriptor))
