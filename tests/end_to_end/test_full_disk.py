"""The host's disk fills: by a machine's writes, or at a stroke by something else."""

import anyio
import pytest

from sandbox_core.guest.agent.protocol import TOOLS
from tests.support.clock import scaled
from tests.support.disks import open_small_disk
from tests.support.engines import LIVE_DISK
from tests.support.homes import open_home, until
from tests.support.mcp import connect
from tests.support.workloads import COUNTER, count

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

SMALL = {"memory_mib": 256, "disk_gib": 2}
TOO_FULL = "limit_reached: The host's disk is too full"
LONG = {"wait_s": 120}
DATA = "yes 0123456789abcde | head -c"


@pytest.fixture(scope="module")
def disk():
    with open_small_disk(3) as disk:
        yield disk


@pytest.fixture(scope="module")
def small_home(disk):
    with open_home(within=disk.path) as home:
        yield home


@pytest.fixture
async def tools(small_home, disk, tmp_path):
    async with connect(small_home, cwd=tmp_path) as tools:
        yield tools
        disk.free()
        small_home.print_log()
        for name in await tools.names():
            await tools.call("destroy_machine", machine=name)
    assert small_home.query("PRAGMA integrity_check") == [("ok",)]


@pytest.fixture
async def machine(tools):
    return await tools.create(**SMALL)


async def until_held(machine):
    with anyio.fail_after(60):
        while (state := await machine.state()) == "running":  # noqa: ASYNC110
            await anyio.sleep(0.05)
    assert state == "paused"


def fill_with_the_reserve(disk, home):
    """As a program would that goes on taking whatever comes free."""
    disk.fill()
    (home.path / "reserve").write_bytes(b"")
    disk.fill()


async def test_only_the_tenant_that_fills_the_disk_is_held_and_it_can_read_copy_and_kill(
    machine, disk, small_home, tmp_path
):
    await machine.run("mkdir work; seq 200000 > work/result; echo kept > work/note")
    async with connect(small_home, "--tenant", "other") as others:
        other = await others.create(**SMALL)
        await other.run("echo theirs > file; (while sleep 0.1; do date >> log; sync; done) &")
        disk.fill(leave_mib=480 + 128)
        job = (await machine.exec(f"echo begun; {DATA} 900M > big", wait_s=0))["job"]
        await until_held(machine)

        assert (await machine.call("read_file", path="work/note"))["text"] == "kept\n"
        await machine.call("copy_out", source="work", destination="out")
        assert (tmp_path / "out/result").read_text().split() == list(map(str, range(1, 200001)))
        so_far = await machine.call("read_job", job=job, wait_s=0)
        assert (so_far["status"], so_far["stdout"]) == ("running", "begun\n")
        assert "disk is too full" in so_far["notes"][0]
        assert (await machine.error("exec", command="true")).startswith(TOO_FULL)
        assert (await machine.error("write_file", path="a", text="")).startswith(TOO_FULL)
        assert (await machine.tools.error("create_isolated_machine", **SMALL)).startswith(TOO_FULL)

        assert await other.run("head -c 10M /dev/zero > more; sync; cat file") == "theirs\n"
        assert (await other.state(), await machine.state()) == ("running", "paused")
        await other.call("suspend_machine", hibernate=True)
        assert (await other.call("read_file", path="file"))["text"] == "theirs\n"

        await machine.call("send_to_job", job=job, signal="KILL")
        assert (await machine.call("read_job", job=job))["status"] == "killed"
        await machine.call("destroy_machine")  # Which is the remedy that the errors give.
        await other.call("checkpoint", name="room")
        await other.call("destroy_machine")


async def test_a_held_machine_whose_kernel_goes_on_writing_leaves_room_for_others(machine, disk):
    await machine.run("echo kept > note")
    await machine.run(f"{TOOLS}/mount -o remount,bind,rw /sys/fs/cgroup", user="root")
    # Out of the cgroup that the agent freezes.
    write = f"echo $BASHPID > /sys/fs/cgroup/cgroup.procs && {DATA} 900M > /big"
    disk.fill(leave_mib=420)
    await machine.exec(write, user="root", wait_s=0)
    await until_held(machine)
    free_mib, read = disk.free_mib(), {"machine": machine.name, "path": "note"}
    with anyio.fail_after(30):
        while not (result := await machine.tools.client.call_tool("read_file", read)).is_error:
            assert result.structured_content["text"] == "kept\n"
    assert result.content[0].text.startswith(TOO_FULL)
    assert "you can read" not in result.content[0].text
    assert disk.free_mib() > free_mib / 4


