"""Random calls, with a SIGKILL or a full disk in the middle of some, against a model.

A machine's state is the set of its files. A call that was answered has happened. One that was not
may have happened whole, or not at all, and the next look settles which.
"""

import itertools
import os
import random
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field
from signal import SIGKILL

import anyio
from mcp import MCPError

from sandbox_core.system.process import Process
from tests.support import processes
from tests.support.leaks import Leaks
from tests.support.mcp import Machine, connect
from tests.support.world import API

POOL_SIZE = 1
VICTIMS = ("daemon", "front", "vmm")
_MAX_MACHINES = 4
_MAX_CHECKPOINTS = 2
_SMALL = {"memory_mib": 256, "disk_gib": 1, "egress": [API]}
_MAX_FULL_S = 3
_WAIT = {"wait_s": 200}


@dataclass
class Model:
    persistent: bool
    # Each that its files may be.
    states: set[frozenset[str]]
    checkpoints: dict[str, frozenset[str]] = field(default_factory=dict)
    # The output of each job whose result has been given.
    outputs: dict[str, str] = field(default_factory=dict)
    # What an unanswered call may have made or removed: the machine itself (None), or a checkpoint.
    in_doubt: set[str | None] = field(default_factory=set)

    @property
    def files(self):
        (files,) = self.states
        return files


