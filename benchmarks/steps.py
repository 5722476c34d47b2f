"""Where the time of a call goes, and how much of it is the guest's.

The daemon runs in this process, with a clock around each of its steps, and there is no MCP.
"""

import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import anyio

from benchmarks.forks import A_LITTLE_WORK
from benchmarks.measuring import REST_S, Rig
from policies.names import LOCAL_TENANT
from sandbox_core.api.jobs import Exec
from sandbox_core.api.machines import CreateMachine, DestroyMachine
from sandbox_core.api.saving import Fork
from sandbox_core.config import load_config
from sandbox_core.daemon.startup import open_daemon
from sandbox_core.engines.guests import Guest
from sandbox_core.engines.gvisor.engine import Gvisor
from sandbox_core.engines.process import GuestProcess
from sandbox_core.engines.vmm.engine import VmmEngine
from sandbox_core.engines.vmm.guest import VmmGuest
from sandbox_core.guest.client import Agent
from sandbox_core.home import Home, cache_directory
from sandbox_core.images.cache import Cache
from sandbox_core.store import Store

_OTHER = "host: the rest"
_STEPS: list[tuple[Any, str, str]] = [
    (VmmEngine, "restore", "host: link files"),
    (VmmGuest, "begin_save", "host: merge layers"),
    (Guest, "capture", "host: pause and save"),
    (VmmGuest, "complete_save", "host: finish the save"),
    (Guest, "destroy", "host: end the old VMM"),
    (GuestProcess, "launch", "host: namespaces and cgroups"),
    (GuestProcess, "listen", "host: wait for the network"),
    (VmmEngine, "start", "VMM: start in its jail, and load"),
    (Gvisor, "restore", "gVisor: link files, start in its jail, and load"),
    (Guest, "resume", "VMM: resume"),
    (Store, "run", "host: the store"),
    (Agent, "freeze", "guest: freeze"),
    (Agent, "refresh", "guest: clock, seed, name, connections"),
    (Agent, "start", "guest: the command"),
]


class _Clocks:
    """Each moment goes to the guest if it is being waited for, or else to the newest step."""

    def __init__(self) -> None:
        self.spent_s = defaultdict[str, float](float)
        self._open: list[str] = []
        self._since = time.perf_counter()

    def tick(self) -> None:
        now = time.perf_counter()
        waited_for = [step for step in self._open if step.startswith("guest")]
        self.spent_s[[_OTHER, *self._open, *waited_for][-1]] += now - self._since
        self._since = now

    @contextmanager
    def _during(self, step: str) -> Iterator[None]:
        self.tick()
        self._open.append(step)
        try:
            yield
        finally:
            self.tick()
            self._open.remove(step)

    def around(self, function: Callable[..., Any], step: str) -> Callable[..., Any]:
        @functools.wraps(function)
        async def waiting(*arguments: Any, **options: Any) -> Any:
            with self._during(step):
                return await function(*arguments, **options)

        return waiting

    async def report(
        self,
        title: str,
        work: Callable[[], Awaitable[None]],
        undo: Callable[[], Awaitable[None]],
        runs: int,
    ) -> None:
        samples = []
        for _ in range(runs):
            await anyio.sleep(REST_S)  # For what the last run left to do in the background.
            self.tick()
            self.spent_s.clear()
            await work()
            self.tick()
            samples.append(self.spent_s.copy())
            await undo()
        print(f"\n{title:<52}{'median ms':>10}")
        for step in sorted({step for sample in samples for step in sample}):
            print(f"  {step:<50}{statistics.median(s[step] for s in samples) * 1000:>10.1f}")


async def steps(rig: Rig) -> None:
    clocks = _Clocks()
    with ExitStack() as patches:
        for owner, name, step in _STEPS:
            patches.enter_context(
                patch.object(owner, name, clocks.around(getattr(owner, name), step))
            )
        for product in (rig.unpooled, rig.pooled):
            home = Home(product.home.path.with_name(f"{product.home.path.name}-steps"))
            home.create()
            await _measure(home, product.home, clocks, rig.runs)


async def _measure(home: Home, like: Home, clocks: _Clocks, runs: int) -> None:
    config = load_config(like)
    async with open_daemon(home, Cache(cache_directory()), config) as daemon:
        await daemon.adopt()
        await daemon.start()
        call = functools.partial(daemon.dispatcher.call, LOCAL_TENANT)

        async def run(machine: str, command: str = "true") -> None:
            assert (await call(Exec(machine=machine, command=command))).exit_code == 0

        async def create() -> None:
            await call(CreateMachine(name="new"))
            await run("new")

        async def fork() -> None:
            await call(Fork(machine="parent", name="new"))
            await run("new")

        async def roll_back() -> None:
            await call(Exec(machine="parent", command=": > undone", rollback="always"))
            await run("parent")

        async def destroy() -> None:
            await call(DestroyMachine(machine="new"))
            await anyio.sleep(config.pool_size * REST_S)

        await call(CreateMachine(name="parent"))
        await run("parent", A_LITTLE_WORK)
        await clocks.report(f"Create, with a pool of {config.pool_size}", create, destroy, runs)
        if config.pool_size == 0:
            await clocks.report("Exec", lambda: run("parent"), lambda: run("parent"), runs)
            await clocks.report("Fork", fork, destroy, runs)
            await clocks.report("Rollback", roll_back, lambda: run("parent"), runs)
        await call(DestroyMachine(machine="parent"))
