"""Nothing acknowledged is lost, and nothing is left behind, whatever is killed or filled."""

import os
from contextlib import nullcontext

import anyio
import pytest

from tests.support.crashing import Crashing
from tests.support.disks import open_small_disk
from tests.support.homes import until
from tests.support.leaks import Leaks
from tests.support.mcp import connect
from tests.support.world import open_world

pytestmark = pytest.mark.anyio

SEED = int(os.environ.get("FIRECELL_TEST_SEED", "9"))


async def crash(kills):
    with (
        open_small_disk(5) if os.geteuid() == 0 else nullcontext() as disk,
        open_world(within=disk and disk.path) as world,
    ):
        crashing = Crashing(world, SEED, disk)
        await crashing.run(kills)
        print(f"\nSeed {SEED}: {kills} kills and {crashing.fills} full disks")
        print(f"{crashing.unanswered} calls were cut short or refused")
        for (victim, action), count in sorted(crashing.kills.items()):
            print(f"  {victim:<8}{action:<12}{count:>4}")
        tokens = world.servers.tokens
        print(f"{len(tokens.issued)} tokens were minted, and {len(tokens.live())} never revoked")
        # Only one that is minted as the daemon dies, before it can be put on record, can be missed.
        assert not [token for token in tokens.live() if token in crashing.journalled]
        assert len(tokens.live()) <= crashing.kills["daemon", "exec"]


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_a_few_kills():
    await crash(12)


@pytest.mark.soak
@pytest.mark.timeout(3 * 3600)
async def test_200_kills():
    await crash(200)


async def accept_and_die(machine, home, request):
    """Returns the job. Its input is too long for a socket's buffer, so the guest never gets it."""
    vmm, query = home.kernel(machine.name), "SELECT name FROM jobs WHERE request_id = ?"
    vmm.suspend()
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: machine.error("exec", **request))
            ((job,),) = await until(lambda: home.query(query, request["request_id"]))
            home.kill_daemon()
    finally:
        vmm.resume()
    return job


@pytest.mark.slow
async def test_a_job_that_never_reached_its_machine_says_so_and_its_retry_runs_it_once(
    machine, shared_home
):
    await machine.run("true")
    request = {"command": "wc -c >> runs; cat runs", "stdin": "x" * 900_000, "request_id": "read"}
    job = await accept_and_die(machine, shared_home, request)
    result = await machine.call("read_job", job=job)
    assert (result["status"], "did NOT run" in result["notes"][0]) == ("not_started", True)
    assert [await machine.run(**request) for _ in range(2)] == ["900000\n"] * 2

    request["request_id"] = "repeated at once"
    await accept_and_die(machine, shared_home, request)
    assert await machine.run(**request) == "900000\n" * 2


@pytest.mark.slow
async def test_a_job_that_a_restore_has_erased_is_not_taken_for_one_that_never_ran(
    machine, shared_home
):
    await machine.call("checkpoint", name="before")
    request = {"command": "sleep 300", "wait_s": 0, "request_id": "erased"}
    job = (await machine.exec(**request))["job"]
    await machine.call("restore_checkpoint", name="before")
    shared_home.kill_daemon()
    # As if that had come before the job's end was stored.
    shared_home.query("UPDATE jobs SET outcome = NULL WHERE name = ?", job)
    assert (await machine.call("read_job", job=job))["status"] == "lost"
    assert (await machine.exec(**request))["job"] == job


@pytest.mark.slow
async def test_the_search_for_leaks_finds_them(home):
    leaks = Leaks(home)
    async with connect(home) as tools:
        machine = await tools.create(memory_mib=256)
        await until(lambda: not leaks.find())
        (home.path / "litter").touch()
        home.query("UPDATE machines SET state = 'hibernated'")
        found = leaks.find()
        assert {"processes", "files", *(["namespaces"] if os.geteuid() == 0 else [])} <= set(found)
        await machine.call("destroy_machine")
