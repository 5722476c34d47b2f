"""The jobs of one machine. Running ones are in memory, and all of them are in the store."""

import logging
import secrets
import sqlite3
import time
from collections.abc import Awaitable, Callable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from sqlite3 import Connection
from typing import TypeVar

import anyio
from anyio import to_thread

from policies.output import clean_line
from sandbox_core.api.attached import Attach
from sandbox_core.api.jobs import Exec
from sandbox_core.api.machines import RunningJob
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.protocol import MAX_RUNNING_JOBS, RefusedError
from sandbox_core.guest.client import Command, GuestSetup
from sandbox_core.machines import transitions
from sandbox_core.machines.follower import POLL_S, Job
from sandbox_core.machines.guests import remove_bundle
from sandbox_core.machines.host_disk import MAKE_ROOM, is_for_want_of_room, too_full
from sandbox_core.machines.keyed_lock import KeyedLock
from sandbox_core.machines.lending import Lending, Lent
from sandbox_core.machines.link import Link
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.outcome import Outcome
from sandbox_core.machines.refusals import explain_refusal, reused_request_id
from sandbox_core.machines.services import Services
from sandbox_core.store import tables
from sandbox_core.vmm.bundle import Bundle

logger = logging.getLogger(__name__)

_LISTED_COMMAND_CHARS = 120
_REPLY_FIRST_S = 0.005
_FIRST_RETRY_S = 0.5
_MAX_RETRY_S = 5
# With the running ones, as many as the agent keeps the results of.
_MAX_UNSTORED_JOBS = 64
_PRUNE_EVERY_BYTES = 4 * 1024 * 1024
# What a row counts for, so that many small jobs also lead to pruning.
_BYTES_PER_ROW = 64 * 1024
_ROLLED_BACK = (
    f"Rolled back: the machine is as it was before this command. {transitions.NETWORK_NOTE}"
)
_NOT_ROLLED_BACK = (
    "The rollback FAILED, so what the command did remains: its saved state has been removed from "
    "the firecell home."
)
_WAITS_FOR_ROOM = f"The host's disk is too full, and it goes on when there is room. {MAKE_ROOM}"
_WAITS_FOR_REPAIR = (
    "That has failed, and is being tried again. Ask the operator to read the daemon's log, or "
    "destroy the machine."
)
_LOST_TRACK = Outcome("lost", note="firecell lost track of this job.")

_T = TypeVar("_T")


