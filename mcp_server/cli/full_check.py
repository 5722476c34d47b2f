"""`firecell doctor --full`: each thing that depends on the engine, on real machines."""

import os
import platform
import shutil
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mcp_server.cli.demo_service import HOST, open_service
from policies.names import LOCAL_TENANT
from policies.output import clean_line
from sandbox_core.api.base import Request, ResultT
from sandbox_core.api.jobs import Exec, JobResult
from sandbox_core.api.machines import CreateMachine, DestroyMachine
from sandbox_core.api.saving import Checkpoint, Fork, RestoreCheckpoint, SuspendMachine
from sandbox_core.concurrency import clock
from sandbox_core.concurrency.progress import Progress
from sandbox_core.errors import FirecellError, machine_failed
from sandbox_core.home import Home
from sandbox_core.install.checks import Check
from sandbox_core.rpc import control
from sandbox_core.rpc.client import SocketHost
from sandbox_core.system.architecture import cpu_model

_FIRST = "first"
_WAIT_S = 120
_QUOTED_LOG_LINES = 20
_QUOTED_LINE_CHARS = 500
_CHANGE = "head -c 8M /dev/urandom | tee -a /dev/shm/data >> data"
# What a save must keep: files, memory and a process.
_STATE = "cat data | cksum; cat /dev/shm/data | cksum; pgrep -x sleep"
_HOG = "python3 -c 'x = [bytes(range(256)) * 4096 for _ in iter(int, 1)]'"


def check_in_full(home: Home, backend: str, progress: Progress) -> list[Check]:
    """In a home of its own, with the settings of `home`, so that nobody's machines are touched."""
    os.environ["FIRECELL_BACKEND"] = backend  # For its daemon, which would otherwise choose anew.
    user = "without root" if os.geteuid() else "as root"
    host = f"firecell {version('firecell')} {user}, Python {platform.python_version()}"
    checks = [Check("host", True, f"{host}, {os.cpu_count()} of {cpu_model()}")]
    with tempfile.TemporaryDirectory(prefix="doctor-", dir=home.path) as directory:
        own = Home(Path(directory))
        if home.config.exists():
            shutil.copy(home.config, own.config)
        try:
            with open_service(own):
                checks += clock.run(_Tour(SocketHost(own)).run, progress)
        finally:
            clock.run(control.stop, own)
        if not all(check.ok for check in checks) and own.log.exists():
            lines = own.log.read_text("utf-8", "replace").splitlines()[-_QUOTED_LOG_LINES:]
            quoted = "\n".join(clean_line(line, _QUOTED_LINE_CHARS)[0] for line in lines)
            checks.append(Check("log", True, "the end of that daemon's log", quoted))
    return checks


@dataclass(frozen=True)
class _Tour:
    _host: SocketHost

    async def run(self, progress: Progress) -> list[Check]:
        steps: dict[str, Callable[[], Awaitable[None]]] = {
            "boot": self._boot,
            "network": self._network,
            "fork": self._fork,
            "save of a restored guest": self._save_restored,
            "rollback": self._rollback,
            "pause": lambda: self._suspend(hibernate=False),
            "hibernate": lambda: self._suspend(hibernate=True),
            "memory limit": lambda: self._exhaust(_HOG, "out of memory"),
            "process limit": lambda: self._exhaust(":(){ :|:& };:", "fork bomb"),
            "disk limit": lambda: self._exhaust("fallocate -l 900M a; yes > b", "disk is full"),
            "destroy": self._destroy,
        }
        checks = []
        for name, step in steps.items():
            await progress(f"Trying {name}")
            started, failure = time.monotonic(), None
            try:
                await step()
            except FirecellError as error:
                failure = error.message
            checks.append(Check(name, not failure, f"{time.monotonic() - started:.2f} s", failure))
            if failure and step == self._boot:
                break
        return checks

    async def _call(self, request: Request[ResultT]) -> ResultT:
        return await self._host.call(LOCAL_TENANT, request)

    async def _exec(self, command: str, machine: str = _FIRST, **more: Any) -> JobResult:
        return await self._call(Exec(machine=machine, command=command, wait_s=_WAIT_S, **more))

    async def _output(self, command: str, machine: str = _FIRST, **more: Any) -> str:
        result = await self._exec(command, machine, **more)
        _require(result.exit_code == 0, f"`{command}` ended with {result.exit_code}")
        return result.stdout

    async def _boot(self) -> None:
        await self._call(CreateMachine(name=_FIRST, memory_mib=256, disk_gib=1, egress=[HOST]))
        await self._output(f"{_CHANGE}; sleep infinity >/dev/null 2>&1 &")

    async def _network(self) -> None:
        curl = f'curl -fsS -H "Authorization: Bearer $API_TOKEN" https://{HOST}/'
        await self._output(curl, credentials=["example"])
        refused = await self._exec("curl -fsS https://denied.example.com/")
        _require(refused.effects.hosts_denied == ["denied.example.com"], "no host was denied")

    async def _fork(self) -> None:
        before = await self._output(_STATE)
        (child,) = (await self._call(Fork(machine=_FIRST))).machines
        _require(await self._output(_STATE, child) == before, "a fork differs from its parent")
        await self._output(_CHANGE, child)
        _require(await self._output(_STATE) == before, "a fork changed its parent")
        await self._call(DestroyMachine(machine=child))

    async def _save_restored(self) -> None:
        """Each save follows a restore, after which an engine may save only what changed."""
        for name in ("one", "two"):
            saved = await self._output(f"{_CHANGE}; {_STATE}")
            await self._call(Checkpoint(machine=_FIRST, name=name))
            await self._output(_CHANGE)
            await self._call(RestoreCheckpoint(machine=_FIRST, name=name))
            _require(
                await self._output(_STATE) == saved, "a checkpoint differs from what was saved"
            )

    async def _rollback(self) -> None:
        before = await self._output(_STATE)
        await self._output(f"{_CHANGE}; pkill -x sleep", rollback="always")
        _require(await self._output(_STATE) == before, "a dry run left a change")

    async def _suspend(self, *, hibernate: bool) -> None:
        before = await self._output(_STATE)
        await self._call(SuspendMachine(machine=_FIRST, hibernate=hibernate))
        _require(await self._output(_STATE) == before, "it woke with another state")

    async def _exhaust(self, command: str, words: str) -> None:
        notes = (await self._exec(command)).notes
        _require(any(words in note for note in notes), "the result names no limit")
        await self._output("rm -f a b")

    async def _destroy(self) -> None:
        await self._call(DestroyMachine(machine=_FIRST))


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise machine_failed(f"This failed, since {otherwise}.")