async def test_a_write_that_meets_a_full_disk_waits_and_its_timeout_with_it(
    machine, disk, small_home
):
    timeout_s = scaled(15)
    await machine.run("echo kept > note")
    write = f"sleep 1; {DATA} 48M | dd of=big bs=1M iflag=fullblock oflag=direct"
    job = (await machine.exec(write, timeout_s=timeout_s, wait_s=0))["job"]
    disk.fill()
    await until_held(machine)
    assert (await machine.call("read_file", path="note"))["text"] == "kept\n"
    assert (await machine.call("read_job", job=job, wait_s=timeout_s))["status"] == "running"

    disk.free()
    result = await machine.call("read_job", job=job, **LONG)
    assert (result["status"], result["exit_code"]) == ("exited", 0)
    check = f"cmp /home/agent/big <({DATA} 48M) && ! dmesg | grep -i 'i/o error'"
    await machine.run(check, user="root", **LONG)
    await until(lambda: not small_home.status()["audit_is_failing"])
    small_home.cli("audit", "verify")


async def test_a_result_outlasts_a_disk_too_full_to_store_it(machine, disk, small_home):
    job = (await machine.exec("sleep 2; seq 200000; echo RESULT", wait_s=0))["job"]
    fill_with_the_reserve(disk, small_home)
    await machine.call("read_job", job=job)
    await anyio.sleep(1)  # For storing it to fail.
    assert small_home.query("SELECT outcome FROM jobs WHERE name = ?", job) == [(None,)]
    assert (await machine.call("read_job", job=job))["stdout"].endswith("RESULT\n")

    disk.free()
    await until(lambda: small_home.query("SELECT 1 FROM jobs WHERE outcome IS NOT NULL"))
    small_home.kill_daemon()
    assert (await machine.call("read_job", job=job))["stdout"].endswith("RESULT\n")


async def test_a_rollback_waits_for_room_and_for_the_next_daemon(machine, disk, small_home):
    await machine.run("echo precious > p")
    job = (await machine.exec("rm p; sleep 3", rollback="always", wait_s=1))["job"]
    fill_with_the_reserve(disk, small_home)
    waiting = await machine.call("read_job", job=job, wait_s=5)
    assert (waiting["status"], "disk is too full" in str(waiting["notes"])) == ("running", True)
    assert "disk is too full" in await machine.error("exec", command="touch erased")

    small_home.kill_daemon()
    disk.free()
    result = await machine.call("read_job", job=job, **LONG)
    assert (result["status"], result["rolled_back"]) == ("exited", True)
    assert await machine.run("cat p") == "precious\n"


async def test_a_daemon_starts_on_a_full_disk_and_a_hibernated_machine_can_be_copied_out(
    machine, disk, small_home, tmp_path
):
    await machine.run("echo kept > note")
    small_home.cli("daemon", "stop")
    disk.fill()
    await machine.call("copy_out", source="note", destination="note")
    assert (tmp_path / "note").read_text() == "kept\n"


async def test_a_disk_too_full_for_a_copy_is_an_error_and_the_machine_runs_on(
    tools, disk, small_home
):
    machine = await tools.create(memory_mib=640, disk_gib=2)
    await machine.run(f"{COUNTER}\nhead -c 420M <(yes) > big; sync", **LONG)
    before = await count(machine, 1)
    # Too little for that file, which is also in its memory, and then less than the margin.
    for free_mib in (400, 250):
        disk.fill(leave_mib=free_mib)
        for tool, arguments in (
            ("fork_before_risky_op", {}),
            ("checkpoint", {"name": "c"}),
            ("exec", {"command": "rm big", "rollback": "always"}),
        ):
            assert (await machine.error(tool, **arguments)).startswith(TOO_FULL)
        assert small_home.stray_bundles() == set()
        if free_mib == 400:
            assert (await machine.state(), await count(machine)) == ("running", before)
    disk.free()
    await machine.call("checkpoint", name="c")
    assert await machine.run("stat -c %s big") == f"{420 * 2**20}\n"


@pytest.mark.engine(keeps_disk=False)
async def test_stopping_the_daemon_fails_if_a_machine_could_not_be_saved(machine, disk, small_home):
    await machine.run(f"{DATA} 700M > data", **LONG)
    disk.fill(leave_mib=500)
    stopped = small_home.cli("daemon", "stop", check=False)
    assert (stopped.returncode, "1 of its machines could not" in stopped.stderr) == (1, True)
    disk.free()
    small_home.cli("daemon", "start")
    small_home.cli("daemon", "stop")
    assert small_home.vmms() == []
    assert await machine.run("stat -c %s data") == f"{700 * 2**20}\n"


@pytest.mark.engine(keeps_disk=False)
async def test_a_disk_that_fills_while_a_machine_wakes_costs_none_of_its_files(
    machine, disk, small_home
):
    before = await machine.run("head -c 600M /dev/urandom > data; cksum data", **LONG)
    await machine.call("suspend_machine", hibernate=True)

    async def fill_once_it_has_begun():
        await until(lambda: any(small_home.home.bundles.glob(f"*/{LIVE_DISK}")))
        fill_with_the_reserve(disk, small_home)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(fill_once_it_has_begun)
        assert (await machine.error("exec", command="true")).startswith(TOO_FULL)
    disk.free()
    assert await machine.run("cksum data", **LONG) == before
