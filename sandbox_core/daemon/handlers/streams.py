"""The exact streams of jobs. The guest has those of a running job, and its outcome the rest."""

from contextlib import suppress
from dataclasses import replace

import anyio

from policies.output import Capture
from sandbox_core.api import Result
from sandbox_core.api import streams as api
from sandbox_core.daemon.call import Call, handlers
from sandbox_core.daemon.handlers.jobs import run_job, shown, wait_for
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.kept import is_in_the_gap, read_from
from sandbox_core.guest.agent.protocol import MAX_CHUNK_BYTES, RefusedError
from sandbox_core.guest.client import ANSWER_TIMEOUT_S, OutputChunk
from sandbox_core.machines.jobs.job import POLL_S, Job
from sandbox_core.machines.jobs.outcome import Outcome
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.state import SUSPENDED

_Offsets = tuple[int, int]
# A job waits for its reader, so a sound guest has far less than this left when the job ends.
_MAX_BEHIND_BYTES = 32 * MAX_CHUNK_BYTES


@handlers.add
async def start_job(call: Call, request: api.StartJob) -> api.StartedJob:
    async def answer(machine: Machine, job: Job) -> api.StartedJob:
        if request.wait_s or job.outcome is not None:
            first = await _output(call, machine, job, (0, 0), request.reader, request.wait_s)
        else:
            first = api.JobOutput(job=job.name, next_stdout_offset=0, next_stderr_offset=0)
        return api.StartedJob(**dict(first), pid=job.pid)

    if request.lasting_credentials:
        call.caller.check_operator()
    return await run_job(call, request, 0, answer)


@handlers.add
async def read_output(call: Call, request: api.ReadOutput) -> api.JobOutput:
    machine = await _allowed(call, request.machine)
    job, offsets = (
        await machine.jobs.get(request.job),
        (request.stdout_offset, request.stderr_offset),
    )
    return await _output(call, machine, job, offsets, request.reader, request.wait_s)


async def _allowed(call: Call, name: str) -> Machine:
    """As `Call.use`, but the machine keeps its notes for a call whose result is looked at."""
    machine = call.look_at(name)
    (await call.limits()).check_boundary(machine.boundary)
    return machine


async def _output(
    call: Call, machine: Machine, job: Job, offsets: _Offsets, reader: str | None, wait_s: float
) -> api.JobOutput:
    chunk = None
    if job.outcome is None:
        chunk = await _while_running(call, machine, job, offsets, reader, wait_s)
    if (outcome := job.outcome) is not None and chunk is None:
        chunk = await _once_ended(machine, job.name, outcome, offsets, reader)
    streams = chunk.streams if chunk else [(offset, b"") for offset in offsets]
    (stdout_start, stdout), (stderr_start, stderr) = streams
    end, notes = None, []
    if outcome is not None and chunk is not None and chunk.ended:
        nothing = Capture(b"", b"", 0)
        result = await shown(call, machine, job, replace(outcome, stdout=nothing, stderr=nothing))
        end, notes = api.JobEnding.model_validate(result, from_attributes=True), result.notes
    return api.JobOutput(
        job=job.name,
        stdout=stdout,
        stderr=stderr,
        next_stdout_offset=stdout_start + len(stdout),
        next_stderr_offset=stderr_start + len(stderr),
        missed_bytes=stdout_start + stderr_start - sum(offsets),
        end=end,
        notes=notes,
    )


async def _while_running(
    call: Call, machine: Machine, job: Job, offsets: _Offsets, reader: str | None, wait_s: float
) -> OutputChunk | None:
    """None if the machine is suspended, or the guest no longer has the job."""
    chunk = None
    is_suspended = machine.lifecycle.state in SUSPENDED
    try:
        with anyio.move_on_after(wait_s + (0 if is_suspended else 2 * ANSWER_TIMEOUT_S)):
            chunk = await machine.supervisor.ask(
                lambda agent: agent.read_attached(job.name, offsets, reader, wait_s), wake=False
            )
    except (RefusedError, FirecellError) as error:
        is_unknown = isinstance(error, RefusedError) and error.reason == "unknown_job"
        if is_unknown or isinstance(error, FirecellError):  # Its owner is about to say why.
            await wait_for(call, machine, job, POLL_S)
        if job.outcome is None and not is_unknown:
            raise
    if chunk is not None and chunk.ended:
        await wait_for(call, machine, job, POLL_S)
    return chunk


