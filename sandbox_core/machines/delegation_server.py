"""The process that serves firecell's tools to one run that delegates.

It is told at its start whom it speaks for, and only that machine's gateway connects to it. So no
token is needed, and the guest's requests are parsed outside the daemon.
"""

import os
import subprocess
import sys
from contextlib import AsyncExitStack, suppress

import anyio
from anyio import to_thread
from anyio.abc import Process

from sandbox_core.home import Home
from sandbox_core.network.http import OutageError
from sandbox_core.network.streams import Flow, Stream, TcpStream
from sandbox_core.store.tables import MachineRow
from sandbox_core.system import unix

_MODULE = "mcp_server.http.delegation"
_PORT = 80


class DelegationServer:
    """A `Peer`. Its process starts with the first connection, and again if it has died."""

    def __init__(self, home: Home, row: MachineRow) -> None:
        self._home = home
        self._row = row
        # The process, and the handle of its listener.
        self._running: tuple[Process, int] | None = None
        self._held = AsyncExitStack()
        self._starting = anyio.Lock()

    async def connect(self, port: int, flow: Flow, *, localhost: bool) -> Stream:
        if port != _PORT:
            raise OutageError("firecell's tools are on plain HTTP, at port 80")
        try:
            async with self._starting:
                if self._running is None or self._running[0].returncode is not None:
                    self._running = await self._start()
                return TcpStream(unix.connect_by_handle(self._running[1]), flow)
        except OSError:
            raise OutageError("firecell's tools are not available; try again") from None

    def on_traffic(self) -> None:
        pass

    async def _start(self) -> tuple[Process, int]:
        """Connections wait in the listener's queue until it is ready."""
        await self.aclose()
        with anyio.CancelScope(shield=True):
            home, row = self._home, self._row
            listener, handle = await to_thread.run_sync(unix.listen_unnamed, home.path)
            self._held.callback(os.close, handle)
            with listener, await to_thread.run_sync(home.log.open, "ab") as log:
                arguments = str(home.path), row.tenant, row.id, row.name, str(listener.fileno())
                # It ends when its input does, and so also if the daemon is killed.
                process = await anyio.open_process(
                    [sys.executable, "-P", "-m", _MODULE, *arguments],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    pass_fds=[listener.fileno()],
                )
            self._held.push_async_callback(_end, process)
        return process, handle

    async def aclose(self) -> None:
        self._running = None
        with anyio.CancelScope(shield=True):
            await self._held.aclose()


async def _end(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.aclose()
