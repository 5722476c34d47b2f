"""The owner of a job, with a real store and a scripted guest, on a fast clock."""

import errno
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import anyio
import pytest

from policies.output import Capture
from sandbox_core.api import Caller
from sandbox_core.api.jobs import Exec
from sandbox_core.concurrency.clock import loop_options
from sandbox_core.concurrency.tasks import Background
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.protocol import MAX_LEFTOVERS, MAX_RUNNING_JOBS, RefusedError
from sandbox_core.guest.client import JobEnd, JobReport
from sandbox_core.machines.jobs.credentials import CredentialBroker
from sandbox_core.machines.jobs.jobs import Jobs
from sandbox_core.machines.jobs.outcome import Outcome
from sandbox_core.machines.jobs.records import JobRecords
from sandbox_core.machines.lifecycle import Lifecycle
from sandbox_core.machines.state import FINISHED, Event, State
from sandbox_core.network.traffic import TrafficMonitor
from sandbox_core.store import open_store, tables

MACHINE = tables.MachineRow(
    "id", "local", "box", "running", "bundle", "{}", 0, 1e12, "mark", None, "{}", 0, "", None, 0
)


def job_end(code, left_running=False):
    left = {"processes_left": [], "processes_left_count": 0, "left_running": left_running}
    return JobEnd(status="exited", exit_code=code, exhausted=[], **left)


class ScriptedGuest:
    """In the places of the agent, the supervisor and the saver."""

    def __init__(self, store):
        self._store = store
        self.lifecycle = None
        self.exit_codes, self.starts, self.bundles = {}, [], set()
        self.loses_starts = self.loses_answers = self.disk_is_full = False
        self.refusal = None
        self.rollbacks = 0
        self.leaves_running = False

    async def ask(self, request, wake=True, **_):
        await anyio.lowlevel.checkpoint()
        if wake and self.lifecycle.can(Event.FREEZE):
            self.lifecycle.apply(Event.FREEZE)
        if self.lifecycle.state in FINISHED | {State.STOPPED}:
            raise self.lifecycle.error()
        return await request(self)

    async def wake(self, **_):
        pass

    def forget_job(self, job):
        pass

    async def start(self, job, command, wait_s):
        if self.loses_starts:
            await anyio.sleep_forever()
        if self.refusal:
            raise RefusedError(self.refusal)
        if job not in self.exit_codes:
            self.starts.append(command.command)
            self.exit_codes[job] = {"true": 0, "false": 1}.get(command.command)
        if self.loses_answers:
            self.loses_answers = False
            raise FirecellError("machine_failed", "It does not answer.")
        return await self.wait(job, wait_s)

    async def wait(self, job, wait_s=0):
        if job not in self.exit_codes:
            raise RefusedError("unknown_job")
        end = None if (code := self.exit_codes[job]) is None else job_end(code, self.leaves_running)
        return JobReport(end, 1, Capture(b"out", b"", 3), Capture(b"", b"", 0), False)

    read = wait_for_leftovers = wait

    async def signal(self, job, signal, once=None):
        self.exit_codes[job] = 137

    async def save_for_rollback(self):
        self.bundles.add("undo")
        return "undo"

    async def roll_back(self, name, also):
        if self.disk_is_full:
            raise OSError(errno.ENOSPC, "No space left on device")
        await self.lifecycle.commit(Event.START, also)
        self.rollbacks += 1
        return True

    async def discard(self, name):
        self.bundles.discard(name)


@asynccontextmanager
async def a_daemon(store, guest, is_stopping=False):
    """Leaving the block is as sudden for its jobs as the death of a daemon."""
    async with anyio.create_task_group() as tasks:
        background, disk = Background(tasks), Mock(is_low=False)
        background.is_stopping = is_stopping
        life = guest.lifecycle = Lifecycle(MACHINE, store, Mock(), disk)
        network = SimpleNamespace(guest_setup=AsyncMock(), gateway=Mock(monitor=TrafficMonitor()))
        broker = CredentialBroker(life, network, None, None, background)
        records = JobRecords(MACHINE, store, Mock(), disk)
        jobs = Jobs(life, guest, guest, network, broker, records, background)
        await jobs.adopt()
        yield jobs
        tasks.cancel_scope.cancel()


@pytest.fixture
def play(tmp_path):
    async def main(scene):
        async with open_store(tmp_path / "store.sqlite3") as store:
            await store.run(tables.add_machines, [MACHINE], [], None)
            with anyio.fail_after(6000):
                await scene(store, ScriptedGuest(store))

    return lambda scene: anyio.run(main, scene, backend_options=loop_options(1 / 200))


