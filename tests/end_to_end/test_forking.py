import hashlib
import time
from contextlib import suppress

import anyio
import psutil
import pytest

from tests.support.engines import ABLE, DROP_CACHES
from tests.support.homes import until
from tests.support.mcp import Machine
from tests.support.workloads import COUNTER, count

pytestmark = pytest.mark.anyio

FORK = "fork_before_risky_op"


async def fork(machine, **arguments):
    result = await machine.call(FORK, **arguments)
    assert result["parent"] == machine.name
    return [Machine(machine.tools, name) for name in result["machines"]]


@pytest.mark.lane(both_jails=True)
@pytest.mark.nested
async def test_memory_goes_on_in_parent_and_child_and_then_differs(machine):
    await machine.run(COUNTER)
    secret, _ = await count(machine, 5)
    (child,) = await fork(machine)
    assert (await count(machine, 1), await count(child, 100)) == ((secret, 6), (secret, 105))

    await machine.call("destroy_machine")
    (grandchild,) = await fork(child, name="grandchild")
    assert (await count(grandchild, 1), await count(child)) == ((secret, 106), (secret, 105))


@pytest.mark.lane
async def test_eight_forks_have_their_own_randomness_identity_and_disk(machine):
    await machine.run("echo parent > file; sync")
    if ABLE.runs_linux:  # So that a clock left alone would show.
        await machine.run("date -s 2001-01-01", user="root")
    started = time.time()
    children = await fork(machine, count=8, name="try")
    assert [child.name for child in children] == [f"try-{n}" for n in range(1, 9)]
    values = []

    async def look(each):
        files = "/proc/sys/kernel/random/uuid /proc/sys/kernel/random/boot_id /etc/machine-id"
        now, name, *own = (await each.run(f"echo $EPOCHREALTIME $HOSTNAME; cat {files}")).split()
        assert name == each.name
        assert started < float(now) < time.time() + 2
        values.extend(own)

    async with anyio.create_task_group() as tasks:
        for each in (machine, *children):
            tasks.start_soon(look, each)
    assert len(set(values)) == 27

    for each in children[:2]:
        await each.run("echo $HOSTNAME > file; sync")
    for each, expected in (
        (children[0], "try-1\n"),
        (children[1], "try-2\n"),
        (machine, "parent\n"),
    ):
        reread = f"{DROP_CACHES}; cat /home/agent/file"
        assert await each.run(reread, user="root") == expected


@pytest.mark.lane
async def test_a_running_job_goes_on_in_both_with_no_output_lost(machine):
    command = (
        "n=0; until [ -e stop ]; do echo $((n += 1)); ((n < 1500)) || read -t 0.1 <> <(:); done; :"
    )
    job = (await machine.exec(command, wait_s=0))["job"]
    (child,) = await fork(machine)
    assert [each["job"] for each in (await machine.tools.listed())[child.name]["jobs"]] == [job]
    for each in (machine, child):
        await each.run("touch stop")
        result = await each.call("read_job", job=job, wait_s=45)
        numbers = [int(line) for line in result["stdout"].split()]
        assert result["exit_code"] == 0
        assert numbers == list(range(1, len(numbers) + 1))
        assert numbers


WRITER = """
import hashlib, os
total, number = hashlib.sha256(), 0
with open("log", "wb", buffering=0) as log:
    while not os.path.exists("stop"):
        block = hashlib.shake_128(b"%d" % number).digest(512)
        log.write(block)
        total.update(block)
        with open("draft", "wb") as draft:
            draft.write(b"%d " % number + block)
        os.replace("draft", f"file-{number % 20}")
        if number % 50 == 0:
            os.fsync(log.fileno())
        print(number)
        number += 1
print(number, total.hexdigest())
"""
CHECKER = """
import glob, hashlib
for name in glob.glob("file-*"):
    number, block = open(name, "rb").read().split(b" ", 1)
    assert block == hashlib.shake_128(number).digest(512), name
print(hashlib.sha256(open("log", "rb").read()).hexdigest())
"""


