"""The bare VMM: the product's VMM, kernel and image, with no daemon, jail, network or MCP."""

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
from sandbox_core.engines import bundle as files
from sandbox_core.engines.bundle import Bundle, Size
from sandbox_core.engines.firecracker import Firecracker, FirecrackerBackend
from sandbox_core.engines.guests import Guest, Guests, format_disk
from sandbox_core.engines.launcher import Launcher
from sandbox_core.engines.qemu import Qemu, QemuBackend
from sandbox_core.engines.vmm import Backend, Vmm
from sandbox_core.home import Home
from sandbox_core.images import agent
from sandbox_core.images.cache import Cache
from sandbox_core.images.kit import Kit
from sandbox_core.system.process import Process

_TIMEOUT_S = 120
_MAX_OUTPUT_BYTES = 1024 * 1024


def _spawn(bundle: Bundle, argv: list[str]) -> Process:
    (bundle / files.SOCKETS).mkdir()
    null = subprocess.DEVNULL
    child = subprocess.Popen(argv, cwd=bundle.path, stdin=null, stdout=null, stderr=null)
    return Process(child.pid, os.pidfd_open(child.pid))


class _BareQemu(Qemu):
    _inside = Path()

    async def _launch(self, *, restoring: bool) -> None:
        argv = self._backend.command(self.size, self._inside, restoring=restoring)
        network = argv.index("-netdev")
        del argv[network : network + 4]
        (self.bundle / files.MEMORY).chmod(0o644)  # Outside the jail, QEMU opens it for writing.
        self._process = _spawn(self.bundle, argv)


class _BareFirecracker(Firecracker):
    _inside = Path()

    async def _launch(self, *, restoring: bool) -> None:
        program = str(self._backend.binaries.firecracker)
        self._process = _spawn(self.bundle, [program, "--api-sock", f"{files.SOCKETS}/api"])


class _WithoutNetwork(FirecrackerBackend):
    def boot_requests(self, size: Size, directory: Path) -> dict[str, dict[str, object]]:
        requests = super().boot_requests(size, directory)
        return {path: body for path, body in requests.items() if "network" not in path}


class BareGuest:
    def __init__(self, vmm: Vmm[Any]) -> None:
        self.vmm = vmm
        self._stream: ByteStream | None = None

    @property
    def pid(self) -> int:
        assert self.vmm._process is not None
        return self.vmm._process.pid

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
    def __init__(self, home: Home, backend: Backend, kit: Kit, size: Size) -> None:
        self._home = home
        self._backend = backend
        self._kit = kit
        self._guests = Guests(home, backend, Launcher())
        self._manifest = self._guests.manifest(kit.image, size)
        self._template = self._guests.unused_bundle()

    @classmethod
    async def prepare(
        cls, home: Home, cache: Cache, backend: Backend, kit: Kit, size: Size
    ) -> "Bare":
        source = await anyio.Path(__file__).with_name("bare_agent.py").read_bytes()
        entry = await agent.ensure(cache, {"__main__.py": source}, ignore_progress)
        bare = cls(home, backend, dataclasses.replace(kit, agent_disk=entry / agent.DISK), size)
        async with bare.booted() as (guest, _):
            await guest.hang_up()
            await Guest(guest.vmm, bare._manifest).save_for_good(bare._template)
        return bare

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[BareGuest]:
        arguments = self._guests.unused_bundle(), self._manifest.size
        backend = self._backend
        if isinstance(backend, QemuBackend):
            guest = BareGuest(_BareQemu(*arguments, (backend, Launcher())))
        else:
            assert isinstance(backend, FirecrackerBackend)
            means = _WithoutNetwork(**vars(backend)), Launcher()
            guest = BareGuest(_BareFirecracker(*arguments, means))
        try:
            yield guest
        finally:
            await guest.hang_up()
            await guest.vmm.kill()
            guest.vmm.bundle.remove()

    @asynccontextmanager
    async def booted(self) -> AsyncIterator[tuple[BareGuest, float]]:
        """A guest, and the seconds from spawning its VMM to the first result of `true`."""
        async with self._running() as guest:
            guest.vmm.bundle.create_from_kit(self._kit, self._manifest, self._home.imports)
            await format_disk(guest.vmm.bundle / files.DISK)
            started = time.perf_counter()
            await guest.vmm.boot()
            await guest.run("true")
            yield guest, time.perf_counter() - started

    @asynccontextmanager
    async def restored(self) -> AsyncIterator[tuple[BareGuest, float]]:
        """As `booted`, from the template."""
        async with self._running() as guest:
            guest.vmm.bundle.create_like(self._template, self._manifest)
            guest.vmm.bundle.link_from(self._template, files.MEMORY, files.STATE)
            guest.vmm.bundle.clone_from(self._template, files.DISK)
            started = time.perf_counter()
            await guest.vmm.restore()
            await guest.vmm.resume()
            await guest.run("true")
            yield guest, time.perf_counter() - started
