"""Run three attempts at a task in three forks at once, and go on in the best of them."""

import asyncio
from contextlib import AsyncExitStack

from sandbox_core import AsyncFirecell, AsyncMachine

# A model would write these.
ATTEMPTS = {
    "first": "def median(xs): return xs[len(xs) // 2]",
    "second": "from statistics import median",
    "third": "def median(xs): return sorted(xs)[len(xs) // 2]",
}
CHECK = """
from solution import median
cases = [([1, 2, 3], 2), ([3, 1, 2], 2), ([4, 1, 3, 2], 2.5)]
print(sum(median(numbers) == expected for numbers, expected in cases))
"""


async def score(machine: AsyncMachine, solution: str) -> int:
    await machine.write("solution.py", solution)
    result = await machine.exec("python3 check.py", timeout_s=60)
    # The attempt could print anything.
    return int(result.stdout) if result.ok and result.stdout.strip().isdecimal() else 0


async def main() -> None:
    async with AsyncExitStack() as machines:
        start = await machines.enter_async_context(await AsyncFirecell().create())
        await start.write("check.py", CHECK)
        forks = {name: await machines.enter_async_context(await start.fork()) for name in ATTEMPTS}
        async with asyncio.TaskGroup() as tasks:
            scores = {n: tasks.create_task(score(forks[n], code)) for n, code in ATTEMPTS.items()}
        for name, task in scores.items():
            print(f"{name}: {task.result()} of 3")
        best = max(scores, key=lambda name: scores[name].result())
        for name in forks.keys() - {best}:
            await forks[name].destroy()
        print(f"Kept {best}: {(await forks[best].exec('cat solution.py')).stdout}")


if __name__ == "__main__":
    asyncio.run(main())
