"""A machine's disk: how large it can be, and that it outlasts a reboot."""

import pytest

from tests.support.engines import DROP_CACHES, LIVE_DISK, files_of, stored_mib

pytestmark = pytest.mark.anyio

ROOT = {"user": "root", "wait_s": 120}


@pytest.mark.lane
async def test_a_reboot_keeps_the_disk_and_is_not_run_again(machine):
    other = (await machine.exec("sleep 300", wait_s=0))["job"]
    result = await machine.exec("echo once >> /count; touch /dev/shm/gone; reboot", **ROOT)
    assert (result["status"], "restarted" in str(result["notes"])) == ("lost", True)
    after = await machine.exec("cat /count; ls /dev/shm; hostname", **ROOT)
    assert after["stdout"] == f"once\n{machine.name}\n"
    # It goes with whichever result comes first after the boot.
    assert "since it was rebooted" in str(result["notes"] + after.get("notes", []))
    assert (await machine.call("read_job", job=other))["status"] == "lost"


@pytest.mark.slow
async def test_a_reboot_is_known_after_a_flood_and_a_new_daemon_and_a_loop_waits(
    machine, shared_home
):
    await machine.run("echo kept > file")
    shared_home.kill_daemon()
    await machine.exec("seq 20000 > /dev/console; sleep 3; reboot", **ROOT)
    await machine.exec("reboot", **ROOT)
    assert await machine.state() == "stopped"
    shared_home.cli("daemon", "stop")
    changed = (await machine.call("diff_machine"))["files"]
    assert changed["added"] == ["/home/agent/file"]
    assert set(changed["modified"]) <= {"/var/log/wtmp"}  # Which `reboot` writes to.
    assert await (await machine.fork()).run("cat file") == "kept\n"


@pytest.mark.slow
async def test_a_disk_of_100_gib_takes_only_what_is_written(tools, shared_home):
    machine = await tools.create(disk_gib=100, memory_mib=256)
    assert int(await machine.run("df -BG --output=avail / | tr -dc 0-9")) >= 95
    # Reserving blocks writes none, so what follows lands near the end of the disk.
    await machine.run("fallocate -l 95G filler && seq 1000000 > far && sync")
    child = await machine.fork()
    drop = f"{DROP_CACHES}; tail -n1 /home/agent/far"
    assert await child.run(drop, **ROOT) == "1000000\n"
    for each in (machine, child):
        found = files_of(shared_home.bundle(each.name) / LIVE_DISK)
        assert max(path.stat().st_size for path in found) > 95 * 2**30
        assert stored_mib(*found) < 64
