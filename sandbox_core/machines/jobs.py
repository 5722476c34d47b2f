"""The jobs of one machine. Each has a task that follows it to its end, whoever is waiting."""

import logging
import secrets
from contextlib import suppress

import anyio

from policies.output import clean_line
from sandbox_core.api.machines import RunningJob
from sandbox_core.deadlines import scaled
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.protocol import MAX_RUNNING_JOBS, RefusedError
from sandbox_core.guest.client import Agent, Command, JobReport
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.outcome import Outcome
from sandbox_core.machines.refusals import explain_refusal
from sandbox_core.machines.services import Services
from sandbox_core.store import tables

logger = logging.getLogger(__name__)

# The agent answers at least this often, which is how a hung guest is told from a quiet command.
_POLL_S = 5
# The agent enforces timeouts. This long after one, the host stops believing it.
_OVERDUE_S = 60
_LISTED_COMMAND_CHARS = 120
_PRUNE_EVERY_BYTES = 4 * 1024 * 1024
_BYTES_PER_ROW = 64 * 1024


class Job:
    def __init__(self, row: tables.JobRow) -> None:
        self.row = row
        self.name = row.name
        self.started = False
        self.outcome: Outcome | None = None
        # Why it never started.
        self.refusal: FirecellError | None = None
        self.kill_wanted = False
        self.news = anyio.Event()

    def announce(self) -> None:
        self.news.set()
        self.news = anyio.Event()


class Jobs:
    def __init__(self, services: Services, machine: Machine) -> None:
        self._store = services.store
        self._start_soon = services.start_soon
        self._machine = machine
        self._running: dict[str, Job] = {}
        self._unpruned_bytes = 0

    def listing(self) -> list[RunningJob]:
        return [RunningJob(job=job.name, command=job.row.command) for job in self._running.values()]

    async def adopt(self) -> None:
        for row in await self._store.run(tables.running_jobs, self._machine.row.id):
            job = self._running[row.name] = Job(row)
            job.started = True
            self._start_soon(self._follow, job, None)

    async def start(self, command: Command) -> Job:
        await self._machine.wake()
        if len(self._running) >= MAX_RUNNING_JOBS:
            raise explain_refusal(RefusedError("too_many_jobs"))
        # Random, so that no name comes round again after the guest has been rolled back.
        name = f"job-{secrets.token_hex(5)}"
        summary, _ = clean_line(command.command, _LISTED_COMMAND_CHARS)
        job = Job(tables.JobRow(self._machine.row.id, name, summary, command.timeout_s))
        self._running[name] = job
        try:
            await self._store.run(tables.add_job, job.row)
        except BaseException:
            del self._running[name]
            if self._machine.finished:
                raise self._machine.error() from None
            raise
        self._start_soon(self._follow, job, command)
        return job

    async def wait(self, job: Job) -> Outcome:
        while job.outcome is None:
            await job.news.wait()
            if job.refusal is not None:
                raise job.refusal
            if (
                self._machine.state == "failed"
                and (job.outcome or Outcome("lost")).status == "lost"
            ):
                raise self._machine.error()
        return job.outcome

    def kill_soon(self, job: Job) -> None:
        """For a caller that cannot wait, because it has been cancelled."""
        if job.outcome is None and not job.kill_wanted:
            job.kill_wanted = True
            self._start_soon(self._kill, job)

    async def _kill(self, job: Job) -> None:
        # If this comes too early or is not heard, `_poll` repeats it.
        with suppress(FirecellError, RefusedError):
            await self._machine.ask(lambda agent: agent.signal(job.name, "KILL"), wake=False)

    async def _follow(self, job: Job, command: Command | None) -> None:
        try:
            outcome = await self._outcome(job, command)
            if outcome is None:
                await self._store.run(tables.remove_job, job.row.machine_id, job.name)
            else:
                job.outcome = outcome
                job.announce()
                await self._record(job, outcome)
        except Exception:
            logger.exception("Lost track of %s in %s", job.name, self._machine.name)
            job.outcome = job.outcome or Outcome("lost", note="firecell lost track of this job.")
        finally:
            del self._running[job.name]
            job.announce()

    async def _outcome(self, job: Job, command: Command | None) -> Outcome | None:
        """None if the job never started."""
        polls_left = (job.row.timeout_s + scaled(_OVERDUE_S)) // _POLL_S
        while polls_left >= 0:
            polls_left -= 1
            next_poll = anyio.current_time() + _POLL_S
            try:
                report = await self._poll(job, command)
            except RefusedError as error:
                if job.started:
                    return Outcome("lost", note="The machine no longer knows this job.")
                job.refusal = explain_refusal(error)
                return None
            except FirecellError as error:
                if self._machine.finished:
                    return Outcome("lost", note=error.message)
            else:
                job.started = True
                if report.end is not None:
                    return Outcome.of(report)
            job.announce()
            # An agent that answers early, again and again, must not keep the daemon busy.
            await anyio.sleep_until(next_poll)
        await self._kill(job)
        return Outcome("timed_out", note="The machine did not confirm that the command has ended.")

    async def _poll(self, job: Job, command: Command | None) -> JobReport:
        async def poll(agent: Agent) -> JobReport:
            if command is not None and not (job.started or job.kill_wanted):
                report = await agent.start(job.name, command, _POLL_S)
            else:
                if job.kill_wanted:
                    await agent.signal(job.name, "KILL")
                report = await agent.wait(job.name, _POLL_S)
            if report.end is not None:
                agent.forget(job.name)
            return report

        return await self._machine.ask(poll, wake=False)

    async def _record(self, job: Job, outcome: Outcome) -> None:
        fields, output = outcome.dump()
        await self._store.run(tables.end_job, job.row.machine_id, job.name, fields, output)
        self._unpruned_bytes += len(output) + _BYTES_PER_ROW
        if self._unpruned_bytes > _PRUNE_EVERY_BYTES:
            self._unpruned_bytes = 0
            await self._store.run(tables.prune_jobs, job.row.machine_id)
