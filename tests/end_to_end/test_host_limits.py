"""What one VMM may take of the host."""

import os
from pathlib import Path

import pytest

from sandbox_core.engines import cgroups
from sandbox_core.engines.bundle import Bundle
from tests.support.engines import BACKEND

pytestmark = pytest.mark.anyio


def has_cgroups(home):
    if cgroups.find(home.path, 1).controllers[:3] != ["cpu", "memory", "pids"]:
        if os.geteuid() == 0:
            pytest.skip("this host gives no cgroups")
        return False
    return True


@pytest.mark.lane
async def test_a_vmm_is_in_cgroups_of_its_own_which_go_with_it(machine, shared_home):
    paths = cgroups.of(Bundle(shared_home.bundle(machine.name)))
    if not has_cgroups(shared_home):
        assert await machine.run("echo it runs without") == "it runs without\n"
        return

    def value(*names):
        (found,) = [path / name for path in paths for name in names if (path / name).exists()]
        return found.read_text().split()

    vmm, memory_mib = (
        shared_home.vmm(machine.name),
        (await machine.tools.listed())[machine.name]["memory_mib"],
    )
    for path in paths:
        assert str(vmm.pid) in (path / "cgroup.procs").read_text().split()
    assert value("cpu.max", "cpu.cfs_quota_us")[0] == "200000"
    max_mib, max_tasks = memory_mib + 512, 256
    if BACKEND == "gvisor":
        max_mib, max_tasks = 3 * memory_mib + 512, 4 * memory_mib + 512
    assert value("memory.max", "memory.limit_in_bytes") == [str(max_mib * 2**20)]
    assert value("memory.swap.max", "memory.swappiness") == ["0"]
    assert value("pids.max") == [str(max_tasks)]
    if "io" in cgroups.find(shared_home.path, 1).controllers:
        assert str(500 * 2**20) in " ".join(value("io.max", "blkio.throttle.write_bps_device"))

    used = ("memory.current", "memory.usage_in_bytes")
    before_bytes = int(value(*used)[0])
    await machine.run("head -c 20M /dev/zero > /dev/shm/load")
    assert int(value(*used)[0]) > before_bytes + 5 * 2**20
    await machine.call("suspend_machine", hibernate=True)
    assert not any(map(Path.exists, paths))


@pytest.mark.slow
async def test_a_guest_can_use_all_its_memory_and_write_more_than_its_vmm_may_hold(tools):
    machine = await tools.create(memory_mib=256, disk_gib=2)
    load = "head -c 90M /dev/zero > /dev/shm/load; dd if=/dev/zero of=big bs=1M count=1200; sync"
    await machine.run(load, wait_s=240)
    assert await machine.run("stat -c %s big") == f"{1200 * 2**20}\n"
