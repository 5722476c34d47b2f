"""The jobs of one machine: which may begin, and finding one again."""

import secrets
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import anyio

from policies.output import clean_line
from sandbox_core.api import Caller
from sandbox_core.api.code import CellCommand, StreamedCellCommand
from sandbox_core.api.jobs import AnyCommand
from sandbox_core.api.streams import StartJob
from sandbox_core.concurrency.keyed_lock import KeyedLock
from sandbox_core.concurrency.tasks import Background
from sandbox_core.errors import not_found, not_ready
from sandbox_core.guest.agent.protocol import MAX_RUNNING_JOBS, RefusedError
from sandbox_core.guest.client import Command, GuestSetup
from sandbox_core.machines.host_disk import too_full
from sandbox_core.machines.jobs.credentials import CredentialBroker, JobCredentials
from sandbox_core.machines.jobs.job import LOST_TRACK, POLL_S, Job
from sandbox_core.machines.jobs.leftovers import Leftovers
from sandbox_core.machines.jobs.outcome import Outcome
from sandbox_core.machines.jobs.records import JobRecords, StoredPlaceholders
from sandbox_core.machines.lifecycle import Lifecycle
from sandbox_core.machines.machine_network import MachineNetwork
from sandbox_core.machines.refusals import explain_refusal, reused_request_id
from sandbox_core.machines.saver import Saver
from sandbox_core.machines.state import State
from sandbox_core.machines.supervisor import Supervisor
from sandbox_core.store.tables import MAX_KEPT_JOBS, JobRow

_LISTED_COMMAND_CHARS = 120
# With the running ones, as many as the agent keeps the results of.
_MAX_UNSTORED_JOBS = 64
# A streamed command that ends within this needs one trip to the guest. Its output waits as long.
_QUICK_S = 0.05


