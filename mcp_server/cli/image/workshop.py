"""Making an image in a machine, which then sends its files back as a tar stream.

So no script and no layer is ever run or unpacked on the host.
"""

import os
import secrets
import shutil
import signal
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from mcp_server.cli.image import keeping, scripts
from mcp_server.cli.machine.attachment import STDERR, AttachedJob, Outlet, Sink, Source, no_input
from mcp_server.cli.machine.running import show_result
from mcp_server.cli.operator import Operator
from mcp_server.cli.terminal import tell, tell_progress
from sandbox_core.api.machines import CreateService, DestroyMachine, MachineInfo
from sandbox_core.api.streams import MAX_INPUT_BYTES
from sandbox_core.concurrency import clock
from sandbox_core.concurrency.tasks import first_of
from sandbox_core.errors import (
    FirecellError,
    already_exists,
    machine_failed,
    not_ready,
)
from sandbox_core.guest.agent.protocol import NO_PROFILES
from sandbox_core.images import custom
from sandbox_core.images.packing import packing
from sandbox_core.system.files import sync_path

_GIB = 2**30
_MAX_BUILT_GIB = 100
_DRAFT_PREFIX = ".draft-"
_ABANDONED_AFTER_S = 48 * 3600
_DESTROY_WAIT_S = 60
_REPORT_EVERY_BYTES = 256 * 2**20


@dataclass(frozen=True)
class NewImage:
    operator: Operator
    name: str
    replace: bool

    @property
    def disk(self) -> Path:
        return custom.disk(self.operator.home, self.operator.tenant, self.name)

    def check(self) -> None:
        keeping.refuse_reserved(self.name)
        if self.disk.exists() and not self.replace:
            raise already_exists(
                f"There is already an image `{self.name}`. Choose another name, or add --replace."
            )

    def make(self, work: Callable[[Path], Awaitable[None]]) -> None:
        """`work` is told where to put the new disk, in a directory that it is free to use."""
        self.operator.home.create()
        self.disk.parent.mkdir(parents=True, exist_ok=True)
        for old in self.disk.parent.glob(f"{_DRAFT_PREFIX}*"):
            with suppress(OSError):
                if time.time() - old.stat().st_mtime > _ABANDONED_AFTER_S:
                    shutil.rmtree(old)
        with tempfile.TemporaryDirectory(prefix=_DRAFT_PREFIX, dir=self.disk.parent) as directory:
            draft = Path(directory, "disk")
            clock.run(_until_signalled, partial(work, draft))
            self.check()
            os.replace(draft, self.disk)
            sync_path(self.disk.parent)


@dataclass(frozen=True)
class Workshop:
    """A machine that no model can see, since it is a service."""

    operator: Operator
    info: MachineInfo

    async def run(
        self,
        what: str,
        command: str,
        env: Mapping[str, str],
        stdin: Source = no_input,
        stdout: Sink | None = None,
    ) -> None:
        if command != scripts.RUN_SETUP_SCRIPT:
            env = {**env, **NO_PROFILES}
        arguments = {"machine": self.info.machine, "command": command, "env": env, "user": "root"}
        attachment = await AttachedJob.start(self.operator, arguments)
        with closing(Outlet(STDERR)) as log:
            result = await attachment.run(stdin, stdout or log.write, log.write)
        if code := show_result(result, is_in_a_line=log.is_in_a_line):
            raise machine_failed(
                f"{what} failed with code {code}, so no image was made. Its output is above."
            )

    async def receive(self, source: Path, destination: str) -> None:
        async with await anyio.open_file(source, "rb") as file:
            read = partial(file.read, MAX_INPUT_BYTES)
            await self.run("Copying into the machine", scripts.RECEIVE, {"FILE": destination}, read)

    async def pack(self, root: str, disk: Path, max_gib: int = _MAX_BUILT_GIB) -> None:
        tell("Packing the image")
        size_bytes = 0

        async def count_and_write(data: bytes) -> None:
            nonlocal size_bytes
            size_bytes += len(data)
            if size_bytes % _REPORT_EVERY_BYTES < len(data):
                tell(f"Packing the image: {size_bytes // 2**20} MiB so far")
            await write(data)

        async with packing(disk, max_gib * _GIB) as write:
            await self.run("Packing", scripts.PACK, {"ROOT": root}, stdout=count_and_write)


@asynccontextmanager
async def open_workshop(operator: Operator, request: CreateService) -> AsyncIterator[Workshop]:
    info = await operator.ask(request, tell_progress)
    try:
        yield Workshop(operator, info)
    finally:
        with anyio.move_on_after(_DESTROY_WAIT_S, shield=True), suppress(FirecellError):
            await operator.ask(DestroyMachine(machine=info.machine))


async def _until_signalled(work: Callable[[], Awaitable[None]]) -> None:
    """Closing the terminal must not leave the machine running."""

    async def refuse_to_go_on() -> None:
        number = await anext(signals)
        raise not_ready(f"Stopped by {number.name}, so no image was made.")

    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        await first_of(work, refuse_to_go_on)


def workshop_request(arguments: Mapping[str, Any]) -> CreateService:
    return CreateService.parse({"name": f"making-image-{secrets.token_hex(3)}", **arguments})
