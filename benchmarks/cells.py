"""A cell in a context that is running, against a command."""

from functools import partial

from benchmarks.measuring import Rig, compare, timed

_WARM_UP_RUNS = 10


async def warm_cell(rig: Rig) -> None:
    product = rig.unpooled
    async with product.created() as (machine, _):

        async def run(language: str) -> None:
            result = await product.call(
                "run_code", machine=machine, code="1 + 1", language=language
            )
            if result["result"] != "2":
                raise RuntimeError(f"the cell failed: {result}")

        measures = {"exec of `true`": timed(partial(product.run, machine, "true"))}
        for language in ("python", "javascript"):
            cell = measures[f"run_code of `1 + 1` in {language}"] = timed(partial(run, language))
            print(f"The first cell in {language} takes {await cell() * 1000:.0f} ms.")
        for measure in _WARM_UP_RUNS * list(measures.values()):
            await measure()
        await compare("A warm cell; the goal is at most 1.0", measures, rig.runs)
