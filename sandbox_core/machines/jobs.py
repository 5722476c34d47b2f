"""The jobs of one machine. Running ones are in memory, and all of them are in the store."""

import logging
import secrets

import anyio.lowlevel

from policies.output import clean_line
from sandbox_core.api.machines import RunningJob
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.protocol import MAX_RUNNING_JOBS, RefusedError
from sandbox_core.guest.client import Command
from sandbox_core.machines.follower import POLL_S, Job
from sandbox_core.machines.keyed_lock import KeyedLock
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.outcome import Outcome
from sandbox_core.machines.refusals import explain_refusal, reused_request_id
from sandbox_core.machines.services import Services
from sandbox_core.store import tables

logger = logging.getLogger(__name__)

_LISTED_COMMAND_CHARS = 120
_PRUNE_EVERY_BYTES = 4 * 1024 * 1024
# What a row counts for, so that many small jobs also lead to pruning.
_BYTES_PER_ROW = 64 * 1024
_LOST_TRACK = Outcome("lost", note="firecell lost track of this job.")


class Jobs:
    def __init__(self, services: Services, machine: Machine) -> None:
        self._services = services
        self._store = services.store
        self._machine = machine
        self._machine_id = machine.row.id
        # A job stays here until its outcome is in the store.
        self._followed: dict[str, Job] = {}
        self._requests = KeyedLock[str]()
        self._unpruned_bytes = 0

    def running(self) -> list[Job]:
        return [job for job in self._followed.values() if job.outcome is None]

    def listing(self) -> list[RunningJob]:
        return [RunningJob(job=job.name, command=job.row.command) for job in self.running()]

    async def adopt(self) -> None:
        for row in await self._store.run(tables.running_jobs, self._machine_id):
            self._followed[row.name] = Job(self._machine, row, None)
            self._services.start_soon(self._follow, self._followed[row.name], POLL_S)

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

    async def start_once(
        self, command: Command, wait_s: float, request_id: str, digest: str
    ) -> Job:
        async with self._requests.hold(request_id):
            found = await self._store.run(tables.job_of_request, self._machine_id, request_id)
            if found is None:
                return await self.start(command, wait_s, request_id, digest)
        if found[1] != digest:
            raise reused_request_id()
        return await self.get(found[0])

    async def start(
        self,
        command: Command,
        wait_s: float,
        request_id: str | None = None,
        digest: str | None = None,
    ) -> Job:
        """`job.started` is known within `wait_s`."""
        await self._machine.wake()
        if len(self.running()) >= MAX_RUNNING_JOBS:
            raise explain_refusal(RefusedError("too_many_jobs"))
        row = tables.JobRow(
            machine_id=self._machine_id,
            # Random, so that no name comes round again after the guest has been rolled back.
            name=f"job-{secrets.token_hex(5)}",
            command=clean_line(command.command[: 2 * _LISTED_COMMAND_CHARS], _LISTED_COMMAND_CHARS)[
                0
            ],
            timeout_s=command.timeout_s,
            interactive=command.interactive,
            as_root=command.user == "root",
            request_id=request_id,
            request_digest=digest,
        )
        job = self._followed[row.name] = Job(self._machine, row, command)
        try:
            await self._store.run(tables.add_job, row)
        except BaseException:
            del self._followed[row.name]
            if self._machine.finished:
                raise self._machine.error() from None
            raise
        self._services.start_soon(self._follow, job, wait_s)
        return job

    def kill_soon(self, job: Job) -> None:
        """For a caller that cannot wait, because it has been cancelled."""
        if job.outcome is None and not job.kill_wanted:
            job.kill_wanted = True
            self._services.start_soon(job.kill)

    async def _follow(self, job: Job, first_wait_s: float) -> None:
        try:
            job.outcome = await job.follow(first_wait_s)
            if job.outcome is None:
                await self._store.run(tables.remove_job, self._machine_id, job.name)
            else:
                # The result goes out meanwhile. Until it is stored the guest still has it too.
                job.announce()
                await anyio.lowlevel.checkpoint()
                await self._record(job.name, job.outcome)
                self._machine.forget_job(job.name)
        except Exception:
            logger.exception("Lost track of %s in %s", job.name, self._machine.name)
            job.outcome = job.outcome or _LOST_TRACK
        finally:
            del self._followed[job.name]
            job.announce()

    async def _record(self, name: str, outcome: Outcome) -> None:
        fields, output = outcome.dump()
        await self._store.run(tables.end_job, self._machine_id, name, fields, output)
        self._unpruned_bytes += len(output) + _BYTES_PER_ROW
        if self._unpruned_bytes > _PRUNE_EVERY_BYTES:
            self._unpruned_bytes = 0
            await self._store.run(tables.prune_jobs, self._machine_id)
