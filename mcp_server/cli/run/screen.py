"""The person's terminal while an agent has all of it, apart from a line for firecell's notices."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from mcp_server.cli.machine.attachment import STDOUT, Outlet, terminal_size
from sandbox_core.api.streams import TerminalSize

# In old output, a question would get an answer that nobody waits for, and a bell means nothing.
_ONLY_LIVE = re.compile(rb"\x1b\[6n|\x07")
_MAY_ERASE_NOTICE = re.compile(rb"\x1b\[(?:[012]?J|\?[0-9;]*(?:47|1049)[0-9;]*[hl])")
_MIN_ROWS_FOR_NOTICE = 5
_OWN_SCREEN, _FORMER_SCREEN = b"\x1b[?1049h\x1b[0m\x1b[H\x1b[2J", b"\x1b[?1049l"


class Screen:
    """A notice takes the last row, and the agent's terminal is then one row shorter."""

    def __init__(self, old_bytes: int) -> None:
        """The first `old_bytes` of the output were written before this person came."""
        self._outlet = Outlet(STDOUT, full_screen=True)
        assert self._outlet.shield is not None
        self._shield = self._outlet.shield
        self._old_bytes = old_bytes
        self._notice = ""
        self._writing = anyio.Lock()
        self.caught_up = anyio.Event()
        self._count(0)

    def size(self) -> TerminalSize:
        """The agent's part."""
        rows, columns = terminal_size()
        has_notice = self._notice and rows >= _MIN_ROWS_FOR_NOTICE
        return rows - 1 if has_notice else rows, columns

    async def write(self, data: bytes) -> None:
        async with self._writing:
            safe = self._shield.feed(data)
            if not self.caught_up.is_set():
                safe = _ONLY_LIVE.sub(b"", safe)
            if self._shield.last_row and _MAY_ERASE_NOTICE.search(safe):
                safe += self._drawing()
            await self._outlet.write_as_it_is(safe)
            self._count(len(data))

    async def skip(self, size_bytes: int) -> None:
        self._count(size_bytes)

    def _count(self, size_bytes: int) -> None:
        self._old_bytes -= size_bytes
        if self._old_bytes <= 0:
            self.caught_up.set()

    async def notify(self, notice: str) -> None:
        """Then give the agent its new `size`."""
        async with self._writing:
            self._notice = notice
            await self._outlet.write_as_it_is(self._laying_out())

    async def resized(self) -> None:
        await self.notify(self._notice)

    def _laying_out(self) -> bytes:
        before, rows = self._shield.last_row, self.size()[0]
        self._shield.last_row = rows if rows < terminal_size()[0] else None
        if self._shield.last_row is None:
            return b"\x1b7\x1b[r\x1b8" if before else b""
        if before == rows:
            return self._drawing()
        # Down and up again, which scrolls by a row if the cursor is on the last.
        return b"\x1b7\x1b[r\x1b8\x1bD\x1b[A\x1b7\x1b[1;%dr\x1b8" % rows + self._drawing()

    def _drawing(self) -> bytes:
        rows, columns = terminal_size()
        text = self._notice.encode("ascii", "replace")[: max(0, columns - 1)]
        return b"\x1b7\x1b[%d;1H\x0f\x1b(B\x1b[0m\x1b[2K\x1b[7m%s\x1b8" % (rows, text)

    def _clearing(self) -> bytes:
        """Gives the notice's row back."""
        row, self._shield.last_row = self._shield.last_row, None
        return b"\x1b7\x1b[r\x1b[%d;1H\x1b[2K\x1b8" % (row + 1) if row else b""

    @asynccontextmanager
    async def taken_over(self) -> AsyncIterator[None]:
        """A blank screen on which the guest cannot write. Afterwards, have the agent redraw."""
        async with self._writing:
            leaving, returning = self._shield.interlude()
            self._notice = ""
            await self._outlet.write_as_it_is(self._clearing() + leaving + _OWN_SCREEN)
            try:
                yield
            finally:
                with anyio.CancelScope(shield=True):
                    await self._outlet.write_as_it_is(_FORMER_SCREEN + returning)

    def close(self) -> None:
        self._outlet.close(self._clearing() + b"\r\n")
