"""`destroy_machine` with `replace_with`."""

import anyio
import pytest

from tests.support.homes import until
from tests.support.hosted import audit
from tests.support.mcp import connect
from tests.support.projects import Project

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def test_the_winner_goes_on_under_the_name_with_all_that_was_its_own(machine, shared_home):
    await machine.call("checkpoint", name="parents")
    winner = await machine.fork()
    job = (await winner.exec("echo won > file; sleep 300 &"))["job"]
    await winner.call("checkpoint", name="own")
    child = await winner.fork()
    old_bundle = shared_home.bundle(machine.name)

    result = await machine.call("destroy_machine", replace_with=winner.name)
    assert result["notes"] == [f"`{winner.name}` is now called `{machine.name}`."]
    assert not old_bundle.exists()
    listed = await machine.tools.listed()
    assert winner.name not in listed
    now = listed[machine.name]
    assert (now["checkpoints"], now.get("parent"), now["jobs"][0]["job"]) == (["own"], None, job)
    assert listed[child.name]["parent"] == machine.name
    query = "SELECT parent FROM machines WHERE name IN (?, ?) ORDER BY created_at"
    assert shared_home.query(query, machine.name, child.name) == [(None,), (machine.name,)]
    await machine.run("rm file")
    await machine.call("restore_checkpoint", name="own")
    assert await machine.run("cat file") == "won\n"

    def recorded(**wanted):
        return audit(shared_home, machine=machine.name, **wanted)

    (restore,) = await until(lambda: recorded(operation="restore_checkpoint"))
    (call,), (renamed,) = recorded(operation="destroy_machine"), recorded(event="machine_renamed")
    assert call["arguments"] == {"replace_with": winner.name}
    assert (renamed["former_name"], renamed["replaces"]) == (winner.name, call["machine_id"])
    assert restore["machine_id"] == renamed["machine_id"] != call["machine_id"]


async def test_anything_but_a_sound_fork_is_refused_and_nothing_is_destroyed(machine, shared_home):
    tools = machine.tools
    stranger, fork, crashed = await tools.create(), await machine.fork(), await machine.fork()
    shared_home.vmm(crashed.name).kill()
    await crashed.error("exec", command="true")
    before = await tools.names()
    for doomed, name, code in (
        (machine, "absent", "not_found"),
        (machine, machine.name, "invalid_argument"),
        (machine, stranger.name, "invalid_argument"),
        (fork, machine.name, "invalid_argument"),
        (crashed, fork.name, "invalid_argument"),
        (machine, crashed.name, "machine_failed"),
    ):
        assert (await doomed.error("destroy_machine", replace_with=name)).startswith(code)
    assert await tools.names() == before

    grandchild = await fork.fork()
    await grandchild.call("suspend_machine", hibernate=True)
    await machine.call("destroy_machine", replace_with=grandchild.name)
    assert await machine.run("hostname") == f"{grandchild.name}\n"


async def test_of_two_replacements_at_once_one_happens(machine):
    forks, winners = [await machine.fork(), await machine.fork()], []

    async def replace(fork):
        arguments = {"machine": machine.name, "replace_with": fork.name}
        if not (await machine.tools.client.call_tool("destroy_machine", arguments)).is_error:
            winners.append(fork)

    async with anyio.create_task_group() as tasks:
        for fork in forks:
            tasks.start_soon(replace, fork)
    (winner,) = winners
    assert await machine.run("hostname") == f"{winner.name}\n"
    await forks[1 - forks.index(winner)].run("true")


@pytest.mark.slow
async def test_it_is_stored_whole_or_not_at_all(home):
    """The store is made to fail at the last of the steps, when it has removed the parent."""
    async with connect(home) as tools:
        machine = await tools.create()
        fork = await machine.fork()
        url = (await machine.call("expose_port", port=8000))["url"]
        fault = "BEFORE UPDATE OF name ON machines BEGIN SELECT RAISE(ABORT, 'fault'); END"
        home.query(f"CREATE TRIGGER fault {fault}")
        await machine.error("destroy_machine", replace_with=fork.name)
        home.query("DROP TRIGGER fault")
        await machine.run("true")
        home.kill_daemon()
        assert (await tools.listed())[machine.name]["ports"] == {"8000": url}
        for each in (machine, fork):
            assert await each.run("hostname") == f"{each.name}\n"

        await machine.call("destroy_machine", replace_with=fork.name)
        home.kill_daemon()
        assert await tools.names() == {machine.name}
        assert await machine.run("hostname") == f"{fork.name}\n"


async def test_copy_out_goes_on_from_the_winner_and_spares_the_users_edits(
    tools, shared_home, tmp_path
):
    async with connect(shared_home, "--workspace", str(tmp_path)) as with_workspace:
        machine = await with_workspace.create()
        project = Project(machine, tmp_path / "project")
        project.write(dict.fromkeys(["plain", "delivered", "own", "edited"], "0"))
        await project.copy_in()
        await project.run("printf early > own")
        await project.changes()
        fork = Project(await machine.fork(), project.path)
        await project.run("printf loser > delivered")
        await project.changes()
        await fork.run("printf draft > own")
        await fork.changes()
        await fork.run("for f in *; do printf winner > $f; done")
        project.write({"edited": "user"})

        await machine.call("destroy_machine", replace_with=fork.machine.name)
        assert await project.changes() == (3, [], ["edited"])
        assert project.on_host("cat delivered own plain edited") == "winner" * 3 + "user"