async def assert_consistent(machine, job):
    await machine.run("touch stop")
    result = await machine.call("read_job", job=job, wait_s=45)
    *_, last, total, digest = result["stdout"].split()
    blocks = (hashlib.shake_128(b"%d" % n).digest(512) for n in range(int(total)))
    assert digest == hashlib.sha256(b"".join(blocks)).hexdigest()
    assert int(last) == int(total) - 1
    printed = sum(len(f"{n}\n") for n in range(int(total))) + len(f"{total} {digest}\n")
    assert result["next_stdout_offset"] == printed
    on_disk = await machine.run(
        f"{DROP_CACHES}; python3", stdin=CHECKER, user="root", cwd="/home/agent", wait_s=45
    )
    assert on_disk == f"{digest}\n"


async def fork_while_writing(machine, forks):
    job = (await machine.exec("python3", stdin=WRITER, wait_s=0))["job"]
    await machine.run("until [ -e file-19 ]; do sleep 0.1; done", wait_s=45)
    for _ in range(forks):
        (child,) = await fork(machine)
        await assert_consistent(child, job)
        await child.call("destroy_machine")
    await assert_consistent(machine, job)


@pytest.mark.lane
async def test_a_fork_of_a_guest_that_writes_without_pause_is_consistent(machine):
    await fork_while_writing(machine, 2)


@pytest.mark.slow
async def test_ten_such_forks_are_consistent_too(machine):
    await fork_while_writing(machine, 10)


@pytest.mark.slow
async def test_children_inherit_and_are_listed(tools):
    parent = await tools.create(
        name="p" * 48, lifetime_s=5000, vcpus=2, memory_mib=4100, disk_gib=1
    )
    await parent.run("cd /tmp; export A=1", shell="s")
    await parent.call("checkpoint", name="mine")
    first = await parent.call(FORK, count=2, request_id="twins")
    assert await parent.call(FORK, count=2, request_id="twins") == first
    (third,) = await fork(parent)
    listed = await tools.listed()
    assert len(listed) == 4
    for name in (*first["machines"], third.name):
        differences = {"machine": name, "parent": parent.name, "checkpoints": []}
        assert listed[name] == listed[parent.name] | differences
    assert await third.run("echo $PWD $A", shell="s") == "/tmp 1\n"
    assert await third.run("taskset -c 0 echo a; taskset -c 1 echo b") == "a\nb\n"


async def test_a_fork_that_is_refused_makes_nothing_and_changes_nothing(machine, shared_home):
    tools = machine.tools
    await machine.run(COUNTER)
    before = await count(machine, 3)
    await tools.create(name="taken-2")
    assert (await machine.error(FORK, name="taken", count=3)).startswith("already_exists")
    error = await machine.error(FORK, count=49)
    assert error.startswith("limit_reached")
    assert "limits.machines = 50" in error
    assert await tools.names() == {machine.name, "taken-2"}
    assert (await count(machine), shared_home.stray_bundles()) == (before, set())
    assert len(await fork(machine, name="free", count=3)) == 3


async def test_a_fork_that_fails_or_is_cancelled_leaves_only_the_parent_running(
    machine, shared_home
):
    await machine.run(COUNTER)
    before = await count(machine, 3)
    parent = shared_home.vmm(machine.name)

    async def kill_children(how_many):
        killed = [parent]
        for _ in range(how_many):
            new = await until(lambda: [vmm for vmm in shared_home.vmms() if vmm not in killed])
            killed.append(new[0])
            with suppress(psutil.NoSuchProcess):
                new[0].kill()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(kill_children, 1)
        (second_try,) = await fork(machine)
    assert await count(second_try) == before
    await second_try.call("destroy_machine")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(kill_children, 100)
        assert (await machine.error(FORK, count=4)).startswith("machine_failed")
        tasks.cancel_scope.cancel()
    assert (shared_home.vmms(), shared_home.stray_bundles()) == ([parent], set())

    for bundles in (1, 2, 4):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: machine.call(FORK, count=20))
            await until(lambda n=bundles: len(shared_home.stray_bundles()) >= n)
            tasks.cancel_scope.cancel()
        await until(lambda: not shared_home.stray_bundles())
        assert await count(machine) == before
    assert (shared_home.vmms(), await machine.tools.names()) == ([parent], {machine.name})
