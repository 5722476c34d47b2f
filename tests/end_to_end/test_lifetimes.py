"""Machines end when they should, and persistent ones do not."""

import os
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing
from datetime import datetime

import psutil
import pytest

from sandbox_core.daemon import warden
from tests.support import processes
from tests.support.clock import scaled
from tests.support.homes import Sandbox, until
from tests.support.leaks import Leaks
from tests.support.mcp import connect
from tests.support.workloads import COUNTER, count

pytestmark = pytest.mark.anyio

CREATE = "create_isolated_machine"
SMALL = {"memory_mib": 256, "disk_gib": 1}
PATIENT = {"wait_s": 120}


def left_s(result):
    return datetime.fromisoformat(result["expires_at"]).timestamp() - time.time()


@pytest.fixture
def may_persist(shared_home):
    shared_home.set_policy("allow_persistent = true")
    yield
    shared_home.set_policy()


async def test_results_warn_of_expiry_and_it_is_put_off_within_policy(tools, shared_home):
    machine = await tools.create(lifetime_s=300)
    assert "extend_machine" in (await machine.exec("true"))["notes"][0]
    assert "expires in" in (await tools.listed())[machine.name]["notes"][0]
    extended = await machine.call("extend_machine", lifetime_s=7200)
    assert ("notes" in extended, 7100 < left_s(extended) <= 7200) == (False, True)
    assert "notes" not in await machine.exec("true")

    shared_home.query("UPDATE machines SET lineage_created_at = lineage_created_at - 80000")
    shared_home.kill_daemon()
    assert (await tools.listed())[machine.name]["expires_at"] == extended["expires_at"]
    child = await machine.fork()
    assert "limits.max_lifetime_s" in await child.error("extend_machine", lifetime_s=7000)
    assert "SOONER" in (await child.call("extend_machine", lifetime_s=1))["notes"][-1]
    bundle = shared_home.bundle(child.name)
    await until(lambda: not bundle.exists())
    assert "expires at" in shared_home.cli("machine", "extend", machine.name, "1h").stdout


@pytest.mark.slow
async def test_with_no_daemon_a_vmm_ends_when_its_machine_expires(tools, shared_home):
    staying, expiring = await tools.create(), await tools.create()
    bundle, vmm = shared_home.bundle(expiring.name), shared_home.vmm(expiring.name)
    await expiring.call("extend_machine", lifetime_s=3)
    shared_home.kill_daemon()
    await until(lambda: not processes.is_running(vmm))
    assert (shared_home.daemon(), shared_home.vmms()) == (None, [shared_home.vmm(staying.name)])
    assert expiring.name not in await tools.names()
    assert (bundle.exists(), await staying.run("echo here")) == (False, "here\n")


@pytest.mark.slow
async def test_only_policy_allows_a_persistent_machine(tools, shared_home, may_persist):
    assert "leave out" in await tools.error(CREATE, persistent=True, lifetime_s=5)
    created = await tools.call(CREATE, persistent=True)
    assert (created["persistent"], created["expires_at"]) == (True, None)
    name = {"machine": created["machine"]}
    assert (await tools.call("extend_machine", lifetime_s=1, **name))["expires_at"] is None
    assert "never" in shared_home.cli("machine", "list").stdout
    shared_home.set_policy()
    assert "limits.allow_persistent" in await tools.error(CREATE, persistent=True)
    assert "limits.allow_persistent" in await tools.error("fork_before_risky_op", **name)


@pytest.mark.slow
@pytest.mark.lane
async def test_a_persistent_machine_outlives_its_vmm(tools, shared_home, may_persist):
    machine = await tools.create(persistent=True)
    await machine.run("echo by a command > one")
    await machine.call("write_file", path="two", text="by a write\n")
    bundle = shared_home.bundle(machine.name)
    shared_home.vmm(machine.name).kill()
    await until(lambda: shared_home.query("SELECT 1 FROM machines WHERE state = 'stopped'"))
    result = await machine.exec("cat one two", **PATIENT)
    assert result["stdout"] == "by a command\nby a write\n"
    assert "booted from its disk, since it crashed" in result["notes"][0]
    assert not bundle.exists()


def as_if_the_host_restarted(sandbox):
    """Every process is gone at once, and what is on record of any is from another boot."""
    doomed = [*sandbox.vmms(), *sandbox.daemon().children(), sandbox.daemon()]
    for process in doomed:
        process.suspend()
    for process in doomed:
        process.kill()
    psutil.wait_procs(doomed, timeout=scaled(10))
    sandbox.query("UPDATE templates SET host_boot = 'the one before'")