class Crashing:
    def __init__(self, world, seed, disk):
        """`disk` is the one that the home is on, if it may be filled."""
        self._disk = disk
        self._world = world
        self._sandbox = world.sandbox
        self._random = random.Random(seed)
        self._names = (f"n{number}" for number in itertools.count())
        self._models: dict[str, Model] = {}
        self._usual_s: dict[str, float] = {}
        self._leaks = Leaks(world.sandbox)
        self._killed_bundle = None
        self._tools = None
        self.kills = Counter()
        self.fills = self.unanswered = 0
        # What the journal of leases held whenever the daemon had just been killed.
        self.journalled = ""

    async def run(self, kills):
        self._set_up()
        while self.kills.total() < kills:
            await self._with_one_front(kills)
        async with connect(self._sandbox) as self._tools:
            await self._check()
            for name, model in self._models.items():
                for checkpoint in model.checkpoints:
                    assert await self._restore(name, checkpoint)
                    await self._check()
            for name in list(self._models):
                assert await self._destroy(name)
            await self._check()

    def _set_up(self):
        secret = self._sandbox.path.parent / "client-secret"
        secret.write_text("the-clients-own-secret")
        self._sandbox.configure(pool_size=POOL_SIZE)
        self._world.set_policy(
            limits="allow_persistent = true",
            more='[credentials.api]\nprovider = "oauth2"\nclient_id = "c"\n'
            f"client_secret = {{ from_file = '{secret}' }}\n"
            'token_url = "http://127.0.0.1/oauth/token"\n'
            'revocation_url = "http://127.0.0.1/oauth/revoke"\n'
            f'env = "TOKEN"\nhosts = ["{API}"]\n',
        )

    async def _with_one_front(self, kills):
        async with connect(self._sandbox) as self._tools:
            await self._check()
            while self.kills.total() < kills:
                for _ in range(self._random.randint(1, 2)):
                    await self._calm_step()
                if await self._crash_step() == "front":
                    return
                await self._check()
                if self._disk is not None and self._random.random() < 0.4:
                    await self._full_step()
                    await self._check()

    async def _calm_step(self):
        action, *arguments = self._choose()
        started = anyio.current_time()
        assert await action(*arguments), f"{action.__name__} failed, and nothing was killed"
        elapsed_s = anyio.current_time() - started
        self._usual_s[action.__name__] = min(elapsed_s, self._usual_s.get(action.__name__, 2))

    def _some_time_into(self, action):
        return self._random.uniform(0, 1.1) * self._usual_s.get(action.__name__, 0.3)

    async def _full_step(self):
        action, *arguments = self._choose()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._fill_and_free, action)
            self.unanswered += not await action(*arguments)

    async def _fill_and_free(self, action):
        delay_s, full_s = self._some_time_into(action) / 2, self._random.uniform(0, _MAX_FULL_S)
        # Again and again, it takes what the daemon gives up of its reserve.
        leave_mib, times = self._random.choice([(0, 1), (0, 20), (0, 20), (100, 1)])
        print(
            f"fill the disk {delay_s:.3f} s into {action.__name__}, for {full_s:.3f} s", flush=True
        )
        await anyio.sleep(delay_s)
        self.fills += 1
        try:
            for _ in range(times):
                self._disk.fill(leave_mib)
                await anyio.sleep(full_s / times)
        finally:
            self._disk.free()

    async def _crash_step(self):
        action, *arguments = self._choose()
        victim = VICTIMS[self.kills.total() % len(VICTIMS)]
        delay_s = self._some_time_into(action)
        print(f"kill the {victim} {delay_s:.3f} s into {action.__name__}{arguments}", flush=True)

        async def kill():
            await anyio.sleep(delay_s)
            if (process := self._find(victim, arguments)) is not None:
                with (
                    suppress(ProcessLookupError),
                    closing(Process(process.pid, os.pidfd_open(process.pid))) as held,
                ):
                    held.send(SIGKILL)
                    with anyio.fail_after(30, shield=True):
                        await held.wait()
                    if victim == "daemon":
                        leases = self._sandbox.home.leases.glob("*.json")
                        self.journalled += "".join(path.read_text() for path in leases)
                    self.kills[victim, action.__name__.strip("_")] += 1

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(kill)
            if self._disk is not None and self._random.random() < 0.4:
                tasks.start_soon(self._fill_and_free, action)
            self.unanswered += not await action(*arguments)
        return victim

    def _find(self, victim, arguments):
        if victim == "daemon":
            return self._sandbox.daemon()
        if victim == "front":
            return next(iter(processes.with_argument("mcp", self._sandbox.path)), None)
        # Most often that of the machine in question, or one that is just starting.
        bundles = sorted(self._sandbox.home.bundles.iterdir())
        own = self._sandbox.query(
            "SELECT bundle FROM machines WHERE name = ?", *arguments[:1] or [""]
        )
        likely = self._sandbox.stray_bundles() | {name for (name,) in own}
        self._random.shuffle(bundles)
        if self._random.random() < 0.8:
            bundles.sort(key=lambda bundle: bundle.name not in likely)
        for bundle in bundles:
            for vmm in processes.vmms(bundle):
                self._killed_bundle = bundle.name
                return vmm
        return None

    def _choose(self):
        if not self._models:
            return (self._create,)
        name = self._random.choice(sorted(self._models))
        saved = sorted(self._models[name].checkpoints)
        choices = [(each, name) for each in (self._write, self._exec, self._dry_run, self._suspend)]
        if len(self._models) < _MAX_MACHINES:
            choices += [(self._create,), (self._fork, name)] * 2
        if len(self._models) > 1:
            choices += [(self._destroy, name)] * 2
        if len(saved) < _MAX_CHECKPOINTS:
            choices += [(self._checkpoint, name)] * 2
        if saved:
            checkpoint = self._random.choice(saved)
            choices += [(self._restore, name, checkpoint)] * 3 + [(self._forget, name, checkpoint)]
        return self._random.choice(choices)

    async def _ask(self, tool, /, **arguments):
        """None unless it succeeded."""
        try:
            result = await self._tools.client.call_tool(tool, arguments)
        except (MCPError, anyio.ClosedResourceError, anyio.BrokenResourceError) as error:
            print(f"  {tool}: {error!r}")
            return None
        if result.is_error:
            print(f"  {tool}: {result.content[0].text}")
            assert "fault of its own" not in result.content[0].text
        return result.structured_content

    def _made(self, name, model, answer):
        self._models[name] = model
        if not answer:
            model.in_doubt.add(None)
        return bool(answer)

    async def _create(self):
        name, persistent = next(self._names), self._random.random() < 0.4
        answer = await self._ask(
            "create_isolated_machine", name=name, persistent=persistent, **_SMALL
        )
        return self._made(name, Model(persistent, {frozenset()}), answer)

    async def _fork(self, parent):
        name, model = next(self._names), self._models[parent]
        answer = await self._ask("fork_before_risky_op", machine=parent, name=name)
        return self._made(name, Model(model.persistent, {model.files}), answer)

    def _changed(self, name, files, answered):
        model = self._models[name]
        model.states = {files} if answered else {files, model.files}
        return bool(answered)

    async def _write(self, name):
        file = next(self._names)
        answer = await self._ask("write_file", machine=name, path=f"{file}.txt", text=f"{file}\n")
        return self._changed(name, self._models[name].files | {file}, answer)

    async def _exec(self, name):
        file = next(self._names)
        command = f"sleep 0.2; echo {file} > draft && sync draft && mv draft {file}.txt"
        command += f" && echo {file}"
        answer = await self._ask(
            "exec", machine=name, command=command, credentials=["api"], **_WAIT
        )
        if done := answer and answer["exit_code"] == 0:
            self._models[name].outputs[answer["job"]] = f"{file}\n"
        return self._changed(name, self._models[name].files | {file}, done)

    async def _dry_run(self, name):
        file = next(self._names)
        command = f"echo {file} > draft && sync draft && mv draft {file}.txt"
        answer = await self._ask("exec", machine=name, command=command, rollback="always", **_WAIT)
        assert not answer or answer["rolled_back"], answer
        return bool(answer)

    async def _suspend(self, name):
        hibernate = self._random.random() < 0.7
        return bool(await self._ask("suspend_machine", machine=name, hibernate=hibernate))

    async def _checkpoint(self, name):
        checkpoint, model = next(self._names), self._models[name]
        model.checkpoints[checkpoint] = model.files
        if not (answer := await self._ask("checkpoint", machine=name, name=checkpoint)):
            model.in_doubt.add(checkpoint)
        return bool(answer)

    async def _restore(self, name, checkpoint):
        answer = await self._ask("restore_checkpoint", machine=name, name=checkpoint)
        return self._changed(name, self._models[name].checkpoints[checkpoint], answer)

    async def _forget(self, name, checkpoint):
        if answer := await self._ask("delete_saved_state", machine=name, name=checkpoint):
            del self._models[name].checkpoints[checkpoint]
        else:
            self._models[name].in_doubt.add(checkpoint)
        return bool(answer)

    async def _destroy(self, name):
        if answer := await self._ask("destroy_machine", machine=name):
            del self._models[name]
        else:
            self._models[name].in_doubt.add(None)
        return bool(answer)

    async def _at_rest(self):
        """The machines, once no job runs and nothing is left that should not be."""
        with anyio.move_on_after(90):
            while True:
                listed = await self._tools.listed()
                stored = {name for (name,) in self._sandbox.query("SELECT name FROM machines")}
                unrest = self._leaks.find(POOL_SIZE)
                if busy := [name for name, each in listed.items() if each["jobs"]]:
                    unrest["jobs"] = busy
                if stored != set(listed):
                    unrest["stored, and not listed"] = stored ^ set(listed)
                if not unrest and listed == await self._tools.listed():
                    return listed
                await anyio.sleep(0.1)
        raise AssertionError(f"left behind: {unrest}")

    async def _check(self):
        listed = await self._at_rest()
        assert set(listed) <= set(self._models)
        for name, model in list(self._models.items()):
            if name not in listed:
                assert None in model.in_doubt, f"{name} has been lost"
                del self._models[name]
                continue
            saved = set(listed[name]["checkpoints"])
            assert saved ^ set(model.checkpoints) <= model.in_doubt, f"the checkpoints of {name}"
            model.checkpoints = {each: model.checkpoints[each] for each in sorted(saved)}
            model.in_doubt.clear()
            if listed[name]["state"] != "failed" or await self._recover(name, model):
                await self._check_files(name, model)
        self._killed_bundle = None

    async def _recover(self, name, model):
        assert not model.persistent, f"{name} is persistent, and has failed"
        assert self._sandbox.bundle(name).name == self._killed_bundle, f"{name} has failed"
        if not model.checkpoints:
            assert await self._destroy(name)
            return False
        checkpoint = self._random.choice(sorted(model.checkpoints))
        assert await self._ask("restore_checkpoint", machine=name, name=checkpoint)
        model.states = {model.checkpoints[checkpoint]}
        return True

    async def _check_files(self, name, model):
        machine = Machine(self._tools, name)
        shown = await machine.run("shopt -s nullglob; grep -H '' *.txt /dev/null; true", **_WAIT)
        pairs = [line.split(".txt:") for line in shown.splitlines()]
        files = frozenset(file for file, _ in pairs)
        assert all(file == text for file, text in pairs), shown
        assert files in model.states, f"{name} has {sorted(files)}, not one of {model.states}"
        model.states = {files}
        for job, output in model.outputs.items():
            assert (await machine.call("read_job", job=job))["stdout"] == output
