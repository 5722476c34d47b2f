"""The memory that a command's output takes on its way to a program, by how much of it there is."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

import anyio
import psutil
from e2b import AsyncSandbox

from benchmarks.measuring import Rig
from benchmarks.serving import serving
from sandbox_core import AsyncFirecell
from sandbox_core.concurrency.tasks import first_of

_MIB = 1024 * 1024
_SIZES_MIB = (64, 1024)
_SAMPLE_S = 0.02

_Stream = Callable[[str], Awaitable[int]]
"""Runs a command, and returns the size of its output."""


async def _peaks_mib(work: Callable[[], Awaitable[None]], pids: list[int]) -> list[float]:
    processes, peaks = [psutil.Process(pid) for pid in pids], [0] * len(pids)

    async def sample() -> None:
        while True:
            peaks[:] = map(max, peaks, (each.memory_info().rss for each in processes))
            await anyio.sleep(_SAMPLE_S)

    await first_of(work, sample)
    return [peak / _MIB for peak in peaks]


async def _carry(stream: _Stream, size_mib: int) -> None:
    if await stream(f"yes | head -c {size_mib}M") != size_mib * _MIB:
        raise RuntimeError("the output did not arrive whole")


async def _report(title: str, stream: _Stream, pids: list[int]) -> None:
    print(f"\n{title:<40}{'MiB/s':>8}{'server MiB':>12}{'ratio':>7}{'daemon MiB':>12}{'ratio':>7}")
    first = None
    for size_mib in _SIZES_MIB:
        started = time.perf_counter()
        peaks = await _peaks_mib(partial(_carry, stream, size_mib), pids)
        rate, first = size_mib / (time.perf_counter() - started), first or peaks
        figures = "".join(
            f"{now:>12.0f}{now / then:>7.2f}" for now, then in zip(peaks, first, strict=True)
        )
        print(f"  {f'{size_mib} MiB of output':<38}{rate:>8.0f}{figures}", flush=True)


async def streaming(rig: Rig) -> None:
    async with (
        serving(rig.unpooled.home) as (url, token, pid),
        await AsyncSandbox.create(api_key=token, api_url=url, sandbox_url=url) as sandbox,
    ):
        machine = await AsyncFirecell(url, token=token).get(sandbox.sandbox_id)

        async def by_rest(command: str) -> int:
            sizes: list[int] = []
            await machine.run(command, on_stdout=lambda data: sizes.append(len(data)))
            return sum(sizes)

        async def by_e2b(command: str) -> int:
            return len((await sandbox.commands.run(command, timeout=0)).stdout)

        pids = [pid, rig.unpooled.daemon_pid()]
        await _report("Peak memory, with Machine.run", by_rest, pids)
        await _report("Peak memory, with E2B's SDK", by_e2b, pids)
