"""Running commands, and waiting for them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import anyio

from sandbox_core.api.jobs import Exec, JobResult, ReadJob, SendToJob
from sandbox_core.errors import FirecellError, HostFullError
from sandbox_core.guest.agent.protocol import RefusedError
from sandbox_core.guest.client import new_once
from sandbox_core.machines.follower import Job
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.outcome import Offsets, Outcome, gap_in
from sandbox_core.operations.base import Call, operation

_PROGRESS_INTERVAL_S = 2
_REPLY_WAIT_S = 30
_SIGNAL_WAIT_S = 5
_PAGE_BYTES = 10_000
_REPLY_BYTES = 8_000


@operation
async def exec_command(call: Call, request: Exec) -> JobResult:
    entry = await call.use(request.machine, request.user)
    job = await entry.jobs.start_once(request, call.caller.who)
    call.job = job.name
    try:
        await _wait(call, entry.machine, job, request.wait_s, quiet_after_bytes=0)
        if job.outcome is not None and job.outcome.status == "not_started":
            return await exec_command(
                call, request
            )  # This is a retry, and the first try never ran.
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
        if job.delay is None:
            with _unless_held(entry.machine):
                await entry.machine.wake(while_held=True)
        if offsets != (None, None) and _has_a_page(await _outcome(entry.machine, job), offsets):
            wait_s = 0
    seen_bytes = job.shown_bytes if request.stdout_offset is None else request.stdout_offset
    await _wait(call, entry.machine, job, wait_s, quiet_after_bytes=seen_bytes + 1)
    return await _result(entry.machine, job, offsets)


@contextmanager
def _unless_held(machine: Machine) -> Iterator[None]:
    """For a machine whose agent has no room to answer. The job's result then says so."""
    try:
        yield
    except HostFullError:
        if not machine.is_held:
            raise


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
        if signal == "KILL" and job.outcome is None:
            job.want_killed()  # Even if the guest hangs.
        await machine.ask(lambda agent: agent.signal(job.name, signal, signalling), while_held=True)
        if job.outcome is not None:
            notes.append(
                "The job had already ended. The signal went to anything that it left running."
            )
    wait_s = _REPLY_WAIT_S if job.row.interactive else _SIGNAL_WAIT_S
    await _wait(call, machine, job, wait_s, quiet_after_bytes=0)
    outcome = await _outcome(machine, job)
    if not job.row.interactive:
        result = await _shown(job, outcome, (None, None))
    else:
        # The reply is at the end, and must not wait behind pages of what came before it.
        unseen = job.shown_bytes
        start = max(unseen, outcome.stdout.size_bytes - _REPLY_BYTES)
        result = await _shown(job, outcome, (start, None))
        if start > unseen:
            result = result.model_copy(update={"stdout_gap": gap_in(outcome.stdout, unseen, start)})
    return result.model_copy(update={"notes": notes + result.notes})


async def _wait(
    call: Call, machine: Machine, job: Job, wait_s: float, quiet_after_bytes: int
) -> None:
    """Until the job ends or `wait_s` is up, or, if it has a terminal, until it waits for input."""
    started = anyio.current_time()
    if job.outcome is not None:
        return
    while job.outcome is None and not (machine.is_leaving and job.started):
        left_s = (
            started + wait_s - anyio.current_time()
            if job.started or machine.suspended or job.delay
            else math.inf
        )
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
        # After a crash, a rollback brings the machine back.
        gone = machine.destroyed or (machine.finished and job.row.undo_bundle is None)
        if (gone or machine.unresponsive) and not (job.outcome and job.outcome.end):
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
    if job.outcome is not None:
        return job.outcome
    if machine.suspended and not machine.is_held:
        note = job.delay or "Another call has suspended the machine. read_job wakes it."
        return Outcome("running", note=note)
    outcome = Outcome("running")
    if not (machine.finished and job.row.undo_bundle):
        # If it is refused, it has ended meanwhile and the guest has dropped it.
        with suppress(RefusedError), _unless_held(machine):
            report = await machine.ask(lambda agent: agent.read(job.name), while_held=True)
            outcome = job.complete(Outcome.of(report))
    if job.row.undo_bundle:  # Its end is not a result until any rollback has been made.
        outcome = replace(outcome, status="running", end=None)
    if outcome.end is not None:
        return outcome
    why = job.delay or (machine.error().message if machine.is_held else None)
    return job.outcome or replace(outcome, note=why)


async def _result(machine: Machine, job: Job, offsets: Offsets) -> JobResult:
    return await _shown(job, await _outcome(machine, job), offsets)


async def _shown(job: Job, outcome: Outcome, offsets: Offsets) -> JobResult:
    result = await outcome.result(job.name, offsets, job.secrets)
    job.shown_bytes = max(job.shown_bytes, result.next_stdout_offset)
    return result
