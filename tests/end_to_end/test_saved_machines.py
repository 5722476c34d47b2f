"""Suspending, snapshots, and what saved states cost the host."""

import json
import os
import shutil
import time

import anyio
import pytest

from sandbox_core.system.files import create_sparse
from tests.support.clock import let_time_pass, scaled
from tests.support.engines import ABLE, MEMORY, files_of, stored_mib
from tests.support.homes import pretend_an_upgrade, until
from tests.support.mcp import connect
from tests.support.workloads import COUNTER, count

pytestmark = pytest.mark.anyio

CREATE = "create_isolated_machine"
SMALL = {"memory_mib": 256, "disk_gib": 1}


@pytest.mark.lane
@pytest.mark.parametrize(("hibernate", "state"), [(False, "paused"), (True, "hibernated")])
@pytest.mark.nested
async def test_any_use_wakes_a_suspended_machine(machine, shared_home, hibernate, state):
    await machine.run(f"{COUNTER}\nmkfifo go")
    before = await count(machine, 7)
    job = (await machine.exec("read <go; echo woken", wait_s=0))["job"]
    for _ in range(2):
        assert (await machine.call("suspend_machine", hibernate=hibernate))["state"] == state
    await let_time_pass(3)  # For its clock to fall behind, and for a job to wake it wrongly.
    assert await machine.state() == state
    assert len(shared_home.vmms()) == (0 if hibernate else 1)

    started = time.time()
    assert started - 1 < float(await machine.run("echo $EPOCHREALTIME; echo >go")) < time.time() + 1
    assert (await machine.state(), await count(machine)) == ("running", before)
    assert (await machine.call("read_job", job=job))["stdout"] == "woken\n"


@pytest.mark.lane
async def test_a_jobs_timeout_stands_still_in_a_pause(machine):
    timeout_s = scaled(2)
    job = (await machine.exec("sleep 300", timeout_s=timeout_s, wait_s=0))["job"]
    await machine.call("suspend_machine")
    await let_time_pass(timeout_s + 0.5)
    assert (await machine.call("read_job", job=job, wait_s=0.2))["status"] == "running"
    assert (await machine.call("read_job", job=job))["status"] == "timed_out"


@pytest.mark.slow
async def test_a_paused_machine_stands_still_across_daemons(machine, shared_home):
    await machine.run("(while :; do echo >> ticks; sleep 0.1; done) &")
    await machine.call("suspend_machine")
    vmm = shared_home.vmm(machine.name)
    used_s = sum(vmm.cpu_times()[:2])
    shared_home.kill_daemon()
    assert await machine.state() == "paused"
    await anyio.sleep(1)
    assert sum(vmm.cpu_times()[:2]) - used_s < 0.05
    shared_home.cli("daemon", "stop")
    assert (await machine.state(), shared_home.vmms()) == ("hibernated", [])
    await machine.run("rm ticks; until [ -e ticks ]; do :; done")


@pytest.mark.slow
async def test_only_an_idle_machine_hibernates_by_itself(home):
    async with connect(home) as tools:
        with_child, with_job, idle = [await tools.create(**SMALL) for _ in range(3)]
        await with_child.run("sleep 300 &")
        await with_job.exec("read <> <(:)", wait_s=0)
        await idle.call("write_file", path="/dev/shm/note", text="in memory")
        home.set_policy("idle_hibernate_s = 1")
        await until(lambda: len(home.vmms()) == 2)
        assert await idle.run("cat /dev/shm/note") == "in memory"
        await until(lambda: len(home.vmms()) == 2)
        states = [await each.state() for each in (with_child, with_job, idle)]
        assert states == ["running", "running", "hibernated"]


@pytest.mark.lane(both_jails=True)
async def test_a_snapshot_starts_machines_and_outlives_its_own(machine):
    tools = machine.tools
    await machine.run(f"{COUNTER}\necho toolchain > file")
    secret, _ = await count(machine, 2)
    assert await machine.call("save_snapshot", name="ready") == {"name": "ready"}
    await machine.call("destroy_machine")
    assert (await tools.call("list_machines"))["snapshots"] == ["ready"]

    one, two = [await tools.create(from_snapshot="ready") for _ in range(2)]
    await tools.call("delete_saved_state", name="ready")
    assert (await count(one, 1), await count(two, 5)) == ((secret, 3), (secret, 7))
    assert await two.run("cat file /etc/hostname") == f"toolchain\n{two.name}\n"
    assert (await tools.error(CREATE, from_snapshot="ready")).startswith("not_found")


