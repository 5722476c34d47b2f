"""Many machines, one after another and at once. `scripts/soak` runs these."""

import statistics

import anyio
import pytest

from tests.support.homes import until
from tests.support.leaks import Leaks
from tests.support.mcp import connect

pytestmark = [pytest.mark.anyio, pytest.mark.soak, pytest.mark.timeout(3 * 3600)]

CYCLES = 1000
SAMPLE_EVERY = 20
# The allocator's own noise. A leak of 4 kB in each cycle would be more.
MAX_GROWTH_MIB = 3


async def test_1000_cycles_leave_memory_and_descriptors_flat(home):
    leaks, samples = Leaks(home), []
    async with connect(home) as tools:
        for cycle in range(1, CYCLES + 1):
            machine = await tools.create(memory_mib=256)
            assert await machine.run(f"echo {cycle}") == f"{cycle}\n"
            await machine.call("destroy_machine")
            if cycle % SAMPLE_EVERY == 0:
                daemon = home.daemon()
                samples.append((daemon.pid, daemon.memory_info().rss / 2**20, daemon.num_fds()))
        await until(lambda: not leaks.find())
    pids, memory_mib, descriptors = zip(*samples, strict=True)
    early, late = slice(5, 10), slice(-5, None)
    before_mib, after_mib = (statistics.median(memory_mib[part]) for part in (early, late))
    print(f"\nCycles 120 to 200, then the last hundred: {before_mib:.1f} and {after_mib:.1f} MiB")
    print(f"{min(descriptors[early])} and {min(descriptors[late])} descriptors")
    assert len(set(pids)) == 1
    assert after_mib - before_mib < MAX_GROWTH_MIB
    assert min(descriptors[late]) <= min(descriptors[early])


async def test_fifty_machines_run_at_once_and_all_answer(home):
    leaks, machines, answers = Leaks(home), [], {}

    async def create():
        machines.append(await tools.create())

    async def ask(machine):
        answers[machine.name] = await machine.run("hostname", wait_s=300)

    async with connect(home) as tools:
        await create()
        async with anyio.create_task_group() as tasks:
            for _ in range(49):
                tasks.start_soon(create)
        assert len(home.vmms()) == 50
        for restart in (lambda: None, home.kill_daemon):
            restart()
            answers.clear()
            async with anyio.create_task_group() as tasks:
                for machine in machines:
                    tasks.start_soon(ask, machine)
            assert answers == {machine.name: f"{machine.name}\n" for machine in machines}
        for machine in machines:
            await machine.call("destroy_machine")
        await until(lambda: not leaks.find())
