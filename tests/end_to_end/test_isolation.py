import secrets
import socket

import pytest

from sandbox_core.guest.agent.protocol import HOST_ADDRESS
from tests.support.engines import ABLE, MEMORY, read_saved
from tests.support.mcp import connect

pytestmark = pytest.mark.anyio


async def test_two_machines_share_no_file_process_or_random_bytes(tools):
    one, two = await tools.create(), await tools.create()
    await one.run("touch ~/mine /tmp/mine /dev/shm/mine; sleep 987 >/dev/null 2>&1 &")
    look = "ls ~/mine /tmp/mine /dev/shm/mine 2>/dev/null | wc -l; pgrep -c -x sleep; true"
    assert await one.run(look) == "3\n1\n"
    assert await two.run(look) == "0\n0\n"
    random = "od -An -N16 -tx1 /dev/urandom; echo $RANDOM$SRANDOM; cat /etc/machine-id"
    lines = (await one.run(random) + await two.run(random)).splitlines()
    assert len(set(lines)) == 6


@pytest.mark.slow
async def test_nothing_of_the_host_is_in_a_guests_memory_or_disks(home):
    secret = secrets.token_hex(16)
    home.environment["A_HOST_SECRET"] = secret
    (home.path / secret).write_text(secret)
    async with connect(home) as tools:
        machine = await tools.create(memory_mib=256)
        planted = secrets.token_hex(16)
        await machine.run(f"echo {planted} > /run/planted", user="root")
        assert socket.gethostname() not in (await machine.run("cat /etc/host{name,s}")).split()
        assert await machine.run("cat /etc/resolv.conf") == f"nameserver {HOST_ADDRESS}\n"
    home.cli("daemon", "stop")
    bundle = home.bundle(machine.name)
    for name in (MEMORY, *ABLE.layout.boot):
        content = read_saved(bundle / name)
        assert secret.encode() not in content
        assert str(home.path).encode() not in content
        assert (planted.encode() in content) == (name == MEMORY)


@pytest.mark.slow
async def test_a_machine_that_deletes_everything_harms_no_other(tools):
    doomed, other = await tools.create(), await tools.create()
    await other.run("echo safe > ~/file")
    result = await doomed.exec("rm -rf /* 2>/dev/null; echo /usr*", user="root", wait_s=240)
    assert result["stdout"] == "/usr*\n"

    # The agent is still there to say why nothing runs.
    error = await doomed.error("exec", command="true", cwd="/")
    assert error.startswith("machine_failed: The machine cannot start bash")
    assert await doomed.state() == "running"
    await doomed.call("destroy_machine")
    assert await other.run("cat ~/file") == "safe\n"
    assert await (await tools.create()).run("ls /usr/bin/git") == "/usr/bin/git\n"


async def test_root_cannot_kill_the_agent(machine):
    await machine.exec("kill -9 1; kill -STOP 1; kill -INT 1; kill -9 -1", user="root")
    assert await machine.run("echo alive") == "alive\n"


async def test_the_user_has_no_part_of_roots_power(machine):
    status = await machine.run("grep -E '^(Uid|Gid|Groups|CapPrm|CapEff)' /proc/self/status")
    assert status.split() == [
        *("Uid:", *["1000"] * 4, "Gid:", *["1000"] * 4, "Groups:"),
        *("CapPrm:", "0" * 16, "CapEff:", "0" * 16),
    ]
    assert await machine.run("ls /proc/$$/fd; true") == "0\n1\n2\n"
    assert "Permission denied" in await machine.error("exec", command="true", cwd="/root")
    assert await machine.run("pwd", cwd="/root", user="root") == "/root\n"


@pytest.mark.engine(boundary="emulated")
async def test_an_emulated_kernel_shuns_cmpxchg16b_and_programs_still_have_it(machine):
    await machine.run("grep -qw sse2 /proc/cpuinfo && ! grep -qw cx16 /proc/cpuinfo")
    assert "x86-64-v2 (supported" in await machine.run("/lib64/ld-linux-x86-64.so.2 --help")
