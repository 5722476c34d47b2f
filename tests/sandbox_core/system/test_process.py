import os
import shutil
import signal
import subprocess
from contextlib import closing

import anyio
import pytest

from sandbox_core.system.process import Process

pytestmark = pytest.mark.anyio

WAIT_S = 10


@pytest.fixture
def child(tmp_path):
    # A name that would mislead a careless reader of /proc/PID/stat.
    program = tmp_path / "a) 1 2 (b"
    program.symlink_to(shutil.which("sh"))
    with subprocess.Popen([program, "-c", "read line"], stdin=subprocess.PIPE) as child:
        yield child


@pytest.fixture
def process(child):
    with closing(Process(child.pid, os.pidfd_open(child.pid))) as process:
        yield process


def test_a_process_is_found_only_with_its_own_birth(process):
    identity = process.identity()
    with closing(Process.find(identity)) as found:
        assert (found.pid, found.alive) == (process.pid, True)

    boot, ticks = identity.split()[1].split(":")
    assert int(ticks) > 0
    assert Process.find(f"{process.pid} {boot}:{int(ticks) + 1}") is None
    assert Process.find(f"{process.pid} another-boot:{ticks}") is None
    assert Process.find(str(process.pid)) is None


@pytest.mark.parametrize("identity", ["", "pid birth", "0 birth", "-1 birth"])
def test_a_malformed_identity_finds_nothing(identity):
    assert Process.find(identity) is None


async def test_an_ended_process_is_not_found_whether_or_not_it_was_reaped(child, process):
    identity = process.identity()
    process.send(signal.SIGKILL)
    with anyio.fail_after(WAIT_S):
        await process.wait()
    assert not process.alive
    assert Process.find(identity) is None
    assert child.wait(WAIT_S) == -signal.SIGKILL
    assert Process.find(identity) is None
    process.send(signal.SIGKILL)


async def test_several_tasks_can_wait_at_once(process):
    woken = []

    async def wait():
        await process.wait()
        woken.append(process.alive)

    with anyio.fail_after(WAIT_S):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(wait)
            tasks.start_soon(wait)
            await anyio.wait_all_tasks_blocked()
            assert woken == []
            process.send(signal.SIGTERM)
    assert woken == [False, False]


def test_a_closed_hold_sends_nothing(child, process):
    process.close()
    process.send(signal.SIGKILL)
    child.communicate(b"\n", timeout=WAIT_S)
    assert child.returncode == 0
