"""Bare gVisor: the product's runsc, flags and image, with no daemon, jail, agent, network or MCP.

The guest's first process only sleeps, and each command is a `runsc exec`.
"""

import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

import anyio
from anyio import to_thread

from sandbox_core.engines.gvisor import jail
from sandbox_core.engines.gvisor.engine import Gvisor
from sandbox_core.engines.gvisor.runsc import Runsc
from sandbox_core.guest.agent.protocol import HOMES, USER_IDS
from sandbox_core.images.erofs import Converter

HOME = HOMES["agent"]
ENVIRONMENT = {"PATH": "/opt/venv/bin:/usr/bin:/bin", "LANG": "C.UTF-8", "HOME": HOME}

_IMAGE = "image.erofs"
_TIMEOUT_S = 600


class BareSandbox:
    def __init__(self, runsc: Path, directory: Path) -> None:
        self.directory = directory
        # Of two flags with one name, the later counts.
        ours = (f"--root={directory}", f"--overlay2=root:dir={directory}", "--network=none")
        self._runsc = (str(runsc), *jail.RUNSC[1:], *ours)
        self._name = directory.name

    @property
    def pids(self) -> list[int]:
        """Blocks. Those that runsc started, from which all its others descend."""
        (path,) = self.directory.glob("*.state")
        state = json.loads(path.read_bytes())
        return [pid for pid in (state["sandbox"]["pid"], state["goferPid"]) if pid]

    async def start(self, *command: str) -> None:
        """The sandbox inherits runsc's output, so a pipe would never end."""
        log = self.directory / "log"
        argv = [*self._runsc, *command, "--detach", f"--bundle={self.directory}", self._name]
        with log.open("wb") as output, anyio.fail_after(_TIMEOUT_S, shield=True):
            ended = await anyio.run_process(
                argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, check=False
            )
        if ended.returncode:
            raise RuntimeError(f"runsc {command[0]} failed: {log.read_text()}")

    async def run(self, command: str, stdin: bytes = b"") -> bytes:
        """A single word is run with no shell, as `runsc exec true` is."""
        argv = [command] if command.isalnum() else ["bash", "-c", command]
        return await self._call("exec", self._name, *argv, stdin=stdin)

    async def checkpoint(self, image: Path) -> None:
        await self._call("checkpoint", "--leave-running", f"--image-path={image}", self._name)

    async def delete(self) -> None:
        await self._call("delete", "--force", self._name)

    async def _call(self, *arguments: str, stdin: bytes = b"") -> bytes:
        with anyio.fail_after(_TIMEOUT_S):
            ended = await anyio.run_process(
                [*self._runsc, *arguments],
                input=stdin or None,
                stdin=None if stdin else subprocess.DEVNULL,
                check=False,
            )
        if ended.returncode:
            raise RuntimeError(f"runsc {arguments} failed: {ended.stdout + ended.stderr!r}")
        return ended.stdout


class BareGvisor:
    def __init__(self, runsc: Path, converter: Converter, directory: Path) -> None:
        self._runsc = runsc
        self._converter = converter
        self._directory = directory
        self._template = directory / "template"

    @classmethod
    async def prepare(cls, engine: Gvisor, image_disk: Path, directory: Path) -> "BareGvisor":
        """Every user must be able to enter `directory`."""
        runsc = await to_thread.run_sync(_copy_programs, engine.runsc, directory / "programs")
        return await cls(runsc, engine.converter, directory).with_image(image_disk)

    async def with_image(self, disk: Path) -> "BareGvisor":
        """One with a template of `disk`, which is in the cache."""
        erofs = await self._converter.cached(disk)
        assert erofs is not None
        directory = Path(tempfile.mkdtemp(dir=self._directory))
        (directory / _IMAGE).symlink_to(erofs)
        bare = BareGvisor(self._runsc, self._converter, directory)
        async with bare.booted() as (sandbox, _):
            await sandbox.checkpoint(bare._template)
        return bare

    @asynccontextmanager
    async def _started(self, *command: str) -> AsyncIterator[tuple[BareSandbox, float]]:
        directory = Path(tempfile.mkdtemp(prefix="bare", dir=self._directory))
        (directory / "empty").mkdir()
        (directory / "config.json").write_text(json.dumps(self._spec(directory)))
        sandbox = BareSandbox(self._runsc, directory)
        try:
            started = time.perf_counter()
            await sandbox.start(*command)
            await sandbox.run("true")
            yield sandbox, time.perf_counter() - started
        finally:
            with anyio.CancelScope(shield=True):
                await sandbox.delete()
                await to_thread.run_sync(shutil.rmtree, directory)

    def booted(self) -> AbstractAsyncContextManager[tuple[BareSandbox, float]]:
        """A sandbox, and the seconds from starting runsc to the first result of `true`."""
        return self._started("run")

    def restored(
        self, image: Path | None = None
    ) -> AbstractAsyncContextManager[tuple[BareSandbox, float]]:
        """As `booted`, from a checkpoint, or else from the template."""
        return self._started("restore", f"--image-path={image or self._template}")

    def _spec(self, directory: Path) -> dict[str, object]:
        user, empty = USER_IDS["agent"], directory / "empty"
        return {
            "ociVersion": "1.2.0",
            "root": {"path": str(empty)},
            "process": {
                "args": ["sleep", "infinity"],
                "cwd": HOME,
                "env": [f"{name}={value}" for name, value in ENVIRONMENT.items()],
                "user": {"uid": user, "gid": user},
            },
            # runsc makes the writable layer's file only if it has a gofer, which this gives it.
            "mounts": [
                {"destination": "/mnt", "type": "bind", "source": str(empty), "options": ["ro"]}
            ],
            "linux": {
                "namespaces": [{"type": "network"}, {"type": "user"}],
                "uidMappings": [{"containerID": 0, "hostID": os.geteuid(), "size": 1}],
                "gidMappings": [{"containerID": 0, "hostID": os.getegid(), "size": 1}],
            },
            "annotations": {
                "dev.gvisor.spec.rootfs.source": str(self._directory / _IMAGE),
                "dev.gvisor.spec.rootfs.type": "erofs",
                # What the guest writes goes to a file there, and not to memory.
                "dev.gvisor.spec.rootfs.overlay": f"dir={directory}",
            },
        }


def _copy_programs(runsc: Runsc, directory: Path) -> Path:
    """Root's runsc starts its sandbox as nobody, who cannot reach root's cache."""
    shutil.copytree(runsc.sidecars, directory / "gvisor-bin")
    directory.chmod(0o755)
    return Path(shutil.copy(runsc.program, directory))
