"""What many idle machines cost: in memory, and in the time of each call."""

import os
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import anyio
import psutil
from anyio import to_thread

from benchmarks.bare import BareGuest
from benchmarks.bare_gvisor import BareSandbox
from benchmarks.measuring import REST_S, Measure, Rig, compare, timed
from benchmarks.product import Product, open_product
from sandbox_core.config import load_config
from sandbox_core.engines.bundle import Bundle
from sandbox_core.engines.process import GuestProcess
from sandbox_core.home import Home

MANY = 50
FEW = 5
_SETTLE_S = 5
_MEMORY_FILE = "/memfd:"


def _pss_mb(pid: int) -> float:
    """With each shared page divided among those that share it."""
    found = re.search(r"Pss: *(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text())
    assert found is not None
    return int(found[1]) * 1024 / 1e6


def _guest_mb(pids: list[int]) -> float:
    """The PSS of these processes and all below them, but their memory files whole and once.

    gVisor keeps a guest's memory in such a file, and need not have all of it mapped.
    """
    processes = [psutil.Process(pid) for pid in pids]
    processes += [child for process in processes for child in process.children(recursive=True)]
    file_bytes: dict[int, int] = {}
    pss_bytes: dict[str, int] = {}
    for process in processes:
        proc = Path(f"/proc/{process.pid}")
        for descriptor in (proc / "fd").iterdir():
            with suppress(FileNotFoundError):
                if os.readlink(descriptor).startswith(_MEMORY_FILE):
                    status = descriptor.stat()
                    file_bytes[status.st_ino] = status.st_blocks * 512
        # Some of gVisor's processes share one address space, and each would report all of it.
        pss_bytes[(proc / "maps").read_text()] = sum(
            each.pss for each in process.memory_maps() if not each.path.startswith(_MEMORY_FILE)
        )
    return (sum(file_bytes.values()) + sum(pss_bytes.values())) / 1e6


def jails_mb(home: Home) -> float:
    total_mb = 0.0
    for path in home.bundles.iterdir():
        if (jail := GuestProcess.find(Bundle(path))).pid:
            total_mb += _guest_mb([jail.pid])
            jail.release()
    return total_mb


async def _create(product: Product, count: int) -> list[str]:
    names = [(await product.call("create_isolated_machine"))["machine"] for _ in range(count)]
    for name in names:
        await product.run(name, "true")
    return names


async def _destroy(product: Product, names: list[str]) -> None:
    for name in names:
        await product.call("destroy_machine", machine=name)


async def idle_memory(rig: Rig) -> None:
    async with AsyncExitStack() as guests:
        pids = []
        guest: BareGuest | BareSandbox
        for _ in range(MANY):
            guest, _ = await guests.enter_async_context(rig.bare.restored())
            pids.append(guest.pids)
        await anyio.sleep(_SETTLE_S)
        bare_mb = await to_thread.run_sync(lambda: sum(map(_guest_mb, pids)) / MANY)

    product = rig.unpooled
    daemon_before_mb = _pss_mb(product.daemon_pid())

    def each_mb() -> tuple[float, float]:
        daemon_mb = _pss_mb(product.daemon_pid()) - daemon_before_mb
        return jails_mb(product.home) / MANY, daemon_mb / MANY

    names = await _create(product, MANY)
    await anyio.sleep(_SETTLE_S)
    rows = {"bare engine": (bare_mb, 0.0), "idle machine": await to_thread.run_sync(each_mb)}
    for name in names:
        await product.call("suspend_machine", machine=name, hibernate=True)
    rows["hibernated machine"] = await to_thread.run_sync(each_mb)
    await _destroy(product, names)
    title = f"Memory for each of {MANY}, after one `true`"
    print(f"\n{title:<52}{'engine MB':>10}{'daemon MB':>10}{'ratio':>8}")
    for name, (engine_mb, daemon_mb) in rows.items():
        ratio = (engine_mb + daemon_mb) / bare_mb
        print(f"  {name:<50}{engine_mb:>10.1f}{daemon_mb:>10.2f}{ratio:>8.2f}")


def _calls(product: Product, machine: str) -> dict[str, Measure]:
    def call(tool: str, **arguments: object) -> Callable[[], Awaitable[object]]:
        return lambda: product.call(tool, **arguments)

    def making(tool: str, **arguments: object) -> Measure:
        async def measure() -> float:
            elapsed_s = await timed(call(tool, name="extra", **arguments))()
            await product.call("destroy_machine", machine="extra")
            return elapsed_s

        return measure

    async def destroy() -> float:
        await product.call("create_isolated_machine", name="extra")
        started = time.perf_counter()
        await product.call("destroy_machine", machine="extra")
        return time.perf_counter() - started

    return {
        "exec": timed(lambda: product.run(machine, "true")),
        "write_file": timed(call("write_file", machine=machine, path="file", text="text")),
        "read_file": timed(call("read_file", machine=machine, path="file")),
        "set_egress": timed(call("set_egress", machine=machine, allow=[])),
        "list_machines": timed(call("list_machines")),
        "create_isolated_machine": making("create_isolated_machine"),
        "fork_before_risky_op": making("fork_before_risky_op", machine=machine),
        "destroy_machine": destroy,
    }


async def crowd(rig: Rig) -> None:
    """Two daemons, so that the runs can be interleaved."""
    few, home = rig.unpooled, Home(rig.unpooled.home.path.with_name("crowded"))
    async with open_product(home, load_config(few.home), rig.workspace) as many:
        await anyio.Path(home.policy("local")).write_text(f"[limits]\nmachines = {MANY + 1}\n")
        ours, theirs = await _create(few, FEW), await _create(many, MANY)
        among_few, among_many = _calls(few, ours[0]), _calls(many, theirs[0])
        for tool in among_few:
            measures = {f"among {FEW}": among_few[tool], f"among {MANY}": among_many[tool]}
            await compare(tool, measures, rig.runs, REST_S if tool.startswith("fork") else 0)
        await _destroy(few, ours)
        await _destroy(many, theirs)
