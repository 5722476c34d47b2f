"""Checkpoints and rollback."""

import time

import anyio
import pytest

from tests.support.clock import let_time_pass
from tests.support.engines import CRASH
from tests.support.homes import pretend_an_upgrade, until
from tests.support.workloads import COUNTER, count

pytestmark = pytest.mark.anyio


@pytest.mark.lane
@pytest.mark.slow
async def test_checkpoints_restore_in_any_order_with_the_clock_right(machine):
    await machine.run(COUNTER)
    secret, _ = await count(machine)
    identity = await machine.run("cat /etc/machine-id /etc/hostname")
    for number in (1, 2):
        await count(machine, 1)
        await machine.run(f"echo {number} > file")
        assert (await machine.call("checkpoint", name=f"c{number}"))["name"] == f"c{number}"
    await let_time_pass(10)  # What is tested is that time has passed.

    uuids = set()
    for number in (1, 2, 1):
        await machine.call("restore_checkpoint", name=f"c{number}")
        before = time.time()
        output = await machine.run(
            "echo $EPOCHREALTIME; cat file /proc/sys/kernel/random/uuid; rm file"
        )
        now, content, uuid = output.split()
        assert before - 2 < float(now) < time.time() + 2
        assert (content, await count(machine, 10)) == (str(number), (secret, number + 10))
        uuids.add(uuid)
    assert len(uuids) == 3
    assert await machine.run("cat /etc/machine-id /etc/hostname") == identity


async def test_bad_checkpoint_names_leave_the_machine_as_it_was(machine, shared_home):
    await machine.call("checkpoint", name="good")
    await machine.run("touch later")
    assert "Use one of: good" in await machine.error("restore_checkpoint", name="bad")
    assert (await machine.error("checkpoint", name="good")).startswith("already_exists")
    assert (await machine.error("checkpoint", name="../x")).startswith("invalid_argument")
    assert (await machine.error("diff_machine", since="bad")).startswith("not_found")
    other = await machine.tools.create()
    assert (await other.error("restore_checkpoint", name="good")).startswith("not_found")
    assert (await machine.tools.error("delete_saved_state", name="good")).startswith("not_found")
    assert await machine.run("ls") == "later\n"

    await machine.call("delete_saved_state", name="good")
    assert (await machine.tools.listed())[machine.name]["checkpoints"] == []
    assert shared_home.stray_bundles() == set()


async def test_jobs_go_back_with_the_machine_and_nothing_runs_twice(machine):
    await machine.run("mkfifo go")
    early = (await machine.exec("echo early; read word <go; echo $word", wait_s=0))["job"]
    await machine.call("checkpoint", name="c")
    await machine.run("echo first >go")
    assert (await machine.call("read_job", job=early))["stdout"] == "early\nfirst\n"
    done = await machine.exec("echo $SRANDOM | tee once", request_id="once")

    async with anyio.create_task_group() as tasks:
        late = []

        async def run_late():
            late.append(await machine.exec("touch late; sleep 300"))

        tasks.start_soon(run_late)
        await machine.run("until [ -e late ]; do :; done")
        await machine.call("restore_checkpoint", name="c")
    assert late[0]["status"] == "lost"
    assert await machine.exec("echo $SRANDOM | tee once", request_id="once") == done
    assert await machine.run("ls; echo second >go") == "go\n"
    assert (await machine.call("read_job", job=early))["stdout"] == "early\nsecond\n"


async def test_a_checkpoint_brings_back_a_machine_that_crashed(machine):
    await machine.run("echo safe > file")
    await machine.call("checkpoint", name="c")
    assert "Restore a checkpoint" in await machine.error("exec", command=CRASH, user="root")
    await machine.call("restore_checkpoint", name="c")
    assert (await machine.state(), await machine.run("cat file")) == ("running", "safe\n")