async def _once_ended(
    machine: Machine, job: str, outcome: Outcome, offsets: _Offsets, reader: str | None
) -> OutputChunk:
    places = list(zip((outcome.stdout, outcome.stderr), offsets, strict=True))
    if reader is not None and any(is_in_the_gap(*place) for place in places):
        with suppress(RefusedError, FirecellError):  # The guest keeps more for a reader, if it can.
            chunk = await machine.supervisor.ask(lambda a: a.read_attached(job, offsets, reader, 0))
            if chunk.ended or _nears_the_end(chunk, outcome):
                return chunk
    streams = [read_from(*place, MAX_CHUNK_BYTES) for place in places]
    is_all = all(
        start + len(data) >= kept.size_bytes
        for (start, data), (kept, _) in zip(streams, places, strict=True)
    )
    return OutputChunk(streams, ended=is_all)


def _nears_the_end(chunk: OutputChunk, outcome: Outcome) -> bool:
    """No timeout applies to an ended job, so a guest must not be able to keep its reader."""
    return any(len(data) >= MAX_CHUNK_BYTES for _, data in chunk.streams) and all(
        0 <= kept.size_bytes - start - len(data) <= _MAX_BEHIND_BYTES
        for (start, data), kept in zip(chunk.streams, (outcome.stdout, outcome.stderr), strict=True)
    )


@handlers.add
async def write_input(call: Call, request: api.WriteInput) -> api.InputWritten:
    machine = await _allowed(call, request.machine)
    job = await machine.jobs.get(request.job)
    if job.row.as_root and request.data:
        (await call.limits()).check_root()
    if not job.started:  # The machine was suspended first, and would take the job for an ended one.
        await job.wake_machine()
        await wait_for(call, machine, job, 0)
    try:
        if job.outcome is None:
            state = await machine.supervisor.ask(
                lambda agent: agent.write_attached(
                    job.name, request.writer, request.offset, request.data, request.close, POLL_S
                )
            )
            return api.InputWritten(ready=state.ready, open=state.open)
    except RefusedError as error:
        if error.reason != "unknown_job":
            raise
    return api.InputWritten(ready=True, open=False)


@handlers.add
async def tend_job(call: Call, request: api.TendJob) -> Result:
    machine = call.look_at(request.machine)
    await machine.jobs.get(request.job)
    # A reader's lease stands still in a suspended machine, and an ended job needs nothing.
    with suppress(RefusedError), anyio.move_on_after(2 * ANSWER_TIMEOUT_S):
        if machine.lifecycle.state not in SUSPENDED:
            await machine.supervisor.ask(
                lambda a: a.tend_attached(request.job, request.size, request.reader, request.leave),
                wake=False,
            )
    return Result()


@handlers.add
async def signal_job(call: Call, request: api.SignalJob) -> Result:
    machine = await call.use(request.machine)
    await (await machine.jobs.get(request.job)).signal(request.signal)
    return Result()


@handlers.add
async def list_jobs(call: Call, request: api.ListJobs) -> api.JobList:
    machine = await call.use(request.machine)
    in_guest = await machine.supervisor.ask(lambda agent: agent.list_jobs(), while_held=True)
    commands = {job.name: job.row.command for job in machine.jobs.running()}
    jobs = [
        api.ListedJob(
            job=name,
            command=commands[name],
            pid=pid,
            label=label,
            stdout_bytes=out,
            stderr_bytes=err,
        )
        for name, pid, label, out, err in in_guest.jobs
        if name in commands
    ]
    return api.JobList(jobs=jobs)