@pytest.mark.slow
async def test_after_a_restart_of_the_host_each_machine_says_what_it_kept(home):
    home.set_policy("allow_persistent = true")
    leaks = Leaks(home)
    async with connect(home) as tools:
        asleep, awake = [await tools.create(persistent=True, **SMALL) for _ in range(2)]
        ordinary = await tools.create(**SMALL)
        for machine in (asleep, awake):
            await machine.run(f"{COUNTER}\necho kept > file")
        before = await count(asleep, 3)
        await asleep.call("suspend_machine", hibernate=True)
        as_if_the_host_restarted(home)

        states = [await each.state() for each in (asleep, awake, ordinary)]
        assert states == ["hibernated", "stopped", "failed"]
        assert "with its processes" in (await asleep.exec("true"))["notes"][0]
        assert await count(asleep) == before
        result = await awake.exec("cat file; pgrep -c bash")
        assert "booted from its disk" in result["notes"][0]
        assert result["stdout"] == "kept\n1\n"  # The command's own, and not the counter's.
        await until(lambda: not leaks.find())

        # With no daemon, even these do not run for ever.
        home.kill_daemon()
        assert len(home.vmms()) == 2
        warden.keep_watch(home.home, 0, max_unattended_s=0)
        assert home.vmms() == []
        assert await awake.run("cat file") == "kept\n"


@pytest.mark.slow
async def test_the_reconciler_removes_what_is_ours_and_nothing_else(home, tmp_path):
    leaks = Leaks(home)
    async with connect(home) as tools:
        kept, forgotten, gutted = [await tools.create(**SMALL) for _ in range(3)]
        await kept.run(COUNTER)
        before = await count(kept, 1)

        # A copy of the home has the same records of processes, which are not its own.
        subprocess.run(["cp", "-al", home.path, home.path.with_name("copy")], check=True)
        for path in home.path.with_name("copy").glob("[ds]*"):
            path.unlink()
        shutil.copy(home.home.lock, home.path.with_name("copy"))
        for path in ("audit", "config.toml"):
            subprocess.run(["rm", "-r", home.path.with_name("copy") / path], check=True)
        copy = Sandbox(home.path.with_name("copy"))
        assert "was not running" in copy.cli("daemon", "stop").stdout
        copy.cli("daemon", "start")
        copy.cli("daemon", "stop")
        assert (list(copy.home.bundles.iterdir()), len(home.vmms())) == ([], 3)

        home.query("DELETE FROM machines WHERE name = ?", forgotten.name)
        home.kill_daemon()
        assert await tools.names() == {kept.name, gutted.name}
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
            record = (home.bundle(kept.name) / "process").read_text()
            (stray := home.home.bundles / "stray").mkdir()
            birth = record.split()[1]
            (stray / "process").write_text(f"{bystander.pid} {birth}")
            shutil.rmtree(home.bundle(gutted.name))
            await until(lambda: not stray.exists() and len(home.vmms()) == 1)
            assert bystander.poll() is None
        assert "have been removed" in await gutted.error("exec", command="true")
        await gutted.call("destroy_machine")
        assert await count(kept) == before
        await until(lambda: not leaks.find())


@pytest.mark.slow
async def test_deleting_a_home_leaves_no_vmm(home):
    async with connect(home) as tools:
        await tools.create(**SMALL)
        (vmm,), cgroups = home.vmms(), home.cgroups()
        home.kill_daemon()
    (watcher,) = await until(
        lambda: [p for p in processes.descendants() if _holds_a_pidfd(p, home)]
    )
    shutil.rmtree(home.path)
    processes.assert_gone([vmm, watcher], timeout_s=10)
    assert not any(map(os.path.exists, cgroups))


def _holds_a_pidfd(process, home):
    try:
        if process.cmdline()[3:5] != [warden.__name__, str(home.path)]:
            return False
        descriptors = f"/proc/{process.pid}/fd"
        return any("pidfd" in os.readlink(f"{descriptors}/{n}") for n in os.listdir(descriptors))
    except (OSError, psutil.Error):
        return False


@pytest.mark.slow
async def test_a_rollback_that_ends_while_the_daemon_starts_keeps_its_machine(tools, shared_home):
    machine = await tools.create()
    await machine.run("echo kept > file")
    job = (await machine.exec("sleep 2; rm file", rollback="always", wait_s=0))["job"]
    shared_home.kill_daemon()
    # Which the next daemon takes a while to get through, before it looks for stray bundles.
    ((*row,),) = shared_home.query("SELECT * FROM machines WHERE name = ?", machine.name)
    rows = [(n, "other", f"n{n}", "failed", "none", row[5], 4e9, *row[7:]) for n in range(1500)]
    with closing(sqlite3.connect(shared_home.home.store)) as db, db:
        db.executemany(f"INSERT INTO machines VALUES ({', '.join('?' * len(row))})", rows)
    try:
        assert (await machine.call("read_job", job=job))["rolled_back"]
        assert await machine.run("cat file") == "kept\n"
    finally:
        shared_home.kill_daemon()
        shared_home.query("DELETE FROM machines WHERE bundle = 'none'")