async def test_snapshots_on_the_command_line_and_between_tenants(machine, shared_home):
    await machine.call("save_snapshot", name="mine")
    assert (await machine.error("save_snapshot", name="mine")).startswith("already_exists")
    assert "Leave `vcpus` out" in await machine.tools.error(CREATE, from_snapshot="mine", vcpus=2)
    async with connect(shared_home, "--tenant", "other") as other:
        assert (await other.error(CREATE, from_snapshot="mine")).startswith("not_found")
        assert (await other.error("delete_saved_state", name="mine")).startswith("not_found")

    (listed,) = json.loads(shared_home.cli("snapshot", "list", "--json").stdout)["snapshots"]
    assert (listed["name"], listed["memory_mib"]) == ("mine", 1024)
    assert "mine" in shared_home.cli("snapshot", "list").stdout
    shared_home.cli("snapshot", "remove", "mine")
    assert "no snapshot `mine`" in shared_home.cli("snapshot", "remove", "mine", check=False).stderr


@pytest.mark.lane
@pytest.mark.slow
async def test_a_machine_whose_memory_cannot_be_loaded_boots_from_its_disk(machine, shared_home):
    job = (await machine.exec("sleep 300", wait_s=0))["job"]
    await machine.run("echo never synced > file")
    await machine.call("suspend_machine", hibernate=True)
    pretend_an_upgrade(shared_home.bundle(machine.name))

    result = await machine.exec("cat file /etc/hostname; pgrep -c sleep")
    assert result["stdout"] == f"never synced\n{machine.name}\n0\n"
    assert "processes were lost" in result["notes"][0]
    assert "notes" not in await machine.exec("true")
    assert (await machine.call("read_job", job=job))["status"] == "lost"
    assert (await machine.call("diff_machine"))["files"]["added"] == ["/home/agent/file"]


def home_mib(sandbox):
    return stored_mib(*(path for path in sandbox.path.iterdir() if "daemon.log" not in path.name))


@pytest.mark.slow
async def test_saved_states_are_limited_need_no_cache_and_leave_nothing(home):
    cache = home.path.parent / "cache"
    shutil.copytree(
        os.environ["FIRECELL_CACHE"],
        cache,
        copy_function=os.symlink,
        ignore=shutil.ignore_patterns(".*"),
    )
    home.environment["FIRECELL_CACHE"] = str(cache)
    async with connect(home) as tools:
        await (await tools.create(**SMALL)).call("destroy_machine")
        home.cli("daemon", "stop")
        before_mib = home_mib(home)

        machine = await tools.create(**SMALL)
        await machine.run("head -c 20M /dev/urandom > big; seq 500000")
        home.set_policy("max_saved_states = 2")
        await machine.call("checkpoint", name="c")
        await machine.call("save_snapshot", name="s")
        assert "limits.max_saved_states = 2" in await machine.error("checkpoint", name="d")
        home.set_policy("max_saved_mib = 60")
        assert "limits.max_saved_mib = 60" in await machine.error("save_snapshot", name="t")
        await machine.call("fork_before_risky_op", count=2)
        await machine.call("suspend_machine", hibernate=True)

        shutil.rmtree(cache)
        await machine.call("restore_checkpoint", name="c")
        assert await (await tools.create(from_snapshot="s")).run("stat -c %s big") == "20971520\n"

        assert home_mib(home) > before_mib + 40
        for name in await tools.names():
            await tools.call("destroy_machine", machine=name)
        await tools.call("delete_saved_state", name="s")
    home.cli("daemon", "stop")
    assert abs(home_mib(home) - before_mib) < 1 / 16


@pytest.mark.slow
async def test_a_machine_that_crashes_as_it_wakes_boots_from_its_disk(machine, shared_home):
    await machine.run("echo kept > file")
    await machine.call("suspend_machine", hibernate=True)
    memory = shared_home.bundle(machine.name) / MEMORY
    size_bytes = max(path.stat().st_size for path in files_of(memory))
    for path in files_of(memory):
        path.unlink()
    create_sparse(memory, size_bytes)
    memory.chmod(0o444)
    if ABLE.runs_linux:
        assert "boots it from its disk" in await machine.error("exec", command="true")
    else:  # gVisor's restore itself fails.
        assert "processes were lost" in (await machine.exec("true"))["notes"][0]
    assert await machine.run("cat file") == "kept\n"
