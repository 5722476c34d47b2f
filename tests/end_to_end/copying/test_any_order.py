"""Edits, copies, checkpoints, restores, forks and dry runs in a seeded order, against a model.

The model knows nothing of how copies keep their records. To it a file is the set of edits that led
to it, and an edit is lost if a copy replaces a file that has it by one that does not.
"""

import itertools
import os
import random
from collections import Counter
from dataclasses import dataclass, field, replace

import pytest

from tests.support.projects import Project

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

# Each step acts on several, so one run is that many histories.
NAMES = [f"{directory}{i}" for directory in ("", "sub/") for i in range(12)]
STEPS = 75
SEEDS = range(int(os.environ.get("FIRECELL_TEST_COPY_SEEDS", "2")))


@dataclass(frozen=True)
class Version:
    text: str | None = None
    edits: frozenset = frozenset()


@dataclass
class Guest:
    project: Project
    files: dict
    own_edits: set = field(default_factory=set)
    copied_out: set = field(default_factory=set)
    checkpoints: dict = field(default_factory=dict)


class World:
    def __init__(self, project, seed):
        self.random = random.Random(seed)
        self.numbers = itertools.count()
        self.project = project
        self.host = dict.fromkeys(NAMES, Version())
        self.guests = [Guest(project, dict(self.host))]
        # Copied out, undone by a restore, and then taken off the host by another copy.
        self.withdrawn = set()
        self.seen = Counter()

    def edits(self, files):
        """A script that makes some, and the versions that it leaves."""
        script, changed = ["mkdir -p sub"], {}
        for name in self.random.sample(NAMES, 4):
            edit, old = next(self.numbers), files[name]
            text = None if old.text and self.random.random() < 0.2 else str(edit)
            script.append(f"rm {name}" if text is None else f"printf {text} >{name}")
            changed[name] = Version(text, old.edits | {edit})
        return "; ".join(script), changed

    async def edit_on_host(self, guest):
        script, changed = self.edits(self.host)
        self.project.on_host(script)
        self.host |= changed

    async def edit_in_machine(self, guest):
        script, changed = self.edits(guest.files)
        await guest.project.run(script)
        guest.own_edits |= {max(version.edits) for version in changed.values()}
        guest.files |= changed

    async def dry_run(self, guest):
        command = f"cd {self.project.name}; {self.edits(guest.files)[0]}"
        assert (await guest.project.machine.exec(command, rollback="always"))["rolled_back"]

    async def checkpoint(self, guest):
        if len(guest.checkpoints) == 2:
            del guest.checkpoints[name := next(iter(guest.checkpoints))]
            await guest.project.machine.call("delete_saved_state", name=name)
        guest.checkpoints[name := f"c{next(self.numbers)}"] = dict(guest.files)
        await guest.project.machine.call("checkpoint", name=name)

    async def restore(self, guest, name=None):
        if not guest.checkpoints:
            await self.checkpoint(guest)
        name = name or self.random.choice(list(guest.checkpoints))
        await guest.project.machine.call("restore_checkpoint", name=name)
        guest.files = dict(guest.checkpoints[name])

    async def undo_what_came_out(self, guest):
        """Chance alone seldom brings this order."""
        await self.checkpoint(guest)
        await self.edit_in_machine(guest)
        await self.copy_out(guest)
        await self.restore(guest, list(guest.checkpoints)[-1])
        await self.copy_out(guest)

    async def fork(self, guest):
        child = Project(await guest.project.machine.fork(), self.project.path)
        for other in self.guests:
            if other is not guest:
                await other.project.machine.call("destroy_machine")
        self.guests = [
            guest,
            Guest(child, dict(guest.files), {*guest.own_edits}, {*guest.copied_out}),
        ]

    async def copy_in(self, guest):
        result = await guest.project.copy_in()
        found = listed(await guest.project.run(LIST))
        self.check(result, self.host, guest.files, found, may_lose=self.withdrawn)

    async def copy_out(self, guest):
        result = await guest.project.copy_out(changed_only=True)
        found, before = listed(self.project.on_host(LIST)), dict(self.host)
        undone = guest.own_edits - {edit for each in guest.files.values() for edit in each.edits}
        self.check(result, guest.files, self.host, found, may_lose=undone | self.withdrawn)
        for name in NAMES:
            now = self.host[name]
            self.withdrawn |= before[name].edits - now.edits
            self.seen["taken back"] += bool(before[name].edits - now.edits)
            if name in result["written"]:
                guest.copied_out |= now.edits - before[name].edits
            elif now.text and (extra := now.edits - guest.files[name].edits):
                is_only_undone_work = extra <= undone & guest.copied_out
                assert not is_only_undone_work or name in result["conflicts"] + result["deleted"]

    def check(self, result, source, destination, found, may_lose):
        reported = result["conflicts"] + result["deleted"]
        assert (result["skipped"], "more_conflicts" in result) == ([], False)
        for name in NAMES:
            new, old, text = source[name], destination[name], found.get(name)
            why = (name, new, old, text, result)
            if text != old.text:
                assert text == new.text is not None, why
                assert name not in reported, why
                assert old.text is None or old.edits <= new.edits | may_lose, why
                destination[name] = new
                self.seen["written"] += 1
            elif new.text == old.text:
                assert name not in reported, why
                source[name] = destination[name] = replace(new, edits=new.edits | old.edits)
            elif name in reported:
                is_safe = old.edits <= new.edits | may_lose
                assert name in result["conflicts"] or is_safe, why
                self.seen["conflict" if name in result["conflicts"] else "deleted"] += 1
                self.seen["needless conflict"] += (
                    name in result["conflicts"] and old.edits < new.edits
                )
            else:
                assert new.text is None or new.edits <= old.edits | self.withdrawn, why

    async def step(self):
        weights = {self.edit_on_host: 3, self.edit_in_machine: 5, self.copy_in: 4, self.copy_out: 6}
        weights |= {self.checkpoint: 1.5, self.restore: 2, self.fork: 0.7, self.dry_run: 0.7}
        weights |= {self.undo_what_came_out: 1}
        (action,) = self.random.choices(list(weights), list(weights.values()))
        guest = self.random.choice(self.guests)
        print(action.__name__, guest.project.machine.name)
        self.seen[action.__name__] += 1
        await action(guest)


LIST = "grep -r . . || true"


def listed(output):
    return dict(line.removeprefix("./").split(":") for line in output.splitlines())


def texts(files):
    return {name: version.text for name, version in files.items() if version.text}


@pytest.mark.parametrize("seed", SEEDS)
async def test_no_edit_is_lost_without_a_conflict(project, seed):
    tools = project.machine.tools
    world = World(Project(await tools.create(), project.path), seed)
    try:
        for _ in range(4):
            await world.edit_on_host(None)
        await world.copy_in(world.guests[0])
        for _ in range(STEPS):
            await world.step()
        for guest in world.guests:
            assert listed(await guest.project.run(LIST)) == texts(guest.files)
        assert listed(project.on_host(LIST)) == texts(world.host)
        print(world.seen)
        assert all(world.seen[each] for each in ("written", "conflict", "deleted", "restore"))
    finally:
        for guest in world.guests:
            await guest.project.machine.call("destroy_machine")
