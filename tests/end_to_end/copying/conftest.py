"""The tests of a module share one machine. Each has directories of its own."""

import pytest

from tests.support.mcp import connect
from tests.support.projects import Project


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("workspace")


@pytest.fixture(scope="module")
async def machine(shared_home, workspace):
    async with connect(shared_home, "--workspace", str(workspace)) as tools:
        machine = await tools.create()
        yield machine
        await machine.call("destroy_machine")


@pytest.fixture
def project(machine, workspace):
    path = workspace / f"project-{len(list(workspace.iterdir()))}"
    path.mkdir()
    return Project(machine, path)
