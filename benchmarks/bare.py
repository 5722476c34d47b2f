"""The bare VMM: the product's VMM, kernel and image, on plain files.

It has no daemon, jail, network or MCP.
"""

import dataclasses
import os
import subprocess
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.engines.bundle import SOCKETS, Size
from sandbox_core.engines.engine import Engine
from sandbox_core.engines.process import GuestProcess
from sandbox_core.engines.vmm import files
from sandbox_core.engines.vmm.engine import VmmEngine
from sandbox_core.engines.vmm.firecracker import Firecracker, FirecrackerGuest
from sandbox_core.engines.vmm.guest import VmmGuest
from sandbox_core.engines.vmm.qemu import Qemu, QemuGuest
from sandbox_core.images import agent
from sandbox_core.images.cache import Cache
from sandbox_core.images.kit import Kit
from sandbox_core.system.files import clone
from sandbox_core.system.process import Process

_TIMEOUT_S = 120
_MAX_OUTPUT_BYTES = 1024 * 1024


def _spawn(guest: VmmGuest, argv: list[str]) -> None:
    (guest.bundle / SOCKETS).mkdir()
    null = subprocess.DEVNULL
    child = subprocess.Popen(argv, cwd=guest.bundle.path, stdin=null, stdout=null, stderr=null)
    guest.process = GuestProcess(guest.bundle, Process(child.pid, os.pidfd_open(child.pid)))
    guest.inside = Path()


class _BareQemu(Qemu):
    async def start(self, guest: QemuGuest, *, restoring: bool) -> None:
        argv = self.command(guest.manifest.size, Path(), restoring=restoring)
        network = argv.index("-netdev")
        del argv[network : network + 4]
        (guest.bundle / files.MEMORY).chmod(0o644)  # Outside the jail, QEMU opens it for writing.
        _spawn(guest, argv)
        with guest.process.step("start", _TIMEOUT_S):
            await self._load(guest, restoring)


class _BareFirecracker(Firecracker):
    async def start(self, guest: FirecrackerGuest, *, restoring: bool) -> None:
        _spawn(guest, [str(self.binaries.firecracker), "--api-sock", f"{SOCKETS}/api"])
        with guest.process.step("start", _TIMEOUT_S):
            await self._load(guest, restoring)

    def boot_requests(self, size: Size, directory: Path) -> dict[str, dict[str, object]]:
        requests = super().boot_requests(size, directory)
        return {path: body for path, body in requests.items() if "network" not in path}


class BareGuest:
    def __init__(self, vmm: VmmGuest) -> None:
        self.vmm = vmm
        self._stream: ByteStream | None = None

    @property
    def pids(self) -> list[int]:
        assert self.vmm.process.pid is not None
        return [self.vmm.process.pid]

    async def run(self, command: str) -> bytes:
        with anyio.fail_after(_TIMEOUT_S):
            while True:
                try:
                    self._stream = self._stream or await self.vmm.connect_agent()
                    await self._stream.send(command.encode())
                    answers = BufferedByteReceiveStream(self._stream)
                    return await answers.receive_until(b"\0", _MAX_OUTPUT_BYTES)
                except (ConnectionError, anyio.IncompleteRead, anyio.BrokenResourceError):
                    await self.hang_up()
                    await anyio.sleep(0.001)

    async def hang_up(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            await anyio.aclose_forcefully(stream)


class Bare:
    def __init__(self, engine: Engine, kit: Kit, size: Size) -> None:
        kind = _BareQemu if isinstance(engine, Qemu) else _BareFirecracker
        self._engine: VmmEngine[Any] = kind(**vars(engine))
        self._engine.has_fuse = False
        self._kit = kit
        self._manifest = engine.manifest(kit.image, size)
        self._template = engine.unused_bundle()

    @classmethod
    async def prepare(cls, cache: Cache, engine: Engine, kit: Kit, size: Size) -> "Bare":
        source = await anyio.Path(__file__).with_name("bare_agent.py").read_bytes()
        entry = await agent.ensure(cache, {"__main__.py": source}, ignore_progress)
        bare = cls(engine, dataclasses.replace(kit, agent_disk=entry / agent.DISK), size)
        async with bare.booted() as (guest, _):
            await guest.hang_up()
            await guest.vmm.save_as_template(bare._template)
        return bare

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[BareGuest]:
        guest = BareGuest(self._engine.new_guest(self._manifest))
        try:
            yield guest
        finally:
            await guest.hang_up()
            await guest.vmm.destroy()

    @asynccontextmanager
    async def booted(self) -> AsyncIterator[tuple[BareGuest, float]]:
        """A guest, and the seconds from spawning its VMM to the first result of `true`."""
        async with self._running() as guest:
            await self._engine.create_bundle(guest.vmm, self._kit)
            started = time.perf_counter()
            await self._engine.start(guest.vmm, restoring=False)
            await guest.run("true")
            yield guest, time.perf_counter() - started

    @asynccontextmanager
    async def restored(self) -> AsyncIterator[tuple[BareGuest, float]]:
        """As `booted`, from the template."""
        async with self._running() as guest:
            guest.vmm.bundle.create_like(self._template, self._manifest)
            guest.vmm.bundle.link_from(self._template, files.MEMORY, files.STATE)
            clone(self._template / files.DISK, guest.vmm.bundle / files.DISK)
            started = time.perf_counter()
            await self._engine.start(guest.vmm, restoring=True)
            await guest.vmm.resume()
            await guest.run("true")
            yield guest, time.perf_counter() - started
