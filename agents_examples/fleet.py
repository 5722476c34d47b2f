"""Set a machine up once, then start fifteen from its snapshot and give each a share of a job."""

import asyncio
from contextlib import AsyncExitStack

from sandbox_core import AsyncFirecell

SIZE = 15
SHARE = 100
COUNT_PRIMES = """seq "$1" "$2" | factor | grep -c '^[0-9]*: [0-9]*$'"""


async def main() -> None:
    firecell = AsyncFirecell()
    async with AsyncExitStack() as clean_up:
        async with await firecell.create() as first:
            await first.write("count-primes", COUNT_PRIMES)
            await first.save_snapshot(first.name)
            clean_up.push_async_callback(firecell.delete_snapshot, first.name)

        async def work(number: int) -> int:
            machine = await firecell.create(from_snapshot=first.name)
            await clean_up.enter_async_context(machine)
            start = number * SHARE
            return int((await machine.exec(f"sh count-primes {start + 1} {start + SHARE}")).stdout)

        async with asyncio.TaskGroup() as tasks:
            counts = [tasks.create_task(work(number)) for number in range(SIZE)]
        total = sum(count.result() for count in counts)
        print(f"{len(counts)} machines found {total} primes up to {SIZE * SHARE}")


if __name__ == "__main__":
    asyncio.run(main())