@dataclass(eq=False)
class Jobs:
    _life: Lifecycle
    _supervisor: Supervisor
    _saver: Saver
    _network: MachineNetwork
    _broker: CredentialBroker
    _records: JobRecords
    _background: Background

    def __post_init__(self) -> None:
        # A job stays here until its outcome is in the store.
        self._open: dict[str, Job] = {}
        self._requests = KeyedLock[str]()
        self._others_at_work = 0
        self.leftovers = Leftovers(
            self._life, self._supervisor, self._records, self._background, self._wait_for_rollback
        )

    def running(self) -> list[Job]:
        return [job for job in self._open.values() if job.outcome is None]

    def with_processes(self) -> list[JobRow]:
        """Those that have left something running, and then those that run."""
        just_ended = [job.leftover for job in self._open.values() if job.leftover]
        return [*self.leftovers.rows(), *just_ended, *(job.row for job in self.running())]

    def rows(self, names: Container[str]) -> list[JobRow]:
        return [row for row in self.with_processes() if row.name in names]

    async def get(self, name: str) -> Job:
        if name in self._open:
            return self._open[name]
        if (row := await self._records.find(name)) is None:
            running = ", ".join(each.name for each in self.with_processes()) or "none"
            raise not_found(
                f"Machine `{self._life.row.name}` has no job `{name}`; it keeps its last "
                f"{MAX_KEPT_JOBS}. Use the `job` of an exec's result. Running now: {running}."
            )
        job = self._job(row)
        job.outcome = Outcome.stored_in(row) or LOST_TRACK
        return job

    async def wait_for_leftovers(self, name: str) -> None:
        """Until all that an ended job has left running has ended too."""
        while name in self._open:
            await self._open[name].news.wait()
        await self.leftovers.wait_for_end(name)

    async def start(self, request: AnyCommand, caller: Caller) -> Job:
        """Or return the job that an earlier request with the same `request_id` started."""
        if request.request_id is None:
            return await self._admit(request, caller)
        async with self._requests.hold(request.request_id):
            if (found := await self._records.find_request(request.request_id)) is not None:
                if found[1] != request.digest():
                    raise reused_request_id()
                job = await self.get(found[0])
                if job.outcome is None or job.outcome.status != "not_started":
                    return job
            return await self._admit(request, caller)

    async def _admit(self, request: AnyCommand, caller: Caller) -> Job:
        setup = await self._network.guest_setup()
        await self._supervisor.wake()
        if self._life.state is State.UNRESPONSIVE:  # Start nothing that nobody would wait for.
            await self._supervisor.ask(lambda agent: agent.ping())
        self._check_room(request)
        row = _new_row(request, self._life.row.id)
        credentials = await self._broker.lease(request, row.name, caller)
        job = self._job(row._replace(delivery=credentials.delivery), credentials)
        try:
            self._check_room(request)
            self._open[job.name] = job
            await job.accept(_command(request, setup, credentials), caller.who)
        except BaseException:
            credentials.end()
            self._close(job)
            raise
        self._run_soon(job, _first_wait_s(request))
        return job

    def _check_room(self, request: AnyCommand) -> None:
        running = self.running()
        if len(running) >= MAX_RUNNING_JOBS:
            raise explain_refusal(RefusedError("too_many_jobs"))
        if len(self._open) - len(running) >= _MAX_UNSTORED_JOBS:
            raise too_full()
        self._check_no_rollback()
        if request.rollback != "never" and (running or self._others_at_work):
            names = ", ".join(job.name for job in running) or "another call"
            raise not_ready(
                f"`rollback` would also undo what is running in this machine: {names}. Wait for "
                "that or kill it, or run this command in a fork."
            )

    def _check_no_rollback(self) -> None:
        for job in self.running():
            if job.row.rollback != "never":
                raise not_ready(
                    job.delay
                    or f"`{job.name}` is running with `rollback`, which could erase this too. Wait "
                    "for it with read_job, or kill it with send_to_job."
                )

    async def _wait_for_rollback(self) -> None:
        while undoable := [job for job in self.running() if job.row.rollback != "never"]:
            await undoable[0].news.wait()

    @contextmanager
    def outside_rollback(self) -> Iterator[None]:
        """For work that a rollback would erase, or be confused by. The two exclude each other."""
        self._check_no_rollback()
        self._others_at_work += 1
        try:
            yield
        finally:
            self._others_at_work -= 1

    @contextmanager
    def copying(self) -> Iterator[None]:
        """For a fork, checkpoint or snapshot."""
        with self.outside_rollback(), self._broker.copying():
            yield

    async def adopt(self) -> list[str]:
        """Take over from an earlier daemon, and return the bundles to keep."""
        unfinished, stored = await self._records.unfinished(), await self._placeholders()
        lasting = {job: each.given for job, each in stored.items() if not each.revoked}
        for row in await self._records.leftovers():
            self.leftovers.follow(row)
        for row, may_be_unsent in unfinished:
            job = self._job(row, self._broker.resume(row, lasting.get(row.name, [])))
            job.started = not may_be_unsent
            self._run_soon(job, 0)
        return [row.undo_bundle for row, _ in unfinished if row.undo_bundle]

    async def _placeholders(self) -> dict[str, StoredPlaceholders]:
        """By job. Even those of one that has ended keep other keys off a login's hosts."""
        stored = await self._records.placeholders()
        self._broker.guard_logins(each for row in stored.values() for each in row.given)
        return stored

    async def take_on(self, rows: Sequence[JobRow], *, by_operator: bool = False) -> None:
        """Follow the jobs that had processes in the saved state that the guest has come from.

        Only the operator brings a job's lasting credentials back with it.
        """
        with anyio.CancelScope(shield=True):
            stored = await self._placeholders() if rows or by_operator else {}
            for row in rows:
                while (job := self._open.get(row.name)) and job.outcome is not None:
                    job.runs_again = True
                    await job.news.wait()
                if job is None and row.left_running:
                    self.leftovers.follow(row._replace(machine_id=self._life.row.id))
                elif job is None:
                    self.leftovers.drop(row.name)
                    if row.name in stored:
                        await self._records.set_placeholders_revoked(row.name, not by_operator)
                    given = stored[row.name].given if by_operator and row.name in stored else []
                    credentials = self._broker.resume(row, given)
                    job = self._job(row._replace(machine_id=self._life.row.id), credentials)
                    self._open[job.name] = job
                    await self._records.reopen(job.row)
                    self._run_soon(job, POLL_S)

    def revoke_credentials(self, going_on: Container[str] = ()) -> None:
        """Before a restore, so that no placeholder in the checkpoint works for even a moment.

        The jobs in `going_on` keep their lasting ones.
        """
        for job in self.running():
            job.credentials.revoke(keep_lasting=job.name in going_on)

    def on_going_back(self) -> None:
        for job in self._open.values():
            job.on_going_back()
        for row in self.leftovers.rows():
            self.leftovers.drop(row.name)

    async def discard_undo(self) -> None:
        """For a machine that has been destroyed."""
        for job in list(self._open.values()):
            await job.discard_undo()

    def abandon(self, job: Job) -> None:
        """Kill a job that its caller cannot find again, unless it is the daemon that hangs up."""
        if not self._background.is_stopping and job.want_killed():
            self._background.start_soon(job.kill)

    def _job(self, row: JobRow, credentials: JobCredentials | None = None) -> Job:
        credentials = credentials or JobCredentials.of_earlier_job(row.delivery)
        return Job(row, credentials, self._life, self._supervisor, self._saver, self._records)

    def _run_soon(self, job: Job, first_wait_s: float) -> None:
        async def run() -> None:
            try:
                with self._network.gateway.monitor.collecting(job.traffic_stats):
                    await job.run(first_wait_s)
                if job.leftover is not None and not job.runs_again:
                    self.leftovers.follow(job.leftover)
            finally:
                self._close(job)

        self._open[job.name] = job
        self._background.start_soon(run)

    def _close(self, job: Job) -> None:
        self._open.pop(job.name, None)
        job.announce()


def _first_wait_s(request: AnyCommand) -> float:
    if request.interactive:
        return 0
    return min(request.wait_s, _QUICK_S) if isinstance(request, StartJob) else request.wait_s


def _new_row(request: AnyCommand, machine_id: str) -> JobRow:
    shown, _ = clean_line(request.script()[: 2 * _LISTED_COMMAND_CHARS], _LISTED_COMMAND_CHARS)
    return JobRow(
        machine_id=machine_id,
        # Random, so that no name comes round again after the guest has been rolled back.
        name=f"job-{secrets.token_hex(5)}",
        command=shown,
        timeout_s=request.timeout_s,
        interactive=request.interactive,
        as_root=request.user != "agent",
        request_id=request.request_id,
        request_digest=request.digest() if request.request_id else None,
        rollback=request.rollback,
    )


def _command(request: AnyCommand, setup: GuestSetup, credentials: JobCredentials) -> Command:
    command = Command(
        request.script(),
        user=request.user,
        cwd=request.cwd,
        env=request.env,
        stdin=request.stdin.encode(),
        interactive=request.interactive,
        timeout_s=request.timeout_s,
        shell=request.shell,
        setup=setup,
        leased=credentials.variables,
        secret_variables=[name for lease in credentials.leases for name in lease.variables],
    )
    if isinstance(request, CellCommand | StreamedCellCommand):
        command = replace(command, language=request.language, context=request.context)
    if not isinstance(request, StartJob):
        return command
    streams = request.model_dump(
        include={"size", "open_stdin", "reader", "unread", "label", "charts"}
    )
    return replace(command, attached=True, undoable=request.rollback != "never", **streams)
