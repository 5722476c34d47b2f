"""A run's machine, and the ports of the host's loopback that it is given."""

import pytest

from sandbox_core.api.base import MODEL
from sandbox_core.api.networks import SetEgress
from sandbox_core.api.runs import CreateRun
from sandbox_core.api.saving import (
    Checkpoint,
    DeleteSavedState,
    Fork,
    RestoreCheckpoint,
    SaveSnapshot,
    SuspendMachine,
)
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.protocol import FORWARD_ADDRESS, HOST_ADDRESS
from tests.support.homes import until
from tests.support.hosted import audit
from tests.support.runs import Run
from tests.support.servers import ECHO_PORT
from tests.support.world import dial

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

NEIGHBOUR = ECHO_PORT + 1
FORWARDED = f"localhost:{ECHO_PORT}"


def echo(target):
    return f"{dial(target)} && echo ping >&3 && grep -m1 -o ping <&3"


async def test_a_forward_reaches_one_port_of_the_hosts_loopback(world, operator):
    run = await operator.create_run("run", forwards=[ECHO_PORT, NEIGHBOUR + 1])
    for address in ("localhost", "127.0.0.1", "::1"):
        result = await run.exec(echo("ADDRESS").replace("ADDRESS", f"{address}/{ECHO_PORT}"))
        assert (result.stdout, result.effects.hosts_reached) == ("ping\n", [FORWARDED]), result
    await until(lambda: audit(world.sandbox, machine="run", host=FORWARDED))
    closed = await run.exec(echo(f"localhost:{NEIGHBOUR + 1}"))
    assert "nothing listens" in closed.effects.hosts_failed[0]

    # As a guest agent of the guest's own would dial it, and with all the egress that there is.
    assert await run.run(echo(f"{FORWARD_ADDRESS}:{ECHO_PORT}")) == "ping\n"
    world.set_policy(allow=["*"])
    await operator.call(SetEgress(machine="run", allow=["*", f"{FORWARD_ADDRESS}:{NEIGHBOUR}"]))
    with world.island.listen(NEIGHBOUR) as neighbour:
        for address in ("localhost", FORWARD_ADDRESS, HOST_ADDRESS):
            asked = f"{dial(f'{address}:{NEIGHBOUR}')} && echo 0123456789abcdef >&3 && cat <&3"
            assert (await run.exec(asked)).effects.hosts_reached == []
        neighbour.setblocking(False)
        with pytest.raises(BlockingIOError):
            neighbour.accept()

    world.set_policy(egress="max_connections = 1")
    await operator.call(SetEgress(machine="run", allow=[]))
    await operator.names()  # Which reads the policy.
    second = await run.exec(f"{echo(FORWARDED)} && exec 4<&3 && {echo(FORWARDED)}")
    assert second.stdout == "ping\n"
    assert "max_connections" in second.effects.denials[0].rule


async def test_no_tool_has_a_run_or_what_it_was_given(world, operator, tools):
    with pytest.raises(FirecellError, match="Only the operator"):
        await operator.call(CreateRun(forwards=[ECHO_PORT]), MODEL)
    for argument in ({"forwards": [ECHO_PORT]}, {"delegate": True}):
        assert "no argument" in await tools.error("create_isolated_machine", **argument)
    run = await operator.create_run("run", forwards=[ECHO_PORT], delegate=True)
    assert await run.run(echo(FORWARDED)) == "ping\n"
    await operator.call(Fork(machine="run", name="twin"))
    assert await Run(operator, "twin").run(echo(FORWARDED)) == "ping\n"
    assert await tools.names() == set()
    for name in ("run", "twin"):
        assert (await tools.error("exec", machine=name, command="id")).startswith("not_found")

    await operator.call(SaveSnapshot(machine="run", name="of-run"))
    copy = await tools.create(from_snapshot="of-run")
    await operator.call(DeleteSavedState(name="of-run"))
    assert "refused" in (await copy.exec(echo(FORWARDED)))["stderr"]
    direct = await copy.exec(echo(f"{FORWARD_ADDRESS}:{ECHO_PORT}"))
    assert direct["effects"]["hosts_denied"] == [f"{FORWARD_ADDRESS}:{ECHO_PORT}"]
    assert "--delegate" in (await copy.exec("firecell machine list"))["stderr"]


async def test_a_forward_outlasts_a_restore_hibernation_and_the_daemon(world, operator):
    run = await operator.create_run("run", forwards=[ECHO_PORT])
    await operator.call(Checkpoint(machine="run", name="unused"))
    assert await run.run(echo(FORWARDED)) == "ping\n"
    await operator.call(RestoreCheckpoint(machine="run", name="unused"))
    assert await run.run(echo(FORWARDED)) == "ping\n"
    await operator.call(SuspendMachine(machine="run", hibernate=True))
    assert await run.run(echo(FORWARDED)) == "ping\n"
    world.sandbox.kill_daemon()
    operator.start_daemon()
    assert await run.run(echo(FORWARDED)) == "ping\n"
