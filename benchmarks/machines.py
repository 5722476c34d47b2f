"""How long it takes to get a machine, and to run a command in one."""

import anyio

from benchmarks.measuring import REST_S, Rig, compare, start_up_of, timed

_WARM_UP_RUNS = 10
_WRITE_50000_FILES = (
    "for d in {1..100}; do mkdir $d; for f in {1..500}; do echo > $d/$f; done; done"
)


async def create(rig: Rig) -> None:
    measures = {
        "bare restore": start_up_of(rig.bare.restored),
        "create, pool empty": start_up_of(rig.unpooled.created),
        "create, from the pool": start_up_of(rig.pooled.created),
    }
    await compare("To the first result of `true`", measures, rig.runs, REST_S)


async def from_pool(rig: Rig) -> None:
    """With no rest, but the pool is full again before each."""
    measures = {
        "bare restore": start_up_of(rig.bare.restored),
        "create, from the pool": start_up_of(rig.pooled.created),
    }
    await compare("To the first result, back to back", measures, rig.runs)


async def cold_boot(rig: Rig) -> None:
    measures = {
        "bare restore": start_up_of(rig.bare.restored),
        "bare cold boot": start_up_of(rig.bare.booted),
    }
    await compare("What a template saves", measures, rig.runs)


async def warm_exec(rig: Rig) -> None:
    async def change_file(machine: str) -> None:
        result = await rig.unpooled.run(machine, "echo >> changed")
        if "changed" not in str(result.get("effects")):
            raise RuntimeError(f"a changed file was not reported: {result}")

    async with (
        rig.bare.restored() as (guest, _),
        rig.unpooled.created() as (machine, _),
        rig.unpooled.created() as (cluttered, _),
    ):
        await rig.unpooled.run(cluttered, _WRITE_50000_FILES, wait_s=600)
        await rig.unpooled.run(cluttered, "sync", wait_s=600)
        await rig.unpooled.call("diff_machine", machine=cluttered)  # Waits for its journal.
        measures = {
            "bare exec": timed(lambda: guest.run("true")),
            "bare exec of a shell, which exec needs": timed(lambda: guest.run("true;")),
            "exec": timed(lambda: rig.unpooled.run(machine, "true")),
            "exec, with 50,000 files written": timed(lambda: rig.unpooled.run(cluttered, "true")),
            "exec that changes a file": timed(lambda: change_file(machine)),
            "the same, with 50,000 files written": timed(lambda: change_file(cluttered)),
        }
        ended = (await rig.unpooled.run(machine, "true"))["job"]
        measures["a call that gets no further than MCP"] = timed(rig.unpooled.be_refused)
        measures["a call that asks nothing of a guest"] = timed(
            lambda: rig.unpooled.call("read_job", machine=machine, job=ended)
        )
        for measure in [*measures.values()] * _WARM_UP_RUNS:
            await measure()
        await compare("A warm `true`", measures, rig.runs)


async def flood(rig: Rig) -> None:
    proc = anyio.Path(f"/proc/{rig.unpooled.daemon_pid()}")

    async def megabytes(field: str) -> float:
        words = (await (proc / "status").read_text()).split()
        return int(words[words.index(field) + 1]) * 1024 / 1e6

    async with rig.unpooled.created() as (machine, _):
        await (proc / "clear_refs").write_text("5")  # Resets the peak.
        before_mb = await megabytes("VmRSS:")
        command = "yes 'a line of output, over and over' | head -c 1000000000"
        elapsed_s = await timed(lambda: rig.unpooled.run(machine, command, wait_s=600))()
        growth_mb = await megabytes("VmHWM:") - before_mb
    print(f"\n1 GB of output took {elapsed_s:.1f} s. The daemon's peak grew by {growth_mb:.1f} MB.")
