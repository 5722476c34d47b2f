"""What a command leaves running."""

import anyio
import pytest

from sandbox_core.guest.agent.protocol import KEPT_HEAD_BYTES, KEPT_TAIL_BYTES, MAX_LEFTOVERS
from tests.support.mcp import connect

pytestmark = pytest.mark.anyio

# It prints each line that it is told, and says when it is asked to stop.
SERVER = """\
trap 'echo stopping >&2; exit' TERM
exec 3<>orders
while read -r line <&3; do echo "$line"; done
"""


async def start(machine, how="bash server &"):
    await machine.call("write_file", path="server", text=SERVER)
    result = await machine.exec(f"[ -p orders ] || mkfifo orders; {how}")
    assert (result["status"], result["exit_code"]) == ("exited", 0)
    assert f"left processes running under `{result['job']}`. read_job" in result["notes"][-1]
    return result["job"]


async def listed(machine):
    jobs = (await machine.tools.listed())[machine.name]["jobs"]
    return [each["job"] for each in jobs if each.get("left_running")]


async def until_unlisted(machine):
    with anyio.fail_after(30):
        while await listed(machine):  # noqa: ASYNC110 (a listing has no event)
            await anyio.sleep(0.02)


async def output_after(machine, job, line):
    """All that the server has printed, once it has printed that."""
    before = await machine.call("read_job", job=job)
    await machine.run(f"echo {line} > orders")
    new = await machine.call("read_job", job=job, stdout_offset=before["next_stdout_offset"])
    assert new["stdout"] == f"{line}\n"
    return before["stdout"] + new["stdout"]


async def stop(machine, job):
    result = await machine.call("send_to_job", job=job, signal="TERM")
    assert result["notes"] == ["What it left running has ended."]
    assert "processes_left" not in result["effects"]
    assert job not in await listed(machine)
    return result


async def test_a_server_with_a_log_is_listed_read_and_signalled_also_in_a_fork(machine):
    job = await start(machine, "bash server >log 2>&1 &")
    await machine.run(": > orders")  # Which waits until it has set its trap.
    fork = await machine.fork()
    for each in (fork, machine):
        (entry,) = (await machine.tools.listed())[each.name]["jobs"]
        assert (entry["job"], entry["left_running"]) == (job, True)
        assert entry["command"].endswith("bash server >log 2>&1 &")
        (process,) = (await each.call("read_job", job=job))["effects"]["processes_left"]
        assert process.endswith(" bash server")
        await stop(each, job)
        assert await each.run("cat log") == "stopping\n"


async def test_its_later_output_is_kept_apart_in_each_fork_and_after_its_end(machine):
    job = await start(machine, "nohup setsid bash server &")
    assert await output_after(machine, job, "shared") == "shared\n"
    fork = await machine.fork()
    for each in (machine, fork):
        assert await output_after(each, job, each.name) == f"shared\n{each.name}\n"
        assert (await stop(each, job))["stderr"] == "stopping\n"
        await each.run("true")  # With which the guest forgets it.
        last = await each.call("read_job", job=job)
        assert (last["stdout"], last["stderr"]) == (f"shared\n{each.name}\n", "stopping\n")
        assert "notes" not in last


async def test_a_character_that_is_written_in_two_parts_is_read_whole(machine):
    await machine.run("mkfifo go")
    first = await machine.exec(r"printf 'a\xe2\x9c'; (read < go; printf '\x93'; sleep 300) &")
    assert first["stdout"] == "a"
    await machine.run("echo > go")
    rest = await machine.call("read_job", job=first["job"], stdout_offset=1)
    assert rest["stdout"] == "\N{CHECK MARK}"


async def test_it_leaves_the_list_when_it_ends_by_itself(machine):
    await machine.run("mkfifo go")
    job = (await machine.exec("(read < go; echo last words) &"))["job"]
    assert await listed(machine) == [job]
    await machine.run("echo > go")
    await until_unlisted(machine)
    assert (await machine.call("read_job", job=job))["stdout"] == "last words\n"


async def test_a_flood_neither_blocks_it_nor_is_kept(machine):
    await machine.run("mkfifo go done")
    flood = "(read < go; yes | head -c 20000000; echo end; echo > done; sleep 300) &"
    job = (await machine.exec(flood))["job"]
    await machine.run("echo > go; read < done")
    result = await machine.call("send_to_job", job=job, signal="KILL")
    assert result["stdout"].endswith("\nend\n")
    assert result["stdout_gap"]["dropped_bytes"] == 20_000_004 - KEPT_HEAD_BYTES - KEPT_TAIL_BYTES


async def test_it_goes_back_with_its_machine(machine):
    job = await start(machine)
    await output_after(machine, job, "early")
    await machine.call("checkpoint", name="up")
    kill = "pkill -f 'bash serve[r]'; while pgrep -f 'bash serve[r]'; do :; done; sleep 300 &"
    undone = await machine.exec(kill, rollback="always")
    assert undone["rolled_back"]
    assert not any("left processes" in note for note in undone["notes"])
    assert await listed(machine) == [job]
    assert await output_after(machine, job, "undone") == "early\nundone\n"

    await stop(machine, job)
    later = await start(machine)
    await machine.call("restore_checkpoint", name="up")
    assert await listed(machine) == [job]
    assert "processes_left" not in (await machine.call("read_job", job=later))["effects"]
    assert await output_after(machine, job, "again") == "early\nagain\n"
    await stop(machine, job)


@pytest.mark.slow
async def test_it_outlasts_hibernation_the_daemon_and_a_snapshot(home):
    async with connect(home) as tools:
        machine = await tools.create()
        job = await start(machine)
        await machine.call("suspend_machine", hibernate=True)
        home.kill_daemon()
        assert await listed(machine) == [job]
        assert await machine.state() == "hibernated"
        assert await output_after(machine, job, "woken") == "woken\n"
        home.kill_daemon()
        assert await output_after(machine, job, "adopted") == "woken\nadopted\n"

        await machine.call("save_snapshot", name="up")
        await stop(machine, job)
        copy = await tools.create(from_snapshot="up")
        assert await output_after(copy, job, "copied") == "woken\nadopted\ncopied\n"
        home.vmm(copy.name).kill()
        await until_unlisted(copy)


async def test_one_too_many_runs_on_unlisted_and_says_so(machine):
    jobs = [(await machine.exec("sleep 300 &"))["job"] for _ in range(MAX_LEFTOVERS)]
    extra = await machine.exec("sleep 301 &")
    assert "output is discarded" in extra["notes"][0]
    assert await listed(machine) == jobs
    await machine.call("send_to_job", job=extra["job"], signal="KILL")
    await machine.run("while pgrep -f 'sleep 30[1]'; do :; done")
    await stop(machine, jobs[0])
    await start(machine)