async def start(jobs, command, **arguments):
    request = Exec(machine="box", command=command, wait_s=0, **arguments)
    return await jobs.start(request, Caller(who="test"))


async def until(job, condition):
    while not condition():
        await job.news.wait()


async def end_of(job):
    await until(job, lambda: job.outcome or job.refusal)
    return job.outcome


async def stored(jobs, job):
    """As a later call finds it, once its owner has let go."""
    while (found := await jobs.get(job.name)) is job:
        await job.news.wait()
    return found.outcome


def test_a_job_runs_and_is_stored_with_nobody_waiting(play):
    async def scene(store, guest):
        async with a_daemon(store, guest) as jobs:
            outcome = await stored(jobs, await start(jobs, "true"))
        assert (outcome.succeeded, outcome.stdout.head, guest.starts) == (True, b"out", ["true"])

    play(scene)


def test_a_lost_answer_and_a_repeated_request_do_not_run_it_again(play):
    async def scene(store, guest):
        guest.loses_answers = True
        async with a_daemon(store, guest) as jobs:
            job = await start(jobs, "true", request_id="once")
            assert (await stored(jobs, job)).succeeded
            assert (await start(jobs, "true", request_id="once")).name == job.name
            with pytest.raises(FirecellError, match="other arguments"):
                await start(jobs, "false", request_id="once")
        assert guest.starts == ["true"]

    play(scene)


def test_the_next_daemon_follows_a_job_to_its_end(play):
    async def scene(store, guest):
        async with a_daemon(store, guest) as jobs:
            job = await start(jobs, "sleep")
            await until(job, lambda: job.started)
        guest.exit_codes[job.name] = 0
        async with a_daemon(store, guest) as jobs:
            assert (await end_of(await jobs.get(job.name))).succeeded
        assert guest.starts == ["sleep"]

    play(scene)


def test_a_job_that_never_reached_the_guest_says_so_and_its_retry_runs_it(play):
    async def scene(store, guest):
        guest.loses_starts = True
        async with a_daemon(store, guest) as jobs:
            job = await start(jobs, "true", request_id="once")
        guest.loses_starts = False
        async with a_daemon(store, guest) as jobs:
            assert (await stored(jobs, await jobs.get(job.name))).status == "not_started"
            assert (await end_of(await start(jobs, "true", request_id="once"))).succeeded
        assert guest.starts == ["true"]

    play(scene)


def test_a_refused_job_leaves_no_record(play):
    async def scene(store, guest):
        guest.refusal = "bad_cwd"
        async with a_daemon(store, guest) as jobs:
            job = await start(jobs, "true")
            assert (await end_of(job), job.refusal.code) == (None, "invalid_argument")
            with pytest.raises(FirecellError, match="has no job"):
                await jobs.get(job.name)

    play(scene)


@pytest.mark.parametrize(
    ("command", "rollback", "rollbacks"),
    [("true", "always", 1), ("false", "on_failure", 1), ("true", "on_failure", 0)],
)
def test_a_rollback_is_made_when_asked_for_and_its_state_is_freed(
    play, command, rollback, rollbacks
):
    async def scene(store, guest):
        async with a_daemon(store, guest) as jobs:
            outcome = await stored(jobs, await start(jobs, command, rollback=rollback))
        assert (outcome.rolled_back, guest.rollbacks) == (bool(rollbacks), rollbacks)
        assert guest.bundles == set()

    play(scene)


def test_a_rollback_waits_for_room_through_a_restart_and_keeps_other_work_out(play):
    async def scene(store, guest):
        guest.disk_is_full = True
        async with a_daemon(store, guest) as jobs:
            job = await start(jobs, "true", rollback="always")
            await until(job, lambda: job.delay)
            assert (await job.so_far()).status == "running"
            with pytest.raises(FirecellError, match="disk is too full"):
                await start(jobs, "true")
        assert guest.bundles == {"undo"}
        guest.disk_is_full = False
        async with a_daemon(store, guest) as jobs:
            assert (await end_of(await jobs.get(job.name))).rolled_back
            assert (await end_of(await start(jobs, "true"))).succeeded

    play(scene)


