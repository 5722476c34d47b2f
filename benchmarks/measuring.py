"""Interleaved runs, and how their figures are printed."""

import statistics
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

import anyio

from benchmarks.bare import Bare
from benchmarks.bare_gvisor import BareGvisor
from benchmarks.product import Product

REST_S = 0.6

Measure = Callable[[], Awaitable[float]]


class NotApplicableError(Exception):
    """A group has nothing to measure on this engine, and says why."""


@dataclass(frozen=True)
class Rig:
    """What a group of benchmarks has to work with."""

    runs: int
    workspace: Path
    bare: Bare | BareGvisor
    pooled: Product
    unpooled: Product

    def bare_gvisor(self) -> BareGvisor:
        if not isinstance(self.bare, BareGvisor):
            raise NotApplicableError("it compares with bare gVisor. Set FIRECELL_BACKEND=gvisor.")
        return self.bare


def timed(action: Callable[[], Awaitable[object]]) -> Measure:
    async def measure() -> float:
        started = time.perf_counter()
        await action()
        return time.perf_counter() - started

    return measure


def start_up_of(start: Callable[[], AbstractAsyncContextManager[tuple[object, float]]]) -> Measure:
    async def measure() -> float:
        async with start() as (_, elapsed_s):
            return elapsed_s

    return measure


def p95(samples: list[float]) -> float:
    return statistics.quantiles(samples, n=20, method="inclusive")[-1]


async def compare(
    title: str, measures: Mapping[str, Measure], runs: int, rest_s: float = 0
) -> dict[str, float]:
    """Take the measures in turn, so that noise falls on all alike. The first is the baseline.

    A rest before each keeps what the last one left for the background out of it. Returns the
    median seconds of each.
    """
    samples: dict[str, list[float]] = {name: [] for name in measures}
    for _ in range(runs):
        for name, measure in measures.items():
            await anyio.sleep(rest_s)
            samples[name].append(await measure())
    medians_s = {name: statistics.median(times_s) for name, times_s in samples.items()}
    baseline_s = next(iter(medians_s.values()))
    print(f"\n{f'{title} ({runs} runs)':<52}{'median ms':>10}{'p95 ms':>10}{'ratio':>8}")
    for name, times_s in samples.items():
        median_s = medians_s[name]
        figures = f"{median_s * 1000:>10.2f}{p95(times_s) * 1000:>10.2f}"
        print(f"  {name:<50}{figures}{median_s / baseline_s:>8.2f}", flush=True)
    return medians_s
