"""Beyond the policy's ceiling, the person is asked."""

import pytest
from mcp import types

from tests.support.mcp import Machine, connect
from tests.support.world import reaches

pytestmark = pytest.mark.anyio

BEYOND, FURTHER = "one.example.org", "two.example.org"
YES = types.ElicitResult(action="accept", content={"allow": True})
NOT_YES = (
    types.ElicitResult(action="decline"),
    types.ElicitResult(action="cancel"),
    types.ElicitResult(action="accept", content={"allow": False}),
    types.ElicitResult(action="accept", content={}),
)


class Person:
    def __init__(self):
        self.answer = YES
        self.questions = []

    async def __call__(self, context, params):
        self.questions.append(params.message)
        return self.answer


@pytest.mark.parametrize("mode", ["auto", pytest.param("legacy", marks=pytest.mark.slow)])
async def test_a_yes_covers_that_host_for_that_machine_and_its_forks(tools, world, mode):
    person, other = Person(), await tools.create()
    async with connect(world.sandbox, mode=mode, elicitation_callback=person) as asking:
        for person.answer in NOT_YES:
            error = await asking.error("set_egress", machine=other.name, allow=[BEYOND])
            assert error.startswith("policy_denied")
        assert len(person.questions) == len(NOT_YES)
        assert f"`{other.name}` to reach {BEYOND}," in person.questions[0]
        person.answer, person.questions = YES, []
        approved = Machine(tools, (await asking.create(egress=[BEYOND])).name)
        assert (await asking.error("set_egress", machine=other.name, allow=["*"])).startswith(
            "policy_denied"
        )
        assert len(person.questions) == 1

    child = await approved.fork()
    assert await reaches(approved, BEYOND)
    await child.call("set_egress", allow=[])
    await child.call("set_egress", allow=[BEYOND])
    assert await reaches(child, BEYOND)
    assert not await reaches(other, BEYOND)
    for machine, host in ((other, BEYOND), (approved, FURTHER)):
        error = await machine.error("set_egress", allow=[host])
        assert error.startswith("policy_denied")
        assert f"firecell policy allow {host}" in error


@pytest.mark.slow
async def test_with_ask_off_only_the_operator_raises_the_ceiling(tools, world):
    world.set_policy(egress="ask = false")
    person, machine = Person(), await tools.create()
    async with connect(world.sandbox, elicitation_callback=person) as asking:
        error = await asking.error("set_egress", machine=machine.name, allow=[BEYOND])
    assert person.questions == []
    assert "approved" in await machine.error("set_egress", allow=[BEYOND], approved=[BEYOND])
    assert error.endswith(f"firecell policy allow {BEYOND}")
    world.set_policy(allow=[BEYOND], egress="ask = false")
    await machine.call("set_egress", allow=[BEYOND])
    assert await reaches(machine, BEYOND)


async def test_a_denial_offers_to_ask_the_user_only_if_the_client_can(machine, world):
    async def remedy(tools):
        result = await tools.call("exec", machine=machine.name, command=f"getent hosts {BEYOND}")
        return result["effects"]["denials"][0]["remedy"]

    call = f'set_egress(machine="{machine.name}", allow=["{BEYOND}"])'
    command = f"`firecell policy allow {BEYOND}`"
    await machine.call("set_egress", allow=[])
    assert await remedy(machine.tools) == f"Ask the operator to run {command}, then call {call}."
    async with connect(world.sandbox, elicitation_callback=Person()) as asking:
        assert await remedy(asking) == f"Call {call}, which asks the user. For good: {command}."