def test_a_guest_that_ignores_a_timeout_is_not_believed_for_ever(play):
    async def scene(store, guest):
        async with a_daemon(store, guest) as jobs:
            job = await start(jobs, "sleep", timeout_s=5)
            assert (await end_of(job)).status == "timed_out"
        assert guest.exit_codes[job.name] == 137

    play(scene)


def test_time_in_a_hold_does_not_count_against_a_job(play):
    async def scene(store, guest):
        async with a_daemon(store, guest) as jobs:
            job = await start(jobs, "sleep", timeout_s=5)
            await until(job, lambda: job.started)
            guest.lifecycle.apply(Event.HOLD)
            await anyio.sleep(100)
            guest.lifecycle.apply(Event.RELEASE)
            guest.exit_codes[job.name] = 0
            assert (await end_of(job)).succeeded

    play(scene)


def test_a_job_is_lost_with_its_machines_processes_and_not_started_again(play):
    async def scene(store, guest):
        guest.loses_answers = True
        async with a_daemon(store, guest) as jobs:
            job = await start(jobs, "reboot")
            await until(job, lambda: guest.starts)
            guest.exit_codes.clear()
            guest.lifecycle.apply(Event.STOP, problem="it was rebooted")
            guest.lifecycle.apply(Event.START)
            assert (await end_of(job)).status == "lost"
        assert guest.starts == ["reboot"]

    play(scene)


@pytest.mark.parametrize(("is_stopping", "exit_code"), [(False, 137), (True, 0)])
def test_an_abandoned_job_is_killed_unless_the_daemon_is_stopping(play, is_stopping, exit_code):
    async def scene(store, guest):
        async with a_daemon(store, guest, is_stopping=is_stopping) as jobs:
            job = await start(jobs, "sleep")
            await until(job, lambda: job.started)
            jobs.abandon(job)
            guest.exit_codes[job.name] = 0
            assert (await end_of(job)).end.exit_code == exit_code

    play(scene)


@pytest.mark.parametrize(
    ("events", "output", "with_room"),
    [([Event.HOLD], b"out", State.RUNNING), ([Event.HOLD, Event.PAUSE], b"", State.PAUSED)],
)
def test_a_call_that_stops_waiting_does_not_undo_the_pause_of_a_held_machine(
    play, events, output, with_room
):
    async def scene(store, guest):
        async with a_daemon(store, guest) as jobs:
            job = await start(jobs, "sleep")
            await until(job, lambda: job.started)
            for event in events:
                guest.lifecycle.apply(event)
            so_far = await job.so_far()
            guest.lifecycle.apply(Event.RELEASE)
        assert (so_far.stdout.head, guest.lifecycle.state) == (output, with_room)
        assert "disk is too full" in so_far.note

    play(scene)


def test_leftovers_take_no_jobs_place_and_a_guest_can_claim_only_so_many(play):
    async def scene(store, guest):
        guest.leaves_running = True
        async with a_daemon(store, guest) as jobs:
            for _ in range(MAX_RUNNING_JOBS + 1):
                await stored(jobs, job := await start(jobs, "true"))
            await jobs.wait_for_leftovers(job.name)
            names = [row.name for row in jobs.with_processes()]
            assert MAX_LEFTOVERS <= len(names) <= 2 * MAX_LEFTOVERS
        async with a_daemon(store, guest) as jobs:
            assert [row.name for row in jobs.with_processes()] == names
            guest.leaves_running = False
            for name in names:
                await jobs.wait_for_leftovers(name)
            assert await store.run(tables.leftovers, MACHINE.id) == []

    play(scene)


def test_half_of_a_secret_from_a_leftover_is_left_for_a_later_page():
    secret, nothing = "tok_4f9a1c07be52d6e83b1a", Capture(b"", b"", 0)

    def page(text, left_running):
        stdout = Capture(text.encode(), b"", len(text))
        outcome = Outcome("exited", job_end(0, left_running), 1, stdout, nothing)
        return anyio.run(outcome.result, "job", (0, None), [secret]).stdout

    assert page(f"got {secret[:7]}", left_running=True) == "got "
    assert page("got it", left_running=False) == "got it"


def test_a_restore_keeps_the_output_of_a_command_that_left_something_running(play):
    async def scene(store, guest):
        guest.leaves_running = True
        async with a_daemon(store, guest) as jobs:
            await stored(jobs, job := await start(jobs, "true"))
            await store.run(tables.put_jobs, MACHINE.id, jobs.rows([job.name]))
            assert (await stored(jobs, job)).stdout.head == b"out"

    play(scene)
