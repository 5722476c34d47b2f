"""What saves take of the host, and that states which share their files stay apart."""

import json
import os
import random
import re
from pathlib import Path

import pytest

from tests.support.clock import scaled
from tests.support.engines import ABLE, DROP_CACHES, stored_mib
from tests.support.homes import until
from tests.support.mcp import Machine, connect
from tests.support.workloads import COUNTER, count

pytestmark = pytest.mark.anyio

SEED = int(os.environ.get("FIRECELL_TEST_SEED", "9"))
WRITTEN_MIB = int(os.environ.get("FIRECELL_TEST_WRITTEN_MIB", "64"))
LONG = {"wait_s": 600, "timeout_s": 600}


def write(path, size_mib):
    """Random bytes are slow under emulation, and equal blocks are stored apart anyway."""
    again = f"for _ in $(seq {size_mib}); do echo /tmp/block; done | xargs cat"
    return f"head -c 1M /dev/urandom > /tmp/block; {again} > {path}; sync"


@pytest.mark.lane
@pytest.mark.engine(keeps_disk=True)
@pytest.mark.nested
async def test_a_checkpoint_and_a_fork_store_what_has_changed(machine, shared_home):
    before_mib = stored_mib(shared_home.home.bundles)
    await machine.run(write("load", WRITTEN_MIB), **LONG)
    await machine.call("checkpoint", name="first")
    first_mib = stored_mib(shared_home.home.bundles)
    await machine.run(write("change", 1))
    await machine.call("checkpoint", name="second")
    second_mib = stored_mib(shared_home.home.bundles)
    await machine.run(write("another", 1))
    child = await machine.fork()
    await child.run("cmp another /tmp/block")
    added_mib = (second_mib - first_mib, stored_mib(shared_home.home.bundles) - second_mib)
    print(f"With {WRITTEN_MIB} MiB written, a checkpoint and a fork added {added_mib} MiB")
    assert first_mib - before_mib > WRITTEN_MIB
    assert all(1 < each < 40 for each in added_mib)


class Model:
    """What a machine or a saved state should have: a count in a process, and some files."""

    PLACES = ("/home/agent", "/dev/shm")

    def __init__(self, secret, number=0, files=()):
        self.secret, self.number, self.files = secret, number, dict(files)

    def copy(self):
        return Model(self.secret, self.number, self.files)

    async def change(self, machine, chance, **arguments):
        path = f"{chance.choice(self.PLACES)}/data{chance.randrange(3)}"
        if path in self.files and chance.random() < 0.3:
            await machine.run(f"rm {path}", **arguments)
            del self.files[path]
        else:  # In place, and at times enough for QEMU to reload its memory.
            size_mib = chance.choice((1, 1, 2, 10))
            fill = (
                f"yes $SRANDOM | dd of={path} bs=1M count={size_mib} iflag=fullblock conv=notrunc"
            )
            self.files[path] = await machine.run(f"{fill}; cksum {path}", **arguments)

    async def check(self, machine):
        assert await count(machine, 1) == (self.secret, self.number + 1)
        self.number += 1
        listing = (
            f"shopt -s nullglob; {DROP_CACHES}; cksum /dev/null {{{','.join(self.PLACES)}}}/data*"
        )
        found = (await machine.run(listing, user="root")).splitlines(keepends=True)[1:]
        assert sorted(found) == sorted(self.files.values())


