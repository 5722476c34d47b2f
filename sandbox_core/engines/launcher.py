"""The daemon's side of the launcher, which `launcher_main` describes."""

import json
import os
import select
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass

import anyio
from anyio import abc

from sandbox_core.engines.cgroups import Cgroups
from sandbox_core.engines.errors import EngineError
from sandbox_core.engines.launch_plan import LISTEN_AGAIN, MAX_MESSAGE_BYTES, Plan
from sandbox_core.engines.listeners import Listeners
from sandbox_core.system.process import Process

_MAIN_MODULE = "sandbox_core.engines.launcher_main"
INHERITED_VARIABLES = ("PYTHONPATH", "LD_LIBRARY_PATH")
_LEAVE_TIMEOUT_S = 10


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    ours.setblocking(False)
    return ours, theirs


@dataclass
class Slot:
    """A process that waits in new namespaces to become an engine. It ends if the slot is closed."""

    _connection: socket.socket
    _for_listeners: socket.socket

    async def process(self) -> Process:
        """Call once. The caller owns the result."""
        message, descriptors = await self._receive()
        if not descriptors:
            raise _failure(message)
        return Process(int(message), descriptors[0])

    def has_died(self) -> bool:
        poller = select.poll()
        poller.register(self._connection, 0)  # A hang-up is always reported.
        return bool(poller.poll(0))

    def hand_over(self, listeners: Listeners) -> None:
        listeners.expect_on(socket.socket(fileno=self._for_listeners.detach()))

    def close(self) -> None:
        anyio.notify_closing(self._connection)
        self._connection.close()
        self._for_listeners.close()

    async def run(self, plan: Plan, log: int) -> None:
        """`log` becomes the program's stdout and stderr."""
        try:
            socket.send_fds(self._connection, [json.dumps(plan).encode()], [log])
        except ConnectionError:
            raise _failure((await self._receive())[0]) from None
        if message := (await self._receive())[0]:
            raise _failure(message)

    async def _receive(self) -> tuple[bytes, list[int]]:
        await anyio.wait_readable(self._connection)
        message, descriptors, _, _ = socket.recv_fds(self._connection, MAX_MESSAGE_BYTES, 1)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return message, descriptors


def _failure(message: bytes) -> EngineError:
    return EngineError(f"its jail could not be made ({message.decode() or 'the launcher ended'})")


class Launcher:
    def __init__(self, cgroups: Cgroups, warden: Sequence[str]) -> None:
        """`warden` is a command that looks after the guests if we die, or call `leave`."""
        self.cgroups = cgroups
        self._warden = warden
        self._spares: dict[bytes, Slot] = {}
        self._lock = anyio.Lock()
        self._running: tuple[abc.Process, socket.socket] | None = None

    @asynccontextmanager
    async def slot(self, kind: bytes, listeners: Listeners) -> AsyncIterator[Slot]:
        """The caller sets the deadline."""
        slot = self._spares.pop(kind, None)
        if slot is not None and slot.has_died():
            slot.close()
            slot = None
        with closing(slot or await self._new_slot(kind)) as slot:
            slot.hand_over(listeners)
            yield slot
        # In a daemon, the next one's namespaces are made while this guest starts.
        if self._warden and kind not in self._spares:
            spare = await self._new_slot(kind)
            if self._spares.setdefault(kind, spare) is not spare:
                spare.close()

    async def _new_slot(self, kind: bytes) -> Slot:
        (connection, their_end), (for_listeners, theirs) = _socket_pair(), _socket_pair()
        slot = Slot(connection, for_listeners)
        with their_end, theirs:
            try:
                await self._send(kind, [their_end.fileno(), theirs.fileno()])
            except BaseException:
                slot.close()
                raise
        return slot

    async def listen_again(self, kind: bytes, engine: Process, listeners: Listeners) -> None:
        """For a guest that an earlier daemon started. The caller sets the deadline."""
        ours, theirs = _socket_pair()
        listeners.expect_on(ours)
        with theirs:
            await self._send(LISTEN_AGAIN[kind], [theirs.fileno(), engine.fileno()])

    async def _send(self, order: bytes, descriptors: list[int]) -> None:
        async with self._lock:
            try:
                control = await self._start()
                await anyio.wait_writable(control)
                socket.send_fds(control, [order], descriptors)
            except ConnectionError:
                await self.aclose()
                socket.send_fds(await self._start(), [order], descriptors)

    async def start(self) -> None:
        """Start now, or again if it has been killed, so that no machine need wait for it."""
        async with self._lock:
            if self._running is not None and self._running[0].returncode is not None:
                await self.aclose()
            await self._start()

    async def _start(self) -> socket.socket:
        if self._running is None:
            ours, theirs = _socket_pair()
            with theirs, anyio.CancelScope(shield=True):
                process = await anyio.open_process(
                    [sys.executable, "-P", "-m", _MAIN_MODULE, *self._warden],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,  # It reports on each slot's own connection.
                    cwd="/",
                    env={k: v for k, v in os.environ.items() if k in INHERITED_VARIABLES},
                    start_new_session=True,
                )
            self._running = process, ours
        return self._running[1]

    async def leave(self) -> None:
        """Before `aclose`, if guests are to go on with no daemon."""
        if self._running is not None:
            self._running[1].close()
            with anyio.move_on_after(_LEAVE_TIMEOUT_S, shield=True):
                await self._running[0].wait()

    async def aclose(self) -> None:
        """End the launcher. The guests that it started go on."""
        while self._spares:
            self._spares.popitem()[1].close()
        if self._running is not None:
            (process, control), self._running = self._running, None
            with anyio.CancelScope(shield=True), control:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.aclose()
