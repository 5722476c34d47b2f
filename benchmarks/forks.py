"""What it costs to fork, to roll back and to wake."""

import shutil
import time

from anyio import to_thread

from benchmarks.measuring import REST_S, Measure, Rig, compare, start_up_of, timed
from benchmarks.product import Product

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
_SMALL_MIB = 30
_GROWTH_RUNS = 7


def _fork(product: Product, machine: str, count: int = 1) -> Measure:
    """To the first result of each child."""

    async def measure() -> float:
        started = time.perf_counter()
        forks = await product.call("fork_before_risky_op", machine=machine, count=count)
        for child in forks["machines"]:
            await product.run(child, "true")
        elapsed_s = time.perf_counter() - started
        for child in forks["machines"]:
            await product.call("destroy_machine", machine=child)
        return elapsed_s

    return measure


def _pause(product: Product, machine: str) -> Measure:
    """As a process in the parent sees it."""

    async def measure() -> float:
        job = await product.call("exec", machine=machine, command=_WATCH_CLOCK, wait_s=0)
        await product.run(machine, "until [ -e watching ]; do sleep 0.01; done; rm watching")
        await _fork(product, machine)()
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
        measures = {"bare checkpoint and restore": bare_fork, "fork": _fork(product, parent)}
        await compare("To a child's first result, back to back", measures, rig.runs)


async def forks(rig: Rig) -> None:
    product = rig.unpooled
    async with (
        product.created() as (parent, _),
        product.created() as (other, _),
        product.created() as (saved, _),
    ):

        async def restore() -> None:
            await product.call("restore_checkpoint", machine=saved, name="earlier")
            await product.run(saved, "true")

        async def roll_back() -> None:
            await product.run(other, ": > undone", rollback="always")
            await product.run(other, "true")

        for machine in (parent, other, saved):
            await product.run(machine, A_LITTLE_WORK)
        await product.call("checkpoint", machine=saved, name="earlier")

        async def fork_unprepared() -> float:
            await product.call("checkpoint", machine=parent, name="takes-the-spare")
            elapsed_s = await _fork(product, parent)()
            await product.call("delete_saved_state", machine=parent, name="takes-the-spare")
            return elapsed_s

        measures = {
            "bare restore": start_up_of(rig.bare.restored),
            "fork, to the child's first result": _fork(product, parent),
            "fork, with no spare copy of its memory": fork_unprepared,
            "restore_checkpoint, to the next result": timed(restore),
            "dry run of `: > file`, to the next result": timed(roll_back),
            "the parent's pause in a fork": _pause(product, parent),
        }
        await compare("A machine that has done a little work", measures, rig.runs, REST_S)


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


async def growth(rig: Rig) -> None:
    product, runs = rig.unpooled, min(rig.runs, _GROWTH_RUNS)
    loads = {
        "dirty memory": "head -c {}M /dev/urandom > /dev/shm/load",
        "written disk": "dd if=/dev/zero of=load bs=1M count={} oflag=direct status=none",
    }
    for title, command in loads.items():
        async with product.created() as (small, _), product.created() as (large, _):
            measures = {}
            for machine, size_mib in ((small, _SMALL_MIB), (large, 10 * _SMALL_MIB)):
                await product.run(machine, command.format(size_mib), wait_s=600)
                measures[f"{size_mib} MiB"] = _fork(product, machine)
            await compare(f"Fork to first result, by {title}", measures, runs)
    async with product.created() as (machine, _):
        measures = {f"{count}": _fork(product, machine, count) for count in (1, 10)}
        await compare("Fork to every first result, by children", measures, runs)
