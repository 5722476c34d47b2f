"""What it costs to fork and to wake."""

import shutil
import time
from collections.abc import Awaitable, Callable
from functools import partial

from anyio import to_thread

from benchmarks.measuring import Measure, Rig, compare, start_up_of, timed
from benchmarks.product import Product
from sandbox_core.concurrency.tasks import all_of

A_LITTLE_WORK = "git init -q app; cd app; seq 200000 > data; git add .; python3 -c 'import json'"
# Prints the longest time, in microseconds, for which it did not get to look at the clock.
_WATCH_CLOCK = """
exec 3<> <(:); rm -f stop; touch watching; longest=0 last=${EPOCHREALTIME/./}
until [ -e stop ]; do
  read -t 0.002 -u 3; now=${EPOCHREALTIME/./}
  ((now - last > longest && (longest = now - last), last = now))
done
echo $longest
"""


def fork_of(product: Product, machine: str, count: int = 1) -> Measure:
    """To the first result of each child."""

    async def measure() -> float:
        started = time.perf_counter()
        forks = await product.call("fork_before_risky_op", machine=machine, count=count)
        await all_of(*(partial(product.run, child, "true") for child in forks["machines"]))
        elapsed_s = time.perf_counter() - started
        for child in forks["machines"]:
            await product.call("destroy_machine", machine=child)
        return elapsed_s

    return measure


def pause_in(product: Product, machine: str, action: Callable[[], Awaitable[object]]) -> Measure:
    """As a process in the machine sees it."""

    async def measure() -> float:
        job = await product.call("exec", machine=machine, command=_WATCH_CLOCK, wait_s=0)
        await product.run(machine, "until [ -e watching ]; do sleep 0.01; done; rm watching")
        await action()
        await product.run(machine, "touch stop")
        result = await product.call("read_job", machine=machine, job=job["job"])
        return int(result["stdout"]) / 1e6

    return measure


async def back_to_back(rig: Rig) -> None:
    bare, product, image = rig.bare_gvisor(), rig.unpooled, rig.workspace / "checkpoint"

    async def bare_fork() -> float:
        saving_s = await timed(lambda: sandbox.checkpoint(image))()
        restoring_s = await start_up_of(lambda: bare.restored(image))()
        await to_thread.run_sync(shutil.rmtree, image)
        return saving_s + restoring_s

    async with bare.restored() as (sandbox, _), product.created() as (parent, _):
        await sandbox.run(A_LITTLE_WORK)
        await product.run(parent, A_LITTLE_WORK)
        measures = {"bare checkpoint and restore": bare_fork, "fork": fork_of(product, parent)}
        await compare("To a child's first result, back to back", measures, rig.runs)


async def waking(rig: Rig) -> None:
    product = rig.unpooled
    async with product.created() as (machine, _):
        run = timed(lambda: product.run(machine, "true"))

        async def from_pause() -> float:
            await product.call("suspend_machine", machine=machine)
            return await run()

        for measure in (run, from_pause) * 10:
            await measure()
        await compare(
            "Waking", {"warm exec": run, "exec on a paused machine": from_pause}, rig.runs
        )