@pytest.mark.lane
async def test_rollback_undoes_a_failure_and_keeps_its_output_and_effects(machine, shared_home):
    await machine.run(f"{COUNTER}\necho old > file")
    before = await count(machine, 1)
    command = "echo new > file; echo 9 > ask; read < answer; echo oops; exit 4"
    result = await machine.exec(command, rollback="on_failure")
    assert (result["exit_code"], result["stdout"], result["rolled_back"]) == (4, "oops\n", True)
    assert "/home/agent/file" in result["effects"]["files"]["modified"]
    assert "network cannot be undone" in result["notes"][0]
    assert (await machine.run("cat file"), await count(machine)) == ("old\n", before)
    assert await machine.call("read_job", job=result["job"]) == result

    result = await machine.exec("echo kept > file", rollback="on_failure")
    assert (result["rolled_back"], await machine.run("cat file")) == (False, "kept\n")
    assert shared_home.stray_bundles() == set()


async def test_background_processes_run_again_after_a_rollback(machine, shared_home):
    await machine.run("(while :; do :; done) &")
    await machine.exec("false", rollback="on_failure")
    vmm = shared_home.vmm(machine.name)

    def used_s():
        return max(sum(x.cpu_times()[:2]) for x in (vmm, *vmm.children(recursive=True)))

    before_s = used_s()
    await until(lambda: used_s() > before_s + 1)


async def test_dry_runs_timeouts_and_crashes_are_rolled_back(machine):
    await machine.run("touch precious; export A=before", shell="s")
    cases = [
        ("exited", {"command": "rm precious; export A=after", "rollback": "always", "shell": "s"}),
        ("timed_out", {"command": "rm precious; sleep 300", "timeout_s": 1}),
        ("lost", {"command": f"rm /home/agent/precious; sync; {CRASH}", "user": "root"}),
    ]
    for status, arguments in cases:
        result = await machine.exec(**{"rollback": "on_failure", **arguments})
        assert (result["status"], result["rolled_back"]) == (status, True)
        if status != "lost":
            assert result["effects"] == {"files": {"deleted": ["/home/agent/precious"]}}
        assert await machine.run("ls; echo $A", shell="s") == "precious\nbefore\n"
    error = await machine.error("exec", command="true", cwd="/nope", rollback="always")
    assert error.startswith("invalid_argument")


@pytest.mark.slow
async def test_a_rollback_whose_memory_cannot_be_loaded_boots_from_its_disk(machine, shared_home):
    await machine.run("echo never synced > precious")
    job = (await machine.exec("rm precious; sleep 300", rollback="always", wait_s=1))["job"]
    (undo,) = shared_home.stray_bundles()
    pretend_an_upgrade(shared_home.home.bundles / undo)
    killed = await machine.call("send_to_job", job=job, signal="KILL")
    result = await machine.call("read_job", job=job, wait_s=200)
    assert result["rolled_back"]
    assert "processes were lost" in str(killed.get("notes", []) + result["notes"])
    assert await machine.run("cat precious") == "never synced\n"


async def test_rollback_and_other_work_exclude_each_other(machine, shared_home):
    other = (await machine.exec("sleep 300", wait_s=0))["job"]
    assert other in await machine.error("exec", command="touch x", rollback="always")
    await machine.call("send_to_job", job=other, signal="KILL")

    risky = await machine.exec("echo risky > x; sleep 300", rollback="on_failure", wait_s=1)
    assert (risky["status"], risky["rolled_back"]) == ("running", False)
    for tool, arguments in (
        ("exec", {"command": "true"}),
        ("write_file", {"path": "y", "text": ""}),
        ("fork_before_risky_op", {}),
        ("checkpoint", {"name": "c"}),
    ):
        assert risky["job"] in await machine.error(tool, **arguments)
    assert (await machine.call("read_file", path="x"))["text"] == "risky\n"

    # The promise outlasts the daemon that made it.
    shared_home.kill_daemon()
    await machine.call("suspend_machine", hibernate=True)
    await machine.call("send_to_job", job=risky["job"], signal="KILL")
    result = await machine.call("read_job", job=risky["job"])
    assert (result["status"], result["rolled_back"]) == ("killed", True)
    assert await machine.run("ls") == ""


async def test_destroying_a_machine_removes_its_saved_states(machine, shared_home):
    await machine.call("checkpoint", name="c")
    await machine.exec("sleep 300", rollback="always", wait_s=0)
    assert len(shared_home.stray_bundles()) == 1
    await machine.call("destroy_machine")
    assert shared_home.query("SELECT * FROM saved_states") == []
    assert shared_home.stray_bundles() == set()
