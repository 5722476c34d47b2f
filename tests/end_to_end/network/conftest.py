"""One daemon, on an island with the servers that stand for the world."""

import pytest

from tests.support.mcp import connect
from tests.support.runs import Operator
from tests.support.world import open_world


@pytest.fixture(scope="session")
def shared_world(no_process_is_left):
    with open_world() as world:
        yield world


@pytest.fixture
def world(shared_world):
    yield shared_world
    shared_world.sandbox.print_log()
    shared_world.set_policy()
    shared_world.forget()
    shared_world.servers.tokens.reset()


@pytest.fixture(scope="session")
async def shared_world_tools(shared_world):
    async with connect(shared_world.sandbox) as tools:
        yield tools


@pytest.fixture
async def tools(world, shared_world_tools):
    yield shared_world_tools
    for name in await shared_world_tools.names():
        await shared_world_tools.call("destroy_machine", machine=name)


@pytest.fixture
async def operator(world):
    yield (operator := Operator(world.sandbox))
    await operator.destroy_all()