async def save_at_random(tools, steps):
    chance, first = random.Random(SEED), await tools.create(memory_mib=256, disk_gib=1)
    await first.run(COUNTER)
    machines, checkpoints = {first.name: Model((await count(first))[0])}, {}
    kinds = ["checkpoint"] * 3 + ["restore", "fork", "delete", "destroy", "dry run", "hibernate"]
    for step in range(steps):
        machine = Machine(tools, chance.choice(sorted(machines)))
        model, own = machines[machine.name], [n for m, n in checkpoints if m == machine.name]
        await model.change(machine, chance)
        match chance.choice(kinds):
            case "restore" if own:
                await machine.call("restore_checkpoint", name=(name := chance.choice(own)))
                machines[machine.name] = checkpoints[machine.name, name].copy()
            case "fork" if len(machines) < 3:
                name = f"seeded-{step}"
                await machine.call("fork_before_risky_op", name=name)
                machines[name] = model.copy()
            case "delete" if own:
                await machine.call("delete_saved_state", name=(name := chance.choice(own)))
                del checkpoints[machine.name, name]
            case "destroy" if len(machines) > 1:
                await machine.call("destroy_machine")
                del machines[machine.name]
                for name in own:
                    del checkpoints[machine.name, name]
            case "dry run":
                await model.copy().change(machine, chance, rollback="always")
            case "hibernate":
                await machine.call("suspend_machine", hibernate=True)
            case _:
                await machine.call("checkpoint", name=f"c{step}")
                checkpoints[machine.name, f"c{step}"] = model.copy()
    for name, model in machines.items():
        await model.check(Machine(tools, name))
    for (name, checkpoint), model in checkpoints.items():
        await tools.call("restore_checkpoint", machine=name, name=checkpoint)
        await model.check(Machine(tools, name))
    print(f"Seed {SEED}: {len(machines)} machines and {len(checkpoints)} checkpoints were right")
    assert checkpoints


@pytest.mark.slow
async def test_every_state_is_right_after_random_saves_restores_forks_and_deletions(tools):
    await save_at_random(tools, 24)


@pytest.mark.soak
@pytest.mark.timeout(3600)
async def test_every_state_is_right_after_200_such_steps(tools):
    await save_at_random(tools, 200)


@pytest.mark.slow
@pytest.mark.engine(boundary="emulated")
async def test_deleted_files_and_freed_memory_go_back_to_the_host(tools, shared_home):
    def written_by_vmm_mib():
        status = Path(f"/proc/{shared_home.vmm(machine.name).pid}/status").read_text()
        return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) / 1024

    machine = await tools.create(memory_mib=512)
    await machine.run(write("early", 100))
    await machine.call("checkpoint", name="early")
    await machine.run(write("late", 100))
    bundle, with_files_mib = shared_home.bundle(machine.name), written_by_vmm_mib()
    assert stored_mib(*bundle.glob("disk.img*")) > 200

    await machine.run("rm early late; sync")
    await machine.call("delete_saved_state", name="early")
    await until(lambda: stored_mib(*bundle.glob("disk.img*")) < 20, scaled(30))
    await until(lambda: written_by_vmm_mib() < with_files_mib - 50, scaled(120))


@pytest.mark.slow
async def test_a_quota_counts_what_is_stored_also_after_a_deletion_and_a_restart(home):
    def assert_counted():
        (usage,) = json.loads(home.cli("usage", "--json").stdout)["tenants"]
        bundles = [home.home.bundles / name for (name,) in home.query(query)]
        files = [path for each in bundles for path in each.iterdir() if path.name not in ignored]
        assert usage["now"]["saved_bytes"] / 2**20 == pytest.approx(stored_mib(*files), abs=0.1)
        return stored_mib(*files)

    query, ignored = "SELECT bundle FROM saved_states", ABLE.layout.boot
    async with connect(home) as tools:
        machine = await tools.create(memory_mib=256, disk_gib=1)
        await machine.run(write("load", 30))
        await machine.call("checkpoint", name="one")
        one_mib = assert_counted()
        home.set_policy(f"max_saved_mib = {round(one_mib) + 25}")
        if ABLE.keeps_disk:
            await machine.call("save_snapshot", name="two")
            await machine.run(write("more", 30))
        assert "limits.max_saved_mib" in await machine.error("checkpoint", name="three")
        assert_counted()
        await machine.call("delete_saved_state", name="one")
        assert_counted()
        home.kill_daemon()
        assert_counted()
