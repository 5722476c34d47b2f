"""What gVisor lacks: how firecell makes up for it, and what goes to QEMU instead."""

import pytest

from sandbox_core.guest.agent.protocol import GVISOR_FILES_PER_MIB
from tests.support.mcp import Machine, connect

pytestmark = [pytest.mark.anyio, pytest.mark.engine(boundary="gvisor")]

CREATE = "create_isolated_machine"
SMALL = {"memory_mib": 256}
HOG = "x = []\nwhile True: x.append(b'x' * 2**20)"


@pytest.mark.lane
@pytest.mark.slow
async def test_a_guest_has_its_own_size_and_its_files_take_none_of_its_memory(tools):
    machine = await tools.create(disk_gib=1, **SMALL)
    await machine.run("head -c 600M <(yes) > big")
    _, total_mib, used_mib, *_ = (await machine.run("free -m | grep Mem:")).split()
    assert (int(total_mib), int(used_mib) < 64) == (256, True)


@pytest.mark.lane
async def test_only_the_process_that_takes_the_memory_is_killed(tools):
    machine = await tools.create(**SMALL)
    await machine.run("sleep 300 >/dev/null 2>&1 &")
    assert await machine.run("python3 -c \"print(len(b'x' * 150 * 2**20))\"") == f"{150 * 2**20}\n"
    result = await machine.exec('python3 -c "$HOG"; echo ended $?', env={"HOG": HOG})
    assert (result["stdout"], "out of memory" in result["notes"][0]) == ("ended 137\n", True)
    assert await machine.run("pgrep -c sleep") == "1\n"


async def test_a_parallel_runaway_costs_only_its_own_processes(tools):
    machine = await tools.create(**SMALL)
    await machine.run("echo kept > file")
    hogs = 'for n in {1..32}; do python3 -c "$HOG" & done; wait; cat file'
    result = await machine.exec(hogs, env={"HOG": HOG}, wait_s=120)
    assert (result["stdout"], "out of memory" in result["notes"][0]) == ("kept\n", True)


@pytest.mark.lane
@pytest.mark.slow
async def test_a_guest_whose_root_gets_round_the_agent_loses_its_processes_only(tools):
    machine, other = await tools.create(**SMALL), await tools.create(**SMALL)
    await machine.run("echo kept > file")
    stop_the_agent = "import ctypes, time; ctypes.CDLL(None).ptrace(16, 1, 0, 0)"
    # Past its size and the slack, and within what its cgroup allows, if it has one.
    script = f"{stop_the_agent}\nx = b'x' * 900 * 2**20\ntime.sleep(300)"
    assert (await machine.exec("python3", stdin=script, user="root"))["status"] == "lost"
    result = await machine.exec("cat file")
    assert result["stdout"] == "kept\n"
    assert "it took more memory than its size allows" in result["notes"][0]
    assert await other.run("echo fine") == "fine\n"


@pytest.mark.slow
async def test_endless_files_end_the_job_and_the_machine_can_still_be_saved(tools):
    machine = await tools.create(**SMALL)
    make = "import itertools, os\nfor n in itertools.count(): os.mknod(f'.cache/{n}')"
    result = await machine.exec("mkdir -p .cache; python3", stdin=make, wait_s=120)
    assert (result["status"], "too many files" in result["notes"][0]) == ("killed", True)
    child = await machine.fork()
    assert int(await child.run("ls -U .cache | wc -l")) > 0.99 * 256 * GVISOR_FILES_PER_MIB
    assert "notes" not in await child.exec("rm -r .cache", wait_s=120)
    assert await child.run("ls -d .cache 2>&1; touch new") != ".cache\n"


@pytest.mark.slow
async def test_what_gvisor_cannot_honour_is_emulated_if_policy_allows(home):
    home.set_policy("allow_persistent = true")
    async with connect(home) as tools:
        fast = await tools.call(CREATE, name="fast", **SMALL)
        assert (fast["boundary"], "notes" in fast) == ("gvisor", False)
        kept = await tools.call(CREATE, name="kept", persistent=True, **SMALL)
        assert (kept["boundary"], kept["backend"]) == ("emulated", "qemu")
        assert "would not survive a crash" in kept["notes"][0]
        for name in ("fast", "kept"):
            await Machine(tools, name).call("save_snapshot", name=name)
        assert "Leave `persistent` out" in await tools.error(
            CREATE, from_snapshot="fast", persistent=True
        )
        assert (await tools.call(CREATE, from_snapshot="kept"))["boundary"] == "emulated"

        home.set_policy("allow_persistent = true\nallow_emulated = false\nallow_gvisor = true")
        assert (await tools.call(CREATE, **SMALL))["boundary"] == "gvisor"
        for wanted, reason in (({"persistent": True}, "a crash"), ({"image": "full"}, "systemd")):
            error = await tools.error(CREATE, **wanted)
            assert (reason in error, "limits.allow_emulated = false" in error) == (True, True)

        home.set_policy("allow_gvisor = false")
        slow = await tools.call(CREATE, **SMALL)
        assert (slow["boundary"], "allow_gvisor" in slow["notes"][0]) == ("emulated", True)
        assert "limits.allow_gvisor" in await Machine(tools, "fast").error("exec", command="true")
        assert "limits.allow_gvisor" in await tools.error(CREATE, from_snapshot="fast")


async def test_only_root_can_reboot(machine):
    assert "not permitted" in (await machine.exec("reboot"))["stderr"]
    assert (await machine.exec("reboot", user="root"))["status"] == "lost"


async def test_a_jobs_timeout_does_not_run_while_its_machine_is_saved(machine):
    await machine.run("mkfifo go")
    job = (await machine.exec("read < go; echo done", timeout_s=4, wait_s=0))["job"]
    await machine.call("checkpoint", name="c")
    assert (await machine.call("read_job", job=job, wait_s=30))["status"] == "timed_out"
    await machine.call("restore_checkpoint", name="c")
    await machine.run("echo > go", timeout_s=10)
