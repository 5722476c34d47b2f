"""This process's standard streams, for an attachment. They are shared, so they stay blocking."""

import os
import select
from contextlib import suppress

import anyio
from anyio import to_thread

from policies.shield import Shield
from sandbox_core.api.attached import MAX_INPUT_BYTES

STDIN, STDOUT, STDERR = 0, 1, 2


async def read_stdin() -> bytes:
    with suppress(PermissionError):  # A file, which cannot be waited for, and need not be.
        await anyio.wait_readable(STDIN)
    try:
        return os.read(STDIN, MAX_INPUT_BYTES)
    except OSError:  # Its terminal has gone.
        return b""


class Outlet:
    """A pipe or a file gets every byte, and a terminal only what is safe for it."""

    def __init__(
        self, descriptor: int, *, full_screen: bool = False, may_break: bool = False
    ) -> None:
        """If it `may_break`, what its reader does not stay for is dropped."""
        self._may_break = may_break
        self._descriptor = descriptor
        self._shield = Shield(full_screen=full_screen) if os.isatty(descriptor) else None
        self.is_in_a_line = False

    async def write(self, data: bytes) -> None:
        self.is_in_a_line = not data.endswith(b"\n")
        safe = self._shield.feed(data) if self._shield else data
        await to_thread.run_sync(self._write_all, safe, abandon_on_cancel=True)

    def close(self) -> None:
        if self._shield is not None:
            with suppress(OSError):
                self._write_all(self._shield.finish())

    def _write_all(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BrokenPipeError:
                if not self._may_break:
                    raise
                return
            except BlockingIOError:  # Whoever shares it has made it non-blocking.
                select.select([], [self._descriptor], [])
