"""Running commands, and waiting for them."""

import math
from contextlib import suppress

import anyio

from sandbox_core.api.jobs import Exec, JobResult, ReadJob, SendToJob
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.protocol import RefusedError
from sandbox_core.guest.client import Command, new_once
from sandbox_core.machines.follower import Job
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.outcome import Offsets, Outcome
from sandbox_core.operations.base import Call, operation

_PROGRESS_INTERVAL_S = 2
_REPLY_WAIT_S = 30
_SIGNAL_WAIT_S = 5
_PAGE_BYTES = 10_000


@operation
async def exec_command(call: Call, request: Exec) -> JobResult:
    entry = await call.use(request.machine, request.user)
    command = Command(
        request.command,
        user=request.user,
        cwd=request.cwd,
        env=request.env,
        stdin=request.stdin.encode(),
        interactive=request.interactive,
        timeout_s=request.timeout_s,
        shell=request.shell,
    )
    first_wait_s = 0 if request.interactive else request.wait_s
    if request.request_id is None:
        job = await entry.jobs.start(command, first_wait_s)
    else:
        job = await entry.jobs.start_once(
            command, first_wait_s, request.request_id, request.digest()
        )
    try:
        await _wait(call, entry.machine, job, request.wait_s, quiet_after_bytes=0)
        return await _result(entry.machine, job, (None, None))
    except FirecellError:
        if not job.started and request.request_id is None:
            entry.jobs.kill_soon(job)  # Or it could start later, beside the caller's retry.
        raise
    except BaseException:
        if request.request_id is None and not call.daemon.stopping:
            entry.jobs.kill_soon(job)
        raise


@operation
async def read_job(call: Call, request: ReadJob) -> JobResult:
    entry = await call.use(request.machine)
    job = await entry.jobs.get(request.job)
    offsets = (request.stdout_offset, request.stderr_offset)
    wait_s = request.wait_s
    if job.outcome is None:
        await entry.machine.wake()
        if offsets != (None, None) and _has_a_page(await _outcome(entry.machine, job), offsets):
            wait_s = 0
    seen_bytes = job.shown_bytes if request.stdout_offset is None else request.stdout_offset
    await _wait(call, entry.machine, job, wait_s, quiet_after_bytes=seen_bytes + 1)
    return await _result(entry.machine, job, offsets)


def _has_a_page(outcome: Outcome, offsets: Offsets) -> bool:
    return any(
        offset is not None and capture.size_bytes - offset >= _PAGE_BYTES
        for offset, capture in zip(offsets, (outcome.stdout, outcome.stderr), strict=True)
    )


@operation
async def send_to_job(call: Call, request: SendToJob) -> JobResult:
    entry = await call.use(request.machine)
    job = await entry.jobs.get(request.job)
    machine, data, signal = entry.machine, request.stdin.encode(), request.signal
    if job.row.as_root and data:
        await call.use(request.machine, "root")
    typing, signalling = new_once(), new_once()
    notes = []
    if job.outcome is not None and data:
        notes.append("The job had already ended, so it did not get this input.")
    elif job.outcome is None and (data or request.close_stdin):
        await machine.ask(
            lambda agent: agent.write_stdin(job.name, data, request.close_stdin, typing)
        )
    if signal is not None:
        await machine.ask(lambda agent: agent.signal(job.name, signal, signalling))
        if job.outcome is not None:
            notes.append(
                "The job had already ended. The signal went to anything that it left running."
            )
    wait_s = _REPLY_WAIT_S if job.row.interactive else _SIGNAL_WAIT_S
    await _wait(call, machine, job, wait_s, quiet_after_bytes=0)
    result = await _result(machine, job, (job.shown_bytes if job.row.interactive else None, None))
    return result.model_copy(update={"notes": notes + result.notes})


async def _wait(
    call: Call, machine: Machine, job: Job, wait_s: float, quiet_after_bytes: int
) -> None:
    """Until the job ends or `wait_s` is up, or, if it has a terminal, until it waits for input."""
    started = anyio.current_time()
    if job.outcome is not None:
        return
    while job.outcome is None:
        left_s = started + wait_s - anyio.current_time() if job.started else math.inf
        if left_s <= 0:
            return
        step_s = min(left_s, _PROGRESS_INTERVAL_S)
        with anyio.move_on_after(step_s) as step:
            if job.started and job.row.interactive:
                if await _is_waiting_for_input(machine, job, step_s, quiet_after_bytes):
                    return
            else:
                await job.news.wait()
        if job.refusal is not None:
            raise job.refusal
        if (machine.finished or machine.unresponsive) and not (job.outcome and job.outcome.end):
            raise _cut_off(machine, job)
        if step.cancelled_caught and job.outcome is None:
            await call.progress(f"{job.name} is running ({anyio.current_time() - started:.0f} s)")


async def _is_waiting_for_input(
    machine: Machine, job: Job, wait_s: float, after_bytes: int
) -> bool:
    """False only if the job has news. The caller sets the deadline."""
    news = job.news
    with suppress(RefusedError):  # It has ended, and the follower is about to say so.
        if (
            await machine.ask(lambda agent: agent.wait(job.name, wait_s, after_bytes), wake=False)
        ).quiet:
            return True
    await news.wait()
    return False


def _cut_off(machine: Machine, job: Job) -> FirecellError:
    error = machine.error()
    if machine.finished:
        return error
    fate = f"goes on as `{job.name}`" if job.started else "may have begun"
    return FirecellError(error.code, f"{error.message} If it recovers, the command {fate}.")


async def _outcome(machine: Machine, job: Job) -> Outcome:
    if job.outcome is None:
        try:
            return Outcome.of(await machine.ask(lambda agent: agent.read(job.name)))
        except RefusedError:
            pass  # It has ended meanwhile, and the guest has dropped it.
    return job.outcome or Outcome("running")


async def _result(machine: Machine, job: Job, offsets: Offsets) -> JobResult:
    result = await (await _outcome(machine, job)).result(job.name, offsets)
    job.shown_bytes = max(job.shown_bytes, result.next_stdout_offset)
    return result
