"""The Pydantic AI workspace, under that project's own suite and under real agents."""

import pytest

from sandbox_core import AsyncFirecell
from tests.support.examples import run_example
from tests.support.scripted_model import Call

suite = pytest.importorskip("pydantic_ai.workspaces.conformance")

from pydantic_ai import Agent, RunContext  # noqa: E402
from pydantic_ai.models.test import TestModel as ToolCallingModel  # noqa: E402
from pydantic_ai.workspaces import WorkspaceOutputLimitError, WorkspaceRef  # noqa: E402

from sandbox_core.integrations.pydantic_ai import (  # noqa: E402
    FirecellWorkspace,
    FirecellWorkspaceBackend,
)

pytestmark = [pytest.mark.slow, pytest.mark.anyio]


@pytest.fixture(scope="module")
def shared_ref(firecell):
    with firecell.create() as machine:
        yield WorkspaceRef(provider="firecell", id=machine.name)


@pytest.fixture
async def labels(firecell, request):
    """The machines that have these go afterwards."""
    yield (labels := {"test": request.node.name})
    for machine in await AsyncFirecell().machines(labels=labels):
        await machine.destroy()


class TestPydanticsSuite(suite.WorkspaceBackendSuite):
    @pytest.fixture
    def backend(self, shared_ref):
        return FirecellWorkspaceBackend(ref=shared_ref)

    @pytest.fixture
    def fresh_backend(self, labels):
        return lambda: FirecellWorkspaceBackend(labels=labels)

    @pytest.fixture
    def attach_backend(self):
        return lambda ref: FirecellWorkspaceBackend(ref=ref)

    @pytest.fixture
    def destroy_environment(self):
        async def destroy(backend):
            await (await backend.machine()).destroy()

        return destroy


async def test_endless_output_is_an_error(shared_ref):
    with pytest.raises(WorkspaceOutputLimitError) as error:
        await FirecellWorkspaceBackend(ref=shared_ref).run(["yes"])
    assert error.value.stdout.startswith("y\ny\n")


async def test_a_conversation_keeps_its_machine_and_cannot_name_another(labels, shared_ref):
    capability = FirecellWorkspace(options={"labels": labels})
    agent = Agent(ToolCallingModel(), capabilities=[capability])
    counts = []

    @agent.tool
    async def count(context: RunContext[None]) -> None:
        result = await context.workspace.run("echo >> calls; wc -l < calls", shell=True)
        counts.append(int(result.stdout))

    await agent.run("One.")
    (machine,) = await AsyncFirecell().machines(labels=labels)
    await agent.run("Two.", workspace=WorkspaceRef(provider="firecell", id=machine.name))
    await agent.run("Another conversation.")
    assert counts == [1, 2, 1]
    assert capability.get_workspace(None, ref=shared_ref) is None
    guessable = WorkspaceRef(provider="firecell", id="pydantic-ai-staging")
    assert capability.get_workspace(None, ref=guessable) is None


async def test_a_block_destroys_only_the_machine_that_it_made(labels):
    async with FirecellWorkspaceBackend(labels=labels) as maker:
        await maker.write_bytes("/tmp/kept", b"1")
        async with FirecellWorkspaceBackend(ref=maker.ref) as borrower:
            assert await borrower.exists("/tmp/kept")
        assert await maker.exists("/tmp/kept")
    assert await AsyncFirecell().machines(labels=labels) == []


def test_the_example(shared_home, scripted):
    with scripted(
        Call("shell", {"command": "echo 42 > answer"}),
        Call("shell", {"command": r"printf '\033[2J'; cat answer"}),
        lambda request: f"It is {request.results[-1].text.splitlines()[1]}.",
    ) as (_, variables):
        assert run_example(shared_home, "pydantic_agent.py", "Which?", **variables) == "It is 42.\n"
