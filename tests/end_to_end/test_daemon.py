"""Machines outlive their clients, and their daemon."""

import signal
import sqlite3
import time
from contextlib import closing

import anyio
import pytest

from tests.support import processes
from tests.support.engines import ABLE, CRASH
from tests.support.homes import open_home, until
from tests.support.mcp import Machine, connect
from tests.support.workloads import COUNTER, count

pytestmark = pytest.mark.anyio


@pytest.mark.slow
async def test_killing_the_stdio_server_loses_no_machine(home):
    async with connect(home) as tools:
        await (await tools.create(name="kept")).run("echo still here > note")
        (server,) = processes.with_argument("mcp", home.path)
        server.send_signal(signal.SIGKILL)
        await until(lambda: not processes.is_running(server))
    async with connect(home) as tools:
        assert await tools.names() == {"kept"}
        assert await Machine(tools, "kept").run("cat note") == "still here\n"


@pytest.mark.slow
async def test_servers_that_start_together_share_one_daemon():
    everyone_has_created, seen, names = anyio.Event(), [], set()

    async def client(sandbox, name):
        async with connect(sandbox) as tools:
            names.add((await tools.create(name=name)).name)
            if len(names) == 3:
                everyone_has_created.set()
            await everyone_has_created.wait()
            seen.append(await tools.names())

    # The path is far too long for a socket's address, and awkward in any command line.
    with open_home(depth=f"{'long' * 40}/with space,comma=é") as sandbox:
        async with anyio.create_task_group() as tasks:
            for name in "abc":
                tasks.start_soon(client, sandbox, name)
        assert seen == [{"a", "b", "c"}] * 3
        assert [daemon.pid for daemon in processes.with_argument("sandbox_core", sandbox.path)] == [
            sandbox.status()["pid"]
        ]


@pytest.mark.lane
async def test_processes_survive_a_daemon_that_is_killed_or_stopped(tools, shared_home):
    machine = await tools.create()
    await machine.run(COUNTER)
    value = await count(machine, 1)
    vmm = shared_home.vmm(machine.name)

    shared_home.kill_daemon()
    assert await count(machine) == value
    assert shared_home.vmm(machine.name) == vmm

    shared_home.cli("daemon", "stop")
    assert shared_home.vmms() == []
    assert await machine.state() == "hibernated"
    before = time.time()
    assert await count(machine) == value
    assert before <= float(await machine.run("echo $EPOCHREALTIME")) <= time.time() + 1
    assert await machine.state() == "running"
    assert shared_home.stray_bundles() == set()


@pytest.mark.slow
async def test_the_pool_hands_out_unused_machines_and_goes_with_the_daemon(home):
    home.configure(pool_size=2)
    async with connect(home) as tools:
        first = await tools.create()
        await first.run("touch used")
        await until(lambda: home.status()["pooled"] == 2)
        pooled = home.stray_bundles()
        await first.call("destroy_machine")

        before = time.time()
        second = await tools.create(name="second")
        assert home.bundle("second").name in pooled
        name, now = (await second.run("ls; echo $HOSTNAME $EPOCHREALTIME")).split()
        assert name == "second"
        assert before <= float(now) <= time.time() + 1

        await until(lambda: home.status()["pooled"] == 2)
        for name in home.stray_bundles():
            processes.vmms(home.home.bundles / name)[0].kill()
        assert await (await tools.create()).run("echo works") == "works\n"

        # The pool is then nobody's.
        await until(lambda: home.status()["pooled"] == 2)
        home.kill_daemon()
        await until(lambda: len(home.vmms()) == 2)
        assert len(await tools.names()) == len(home.vmms()) == 2
        await tools.create()
    home.cli("daemon", "stop")
    assert (home.vmms(), home.stray_bundles()) == ([], set())


async def test_an_expired_machine_is_destroyed(tools, shared_home):
    staying, expiring = await tools.create(), await tools.create(lifetime_s=2)
    bundle = shared_home.bundle(expiring.name)
    await until(lambda: not bundle.exists())
    assert "expired" in await expiring.error("exec", command="true")
    assert await staying.run("echo here") == "here\n"


async def test_a_machine_that_crashes_is_listed_as_failed(machine, shared_home):
    console = "dmesg -D; cat > /dev/console" if ABLE.runs_linux else "cat 1<> /proc/1/fd/2"
    command = f"echo obey me | ({console}); sleep 1; {CRASH}"
    error = await machine.error("exec", command=command, user="root")
    assert error.startswith("machine_failed")
    assert "obey me" in shared_home.home.log.read_text()
    assert "obey" not in error + str(await machine.tools.listed())
    assert await machine.state() == "failed"
    assert (await machine.error("exec", command="true")).startswith("machine_failed")


async def test_a_call_that_loses_its_daemon_says_so(machine, shared_home):
    async def kill_when_running():
        with anyio.fail_after(30):
            while not (await machine.tools.listed())[machine.name]["jobs"]:
                pass
        shared_home.kill_daemon()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(kill_when_running)
        error = await machine.error("exec", command="sleep 300")
    assert error.startswith("not_ready: The daemon stopped during this call")
    assert await machine.run("echo back") == "back\n"


async def test_a_job_that_has_just_started_is_hibernated_too(machine, shared_home):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: machine.error("exec", command="sleep 300"))
        with anyio.fail_after(30):
            while not (await machine.tools.listed())[machine.name]["jobs"]:
                pass
        await anyio.to_thread.run_sync(shared_home.cli, "daemon", "stop")
    assert shared_home.vmms() == []
    assert await machine.state() == "hibernated"


def test_start_status_and_stop(home):
    assert home.cli("daemon", "status", check=False).returncode == 3
    assert home.status() == {"running": False, "pid": None, "home": str(home.path)}
    home.cli("daemon", "start")
    assert home.status()["pid"] == home.daemon().pid
    assert home.home.socket.stat().st_mode & 0o077 == 0
    assert "has stopped" in home.cli("daemon", "stop").stdout
    assert "was not running" in home.cli("daemon", "stop").stdout


def test_a_daemon_that_cannot_start_says_why(home):
    home.configure(more="pool_sise = 1")
    assert "pool_size" in home.cli("daemon", "start", check=False).stderr

    home.configure()
    with closing(sqlite3.connect(home.home.store)) as db:
        db.execute("PRAGMA user_version = 9999")
    before = home.home.store.read_bytes()
    assert "newer firecell" in home.cli("daemon", "start", check=False).stderr
    assert home.home.store.read_bytes() == before