class Jobs:
    def __init__(self, services: Services, machine: Machine, link: Link, lending: Lending) -> None:
        self._link = link
        self._lending = lending
        self._services = services
        self._store = services.store
        self._machine = machine
        self._machine_id = machine.row.id
        # A job stays here until its outcome is in the store.
        self._followed: dict[str, Job] = {}
        self._requests = KeyedLock[str]()
        self._unpruned_bytes = 0
        self._others_at_work = 0

    def running(self) -> list[Job]:
        return [job for job in self._followed.values() if job.outcome is None]

    def listing(self) -> list[RunningJob]:
        return [RunningJob(job=job.name, command=job.row.command) for job in self.running()]

    def rows(self, names: Container[str]) -> list[tables.JobRow]:
        return [job.row for job in self.running() if job.name in names]

    async def adopt(self) -> list[str]:
        """Take over from an earlier daemon, and return the bundles to keep."""
        rows = await self._store.run(tables.running_jobs, self._machine_id)
        uninterrupted = await self._store.run(tables.uninterrupted_jobs, self._machine_id)
        for row in rows:
            job = Job(self._machine, row, None, may_be_unsent=row.name in uninterrupted)
            self._follow_soon(job, 0)
        return [row.undo_bundle for row in rows if row.undo_bundle]

    async def take_on(self, rows: Sequence[tables.JobRow]) -> None:
        """Follow the jobs that were running in the saved state that the guest has come from."""
        with anyio.CancelScope(shield=True):
            for row in rows:
                while (job := self._followed.get(row.name)) and job.outcome is not None:
                    job.runs_again = True
                    await job.news.wait()  # Its end, which has now been undone, is being stored.
                if job is None:
                    job = Job(self._machine, row._replace(machine_id=self._machine_id), None)
                    self._followed[job.name] = job
                    await self._put_quietly(job)  # In case its earlier end was stored meanwhile.
                    self._follow_soon(job, POLL_S)

    async def _put_quietly(self, job: Job) -> None:
        try:
            await self._store.run(tables.put_job, job.row)
        except sqlite3.Error:
            logger.exception("Could not record %s", job.name)

    def end_loans(self) -> None:
        """Before a restore, so that no placeholder in the checkpoint works for even a moment."""
        for job in self.running():
            job.end_loans()

    def on_going_back(self) -> None:
        for job in self._followed.values():
            job.on_going_back()

    def _undoable(self) -> Job | None:
        return next((job for job in self.running() if job.row.rollback != "never"), None)

    @contextmanager
    def outside_rollback(self) -> Iterator[None]:
        """For work that a rollback would erase, or be confused by. The two exclude each other."""
        if (job := self._undoable()) is not None:
            raise FirecellError(
                "not_ready",
                job.delay
                or f"`{job.name}` is running with `rollback`, which could erase this too. Wait for "
                "it with read_job, or kill it with send_to_job.",
            )
        self._others_at_work += 1
        try:
            yield
        finally:
            self._others_at_work -= 1

    @contextmanager
    def copying(self) -> Iterator[None]:
        """For a fork, checkpoint or snapshot."""
        with self.outside_rollback(), self._lending.copying():
            yield

    async def get(self, name: str) -> Job:
        if name in self._followed:
            return self._followed[name]
        row = await self._store.run(tables.find_job, self._machine_id, name)
        if row is None:
            running = ", ".join(job.name for job in self.running()) or "none"
            raise FirecellError(
                "not_found",
                f"Machine `{self._machine.name}` has no job `{name}`; it keeps its last "
                f"{tables.MAX_KEPT_JOBS}. Use the `job` of an exec's result. "
                f"Running now: {running}.",
            )
        job = Job(self._machine, row, None)
        job.outcome = Outcome.load(row.outcome, row.output) if row.outcome else _LOST_TRACK
        return job

    async def start_once(self, request: Exec, who: str) -> Job:
        if request.request_id is None:
            return await self._start(request, who)
        async with self._requests.hold(request.request_id):
            found = await self._store.run(
                tables.job_of_request, self._machine_id, request.request_id
            )
            if found is None:
                return await self._start(request, who)
            if found[1] != request.digest():
                raise reused_request_id()
            job = await self.get(found[0])
            if job.outcome is not None and job.outcome.status == "not_started":
                return await self._start(request, who)
            return job

    async def _start(self, request: Exec, who: str) -> Job:
        """`job.started` is known within the request's `wait_s`."""
        setup = await self._link.guest_setup()
        await self._machine.wake()
        if self._machine.unresponsive:  # Then nothing is started that nobody would wait for.
            await self._machine.ask(lambda agent: agent.ping())
        self._check_room(request)
        row, lent = self._row(request), Lent()
        if request.credentials:
            lent = await self._lending.lend(request, row.name)
        try:
            self._check_room(request)
            row = row._replace(delivery=lent.delivery)
            job = Job(self._machine, row, _command(request, setup, lent), lent)
            self._audit_start(job, request, who)
            return await self._begin(job, request)
        except BaseException:
            lent.end()
            raise

    def _audit_start(self, job: Job, request: Exec, who: str) -> None:
        trail = self._machine.trail
        trail.record(
            "job_started",
            who=who,
            job=job.name,
            user=request.user,
            command=request.command,
            credentials=request.credentials or None,
        )
        for name in job.lent.used():  # The guest has these itself, so no later use can be seen.
            trail.record("credential_used", credential=name, job=job.name, delivery="env")
        self._services.meter.add(self._machine.row.tenant, "commands")

    async def _audit_end(self, job: Job) -> None:
        if self._machine.is_packed and self._machine.destroyed:
            return  # It goes on at another node.
        fields = await job.outcome.summary(job.secrets) if job.outcome else {"status": "refused"}
        self._machine.trail.record("job_ended", job=job.name, **fields)

    async def _begin(self, job: Job, request: Exec) -> Job:
        self._followed[job.name] = job
        try:
            if request.rollback != "never":
                job.row = job.row._replace(undo_bundle=await self._save_for_undo())
            await self._store.run(tables.accept_job, job.row)
        except BaseException:
            await self._discard_undo(job)
            del self._followed[job.name]
            job.refusal = FirecellError("not_found", "That job was never started.")
            job.announce()
            await self._audit_end(job)
            if self._machine.destroyed:
                raise self._machine.error() from None
            raise
        self._follow_soon(job, 0 if request.interactive else request.wait_s)
        return job

    def _check_room(self, request: Exec) -> None:
        running = self.running()
        if len(running) >= MAX_RUNNING_JOBS:
            raise explain_refusal(RefusedError("too_many_jobs"))
        if len(self._followed) - len(running) >= _MAX_UNSTORED_JOBS:
            raise too_full()
        with self.outside_rollback():
            pass
        if request.rollback != "never" and (running or self._others_at_work):
            names = ", ".join(job.name for job in running) or "another call"
            raise FirecellError(
                "not_ready",
                f"`rollback` would also undo what is running in this machine: {names}. Wait for "
                "that or kill it, or run this command in a fork.",
            )

    def _row(self, request: Exec) -> tables.JobRow:
        return tables.JobRow(
            machine_id=self._machine_id,
            # Random, so that no name comes round again after the guest has been rolled back.
            name=f"job-{secrets.token_hex(5)}",
            command=clean_line(request.command[: 2 * _LISTED_COMMAND_CHARS], _LISTED_COMMAND_CHARS)[
                0
            ],
            timeout_s=request.timeout_s,
            interactive=request.interactive,
            as_root=request.user == "root",
            request_id=request.request_id,
            request_digest=request.digest() if request.request_id else None,
            rollback=request.rollback,
        )

    async def _save_for_undo(self) -> str:
        async with self._machine.locked():
            await transitions.require_installed_vmm(self._services, self._machine)
            saved = await transitions.save(
                self._services,
                self._machine,
                self._machine.marks(),
                durable=self._machine.persistent,
                can_boot=True,
            )
        return saved.bundle.name

    async def _discard_undo(self, job: Job) -> None:
        if job.row.undo_bundle is not None:
            await remove_bundle(self._services.bundle(job.row.undo_bundle))

    async def discard_undo(self) -> None:
        """For a machine that has been destroyed."""
        for job in list(self._followed.values()):
            await self._discard_undo(job)

    def kill_soon(self, job: Job) -> None:
        """For a caller that cannot wait, because it has been cancelled."""
        if job.outcome is None and not job.kill_wanted:
            job.want_killed()
            self._services.start_soon(job.kill)

    def _follow_soon(self, job: Job, first_wait_s: float) -> None:
        self._followed[job.name] = job
        self._services.start_soon(self._follow, job, first_wait_s)

    async def _follow(self, job: Job, first_wait_s: float) -> None:
        try:
            job.lent.begin(job.row.timeout_s)
            with self._link.gateway.witness.telling(job.tally):
                outcome = await job.follow(first_wait_s)
            await job.lent.settle()
            if isinstance(outcome, Outcome):
                outcome = job.complete(outcome)
            if isinstance(outcome, FirecellError):
                if job.row.undo_bundle is not None:  # That nothing ran is only the guest's word.
                    await self._end_undoable(
                        job, self._services.bundle(job.row.undo_bundle), Outcome("killed")
                    )
                await self._persist(
                    job, lambda: self._store.run(tables.remove_job, self._machine_id, job.name)
                )
                job.refusal = outcome
            elif job.row.undo_bundle is not None:
                job.outcome = await self._end_undoable(
                    job, self._services.bundle(job.row.undo_bundle), outcome
                )
            else:
                # The result goes out meanwhile. Until it is stored the guest still has it too.
                job.outcome = outcome
                job.announce()
                await anyio.sleep(_REPLY_FIRST_S)
                await self._record(job, outcome)
            self._machine.forget_job(job.name)
        except Exception:
            logger.exception("Lost track of %s in %s", job.name, self._machine.name)
            job.outcome = job.outcome or _LOST_TRACK
        finally:
            job.lent.end()
            self._machine.used_at = time.monotonic()
            del self._followed[job.name]
            job.announce()
        await self._audit_end(job)

    async def _end_undoable(self, job: Job, undo: Bundle, outcome: Outcome) -> Outcome:
        """Roll back if need be. Nobody sees the outcome, and no other work begins, until then."""
        if job.row.rollback == "always" or not outcome.succeeded:
            why = "The machine crashed or hung." if outcome.status == "lost" else outcome.note
            undone = replace(outcome, rolled_back=True, note=f"{why or ''} {_ROLLED_BACK}".strip())
            if await self._persist(job, lambda: self._roll_back(job, undo, undone)):
                await remove_bundle(undo)
                await self._prune_after(undone)
                return undone
            if not self._machine.destroyed:
                outcome = replace(outcome, note=_NOT_ROLLED_BACK)
        await self._record(job, outcome)
        await remove_bundle(undo)
        return outcome

    async def _roll_back(self, job: Job, undo: Bundle, undone: Outcome) -> bool:
        """False if there is nothing to go back to."""
        stored = await undone.masked(job.secrets)

        def record(db: Connection) -> None:
            # With the change itself, since the guest that knew the outcome is then gone.
            tables.end_job(db, self._machine_id, job.name, *stored.dump())

        async with self._machine.locked():
            if not await to_thread.run_sync(undo.path.exists):
                return False
            await transitions.go_back(
                self._services, self._machine, undo, consume=True, also=record
            )
        return True

    async def _record(self, job: Job, outcome: Outcome) -> None:
        stored = (await outcome.masked(job.secrets)).dump()
        await self._persist(
            job, lambda: self._store.run(tables.end_job, self._machine_id, job.name, *stored)
        )
        await self._prune_after(outcome)

    async def _persist(self, job: Job, step: Callable[[], Awaitable[_T]]) -> _T | None:
        """Repeat a step of a job's end until it works, or is of no more use."""
        gap_s = _FIRST_RETRY_S
        while not (self._machine.destroyed or job.runs_again):
            try:
                return await step()
            except (FirecellError, OSError, sqlite3.Error) as error:
                is_full = is_for_want_of_room(error) or self._services.capacity.disk.is_low
                why = _WAITS_FOR_ROOM if is_full else _WAITS_FOR_REPAIR
                delay = f"`{job.name}` has ended, and has yet to be recorded or rolled back. {why}"
                if delay != job.delay:
                    logger.warning("Could not end %s yet: %r", job.name, error)
                job.delay = delay
            await anyio.sleep(gap_s)
            gap_s = min(2 * gap_s, _MAX_RETRY_S)
        return None

    async def _prune_after(self, outcome: Outcome) -> None:
        self._unpruned_bytes += (
            outcome.stdout.size_bytes + outcome.stderr.size_bytes + _BYTES_PER_ROW
        )
        if self._unpruned_bytes > _PRUNE_EVERY_BYTES:
            self._unpruned_bytes = 0
            with suppress(sqlite3.Error):  # The next pruning makes up for it.
                await self._store.run(tables.prune_jobs, self._machine_id)


def _command(request: Exec, setup: GuestSetup, lent: Lent) -> Command:
    return Command(
        request.command,
        user=request.user,
        cwd=request.cwd,
        env=request.env,
        stdin=request.stdin.encode(),
        interactive=request.interactive,
        timeout_s=request.timeout_s,
        shell=request.shell,
        setup=setup,
        lent=lent.variables,
        secret_variables=lent.secret_variables(),
        attached=isinstance(request, Attach),
        size=request.size if isinstance(request, Attach) else None,
    )
