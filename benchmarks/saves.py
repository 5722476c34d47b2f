"""Whether a save costs what has changed, however much a machine holds and however many it has."""

import itertools
import shlex
import statistics
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import anyio
from anyio import to_thread

from benchmarks.bare import Bare
from benchmarks.crowds import jails_mb
from benchmarks.forks import fork_of, pause_in
from benchmarks.measuring import Measure, NotApplicableError, Rig, compare, start_up_of, timed
from benchmarks.product import Product
from policies.names import LOCAL_TENANT
from sandbox_core.concurrency.tasks import all_of

SMALL_MIB, LARGE_MIB = 60, 600
CHAIN_LENGTH = 100
_MAX_RUNS = 9
_MANY_FORKS = 10
_FREEING_S = 60
_LONG = {"wait_s": 600, "timeout_s": 600}
_HOLD = "import os, time; held = os.urandom(2**20) * {}; open('held', 'w'); time.sleep(10**6)"
# Where a machine keeps what it has written, and where it then adds a MiB each time.
_LOADS = {
    "on its disk": ("dd if=/dev/urandom of=load bs=1M count={} status=none; sync", "."),
    "in its memory": (
        f"python3 -c {shlex.quote(_HOLD)} & until [ -e held ]; do sleep 0.1; done",
        "/dev/shm",  # noqa: S108 (the guest's)
    ),
}


class _Subject:
    """A machine that changes 1 MiB before each thing that is measured."""

    def __init__(self, product: Product, name: str, directory: str) -> None:
        self.product = product
        self.name = name
        self.checkpoints = 0
        self._change = f"head -c 1M /dev/urandom > {directory}/change-"
        self._changes = itertools.count()

    async def change(self) -> None:
        await self.product.run(self.name, f"{self._change}{next(self._changes)}")

    def changed(self, measure: Measure) -> Measure:
        async def change_and_measure() -> float:
            await self.change()
            return await measure()

        return change_and_measure

    async def checkpoint(self) -> None:
        self.checkpoints += 1
        await self.product.call("checkpoint", machine=self.name, name=f"c{self.checkpoints}")

    async def restore(self, number: int | None = None) -> None:
        name = f"c{number or self.checkpoints}"
        await self.product.call("restore_checkpoint", machine=self.name, name=name)
        await self.run()

    async def run(self, **arguments: object) -> None:
        await self.product.run(self.name, "true", **arguments, **_LONG)

    async def dry_run(self) -> None:
        await self.run(rollback="always")
        await self.run()

    async def run_after_checkpoint(self) -> None:
        await self.checkpoint()
        await self.run()


@asynccontextmanager
async def _subject(product: Product, load: str, size_mib: int) -> AsyncIterator[_Subject]:
    command, directory = _LOADS[load]
    limits = "[limits]\nmax_saved_states = 1000\nmax_saved_mib = 1000000\n"
    await anyio.Path(product.home.policy(LOCAL_TENANT)).write_text(limits)
    async with product.created() as (name, _):
        await product.run(name, command.format(size_mib), **_LONG)
        subject = _Subject(product, name, directory)
        await subject.checkpoint()
        yield subject


def _stored_mib(product: Product) -> float:
    found = {}
    for path in product.home.bundles.rglob("*"):
        with suppress(FileNotFoundError):
            status = path.lstat()
            found[status.st_ino] = status.st_blocks * 512
    return sum(found.values()) / 2**20


async def _print_bytes(subject: _Subject, load: str) -> None:
    product, stored = subject.product, partial(to_thread.run_sync, _stored_mib, subject.product)
    before_mib = await stored()
    await subject.change()
    await subject.checkpoint()
    saved_mib = await stored()
    await subject.change()
    forks = await product.call("fork_before_risky_op", machine=subject.name, count=3)
    for child in forks["machines"]:
        await product.run(child, "true")
    forked_mib = await stored()
    for child in forks["machines"]:
        await product.call("destroy_machine", machine=child)
    print(f"\nMiB added, with {LARGE_MIB} MiB {load}")
    print(f"  {'by a checkpoint':<50}{saved_mib - before_mib:>10.1f}")
    print(f"  {'by each of three forks':<50}{(forked_mib - saved_mib) / 3:>10.1f}")


