"""Nothing acknowledged is lost, and nothing is left behind, whatever is killed and whenever."""

import os

import pytest

from tests.support.crashing import Crashing
from tests.support.homes import until
from tests.support.leaks import Leaks
from tests.support.mcp import connect
from tests.support.world import open_world

pytestmark = pytest.mark.anyio

SEED = int(os.environ.get("FIRECELL_TEST_SEED", "9"))


async def crash(kills):
    with open_world() as world:
        crashing = Crashing(world, SEED)
        await crashing.run(kills)
        print(f"\nSeed {SEED}: {kills} kills, of which {crashing.unanswered} cut a call short")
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
