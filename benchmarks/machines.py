"""How long it takes to get a machine, and to run a command in one."""

from benchmarks.measuring import Rig, compare, start_up_of, timed

_WARM_UP_RUNS = 10


async def create(rig: Rig) -> None:
    measures = {
        "bare restore": start_up_of(rig.bare.restored),
        "create, pool empty": start_up_of(rig.unpooled.created),
        "create, from the pool": start_up_of(rig.pooled.created),
        "bare cold boot": start_up_of(rig.bare.booted),
    }
    await compare("To the first result of `true`", measures, rig.runs)


async def warm_exec(rig: Rig) -> None:
    async with rig.bare.restored() as (guest, _), rig.unpooled.created() as (machine, _):
        measures = {
            "bare exec": timed(lambda: guest.run("true")),
            "exec": timed(lambda: rig.unpooled.run(machine, "true")),
        }
        for measure in [*measures.values()] * _WARM_UP_RUNS:
            await measure()
        await compare("A warm `true`", measures, rig.runs)