_OPERATIONS: dict[str, Callable[[_Subject], Measure]] = {
    "A checkpoint's pause": lambda each: each.changed(
        pause_in(each.product, each.name, each.checkpoint)
    ),
    "Checkpoint": lambda each: each.changed(timed(each.checkpoint)),
    "Fork, to the first result": lambda each: each.changed(fork_of(each.product, each.name)),
    "The parent's pause": lambda each: each.changed(
        pause_in(each.product, each.name, fork_of(each.product, each.name))
    ),
    "Restore, to the next result": lambda each: each.changed(timed(each.restore)),
    "Dry run, to the next result": lambda each: each.changed(timed(each.dry_run)),
}


async def growth(rig: Rig) -> None:
    product, runs = rig.unpooled, min(rig.runs, _MAX_RUNS)
    for load in _LOADS:
        async with (
            _subject(product, load, SMALL_MIB) as small,
            _subject(product, load, LARGE_MIB) as large,
        ):
            await _print_bytes(large, load)
            for title, measure_of in _OPERATIONS.items():
                measures = {
                    f"{SMALL_MIB} MiB {load}": measure_of(small),
                    f"{LARGE_MIB} MiB {load}": measure_of(large),
                }
                await compare(title, measures, runs)


async def chain(rig: Rig) -> None:
    if not isinstance(rig.bare, Bare):
        raise NotApplicableError("each of its saves is whole, and builds on no other.")
    product, runs, load = rig.unpooled, min(rig.runs, _MAX_RUNS), next(iter(_LOADS))
    async with (
        _subject(product, load, LARGE_MIB) as young,
        _subject(product, load, LARGE_MIB) as old,
    ):
        totals_mib = [await to_thread.run_sync(_stored_mib, product)]
        while old.checkpoints < CHAIN_LENGTH - runs:
            await old.change()
            await old.checkpoint()
            totals_mib.append(await to_thread.run_sync(_stored_mib, product))
        added_mib = [after - before for before, after in itertools.pairwise(totals_mib)]
        print(f"\nMiB added by each of {len(added_mib)} checkpoints in a row")
        print(f"  {'mean':<50}{statistics.mean(added_mib):>10.1f}")
        print(f"  {'most':<50}{max(added_mib):>10.1f}")
        measures = {
            "from the 2nd": young.changed(timed(young.checkpoint)),
            f"up to the {CHAIN_LENGTH}th": old.changed(timed(old.checkpoint)),
        }
        await compare("Checkpoints in a row", measures, runs)
        measures = {
            "the 2nd": timed(partial(old.restore, 2)),
            f"the {CHAIN_LENGTH}th": timed(old.restore),
        }
        await compare("Restore, to the next result", measures, rig.runs)


async def against_bare(rig: Rig) -> None:
    product = rig.unpooled

    async def bare_restores() -> float:
        async def restore() -> None:
            await stack.enter_async_context(rig.bare.restored())

        async with AsyncExitStack() as stack:
            started = time.perf_counter()
            await all_of(*[restore] * _MANY_FORKS)
            return time.perf_counter() - started

    async with _subject(product, next(iter(_LOADS)), LARGE_MIB) as each:
        runs = min(rig.runs, _MAX_RUNS)
        measures = {
            "a checkpoint and a plain exec": each.changed(timed(each.run_after_checkpoint)),
            "exec with on_failure": each.changed(timed(partial(each.run, rollback="on_failure"))),
        }
        await compare("A command that succeeds", measures, runs)
        measures = {
            "bare restore": start_up_of(rig.bare.restored),
            "fork": each.changed(fork_of(product, each.name)),
        }
        await compare("To the first result, back to back", measures, rig.runs)
        measures = {
            "bare restores at once": bare_restores,
            "forks in one call": each.changed(fork_of(product, each.name, _MANY_FORKS)),
        }
        await compare(f"To the first result of each of {_MANY_FORKS}", measures, runs)


async def freeing(rig: Rig) -> None:
    product = rig.unpooled
    held_mb = partial(to_thread.run_sync, jails_mb, product.home)
    async with product.created() as (machine, _):
        await product.run(machine, "python3 -c pass")
        before_mb = await held_mb()
        await product.run(machine, _LOADS["in its memory"][0].format(LARGE_MIB), **_LONG)
        taken_mb = await held_mb()
        await product.run(machine, "pkill python3")
        await anyio.sleep(_FREEING_S)
        figures = {
            f"before it takes {LARGE_MIB} MiB": before_mb,
            "with them": taken_mb,
            "a minute after it frees them": await held_mb(),
        }
    print(f"\n{'Memory that a machine holds':<52}{'MB':>10}{'':>10}{'ratio':>8}")
    for name, size_mb in figures.items():
        print(f"  {name:<50}{size_mb:>10.1f}{'':>10}{size_mb / before_mb:>8.2f}")
