"""Running commands, and waiting for them. A call only watches a job, and can leave at any time."""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import anyio

from policies.network.access import without_asking
from sandbox_core.api.jobs import AnyCommand, Exec, JobResult, ReadJob, SendToJob
from sandbox_core.daemon.call import Call, handlers
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.protocol import RefusedError
from sandbox_core.machines.jobs.cells import fetch_pictures
from sandbox_core.machines.jobs.job import Job
from sandbox_core.machines.jobs.outcome import Offsets, Outcome, gap_in
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.state import FINISHED, GONE, SUSPENDED, State

_PROGRESS_INTERVAL_S = 2
_REPLY_WAIT_S = 30
_SIGNAL_WAIT_S = 5
_PAGE_BYTES = 10_000
_REPLY_BYTES = 8_000

_T = TypeVar("_T")


@handlers.add
async def exec_command(call: Call, request: Exec) -> JobResult:
    async def answer(machine: Machine, job: Job) -> JobResult:
        return await shown(call, machine, job, await job.so_far())

    return await run_job(call, request, request.wait_s, answer)


async def run_job(
    call: Call, request: AnyCommand, wait_s: float, answer: Callable[[Machine, Job], Awaitable[_T]]
) -> _T:
    """Start it, wait, and answer. If its caller cannot find it again, it is killed."""
    machine = await call.use(request.machine, request.user)
    job = await machine.jobs.start(request, call.caller)
    call.job = job.name
    try:
        await wait_for(call, machine, job, wait_s, quiet_after_bytes=0)
        if job.outcome is not None and job.outcome.status == "not_started":
            return await run_job(call, request, wait_s, answer)  # A retry, whose first never ran.
        return await answer(machine, job)
    except BaseException as error:
        # An error names a job that has started. Any other could run later, beside a retry.
        if request.request_id is None and not (job.started and isinstance(error, FirecellError)):
            machine.jobs.abandon(job)
        raise


@handlers.add
async def read_job(call: Call, request: ReadJob) -> JobResult:
    machine = await call.use(request.machine)
    job = await machine.jobs.get(request.job)
    offsets, wait_s = (request.stdout_offset, request.stderr_offset), request.wait_s
    if job.outcome is not None and job.outcome.left_running:
        return await _read_leftovers(call, machine, job, job.outcome, offsets, wait_s)
    await job.wake_machine()
    if offsets != (None, None) and _has_a_page(await job.so_far(), offsets):
        wait_s = 0
    seen_bytes = job.shown_bytes if request.stdout_offset is None else request.stdout_offset
    await wait_for(call, machine, job, wait_s, quiet_after_bytes=seen_bytes + 1)
    return await shown(call, machine, job, await job.so_far(), offsets)


async def _read_leftovers(
    call: Call, machine: Machine, job: Job, ending: Outcome, offsets: Offsets, wait_s: float
) -> JobResult:
    """A server does not end, so this waits only for a caller who has seen all of its output."""
    leftovers, deadline = machine.jobs.leftovers, anyio.current_time() + wait_s
    outcome = await leftovers.so_far(job.row, ending)
    result = await shown(call, machine, job, outcome, offsets)
    # By the page and not the size, since an incomplete last character or secret is held back.
    ends = result.next_stdout_offset, result.next_stderr_offset
    is_new = any(at is not None and end > at for at, end in zip(offsets, ends, strict=True))
    if offsets == (None, None) or is_new or not outcome.left_running:
        return result
    seen_bytes = outcome.stdout.size_bytes + outcome.stderr.size_bytes
    while (left_s := deadline - anyio.current_time()) > 0:
        if await leftovers.has_news(job.name, seen_bytes, min(left_s, _PROGRESS_INTERVAL_S)):
            outcome = await leftovers.so_far(job.row, ending)
            return await shown(call, machine, job, outcome, offsets)
        await call.progress(f"{job.name} has printed nothing new")
    return result


def _has_a_page(outcome: Outcome, offsets: Offsets) -> bool:
    return any(
        offset is not None and capture.size_bytes - offset >= _PAGE_BYTES
        for offset, capture in zip(offsets, (outcome.stdout, outcome.stderr), strict=True)
    )


@handlers.add
async def send_to_job(call: Call, request: SendToJob) -> JobResult:
    machine = await call.use(request.machine)
    job, data, notes = await machine.jobs.get(request.job), request.stdin.encode(), []
    if job.row.as_root and data:
        (await call.limits()).check_root()
    if job.outcome is not None and data:
        notes.append("The job had already ended, so it did not get this input.")
    elif job.outcome is None and (data or request.close_stdin):
        await job.write_stdin(data, close=request.close_stdin)
    ending = job.outcome
    if request.signal is not None:
        await job.signal(request.signal)
        if ending is not None and ending.left_running:
            with anyio.move_on_after(_SIGNAL_WAIT_S):
                await machine.jobs.wait_for_leftovers(job.name)
        elif ending is not None:
            notes.append(
                "The job had already ended. The signal went to anything that it left running."
            )
    wait_s = _REPLY_WAIT_S if job.row.interactive else _SIGNAL_WAIT_S
    await wait_for(call, machine, job, wait_s, quiet_after_bytes=0)
    outcome = await job.so_far()
    if ending is not None and ending.left_running:
        outcome = await machine.jobs.leftovers.so_far(job.row, ending)
        notes += [] if outcome.left_running else ["What it left running has ended."]
    if not job.row.interactive:
        result = await shown(call, machine, job, outcome)
    else:
        # The reply is at the end, and must not wait behind pages of what came before it.
        unseen = job.shown_bytes
        start = max(unseen, outcome.stdout.size_bytes - _REPLY_BYTES)
        result = await shown(call, machine, job, outcome, (start, None))
        if start > unseen:
            result = result.model_copy(update={"stdout_gap": gap_in(outcome.stdout, unseen, start)})
    return result.model_copy(update={"notes": notes + result.notes})


async def wait_for(
    call: Call, machine: Machine, job: Job, wait_s: float, quiet_after_bytes: int | None = None
) -> None:
    """Until the job ends or `wait_s` is up, or, if it has a terminal, until it waits for input."""
    life, began = machine.lifecycle, anyio.current_time()
    while job.outcome is None and not (machine.is_leaving and job.started):
        can_answer = job.started or life.state in SUSPENDED or job.delay
        left_s = began + wait_s - anyio.current_time() if can_answer else math.inf
        if left_s <= 0:
            return
        step_s = min(left_s, _PROGRESS_INTERVAL_S)
        with anyio.move_on_after(step_s) as step:
            if job.started and job.row.interactive and quiet_after_bytes is not None:
                if await _is_waiting_for_input(machine, job, step_s, quiet_after_bytes):
                    return
            else:
                await job.news.wait()
        if job.refusal is not None:
            raise job.refusal
        # After a crash, a rollback brings the machine back.
        is_lost = life.state in (GONE if job.row.undo_bundle else FINISHED)
        if (is_lost or life.state is State.UNRESPONSIVE) and not (job.outcome and job.outcome.end):
            raise _cut_off(machine, job)
        if step.cancelled_caught and job.outcome is None:
            await call.progress(f"{job.name} is running ({anyio.current_time() - began:.0f} s)")


async def _is_waiting_for_input(
    machine: Machine, job: Job, wait_s: float, after_bytes: int
) -> bool:
    """False only if the job has news. The caller sets the deadline."""
    news = job.news
    with suppress(RefusedError):  # It has ended, and its owner is about to say so.
        report = await machine.supervisor.ask(
            lambda agent: agent.wait(job.name, wait_s, after_bytes), wake=False
        )
        if report.quiet:
            return True
    await news.wait()
    return False


def _cut_off(machine: Machine, job: Job) -> FirecellError:
    error = machine.lifecycle.error()
    if machine.lifecycle.state in FINISHED:
        return error
    fate = f"goes on as `{job.name}`" if job.started else "may have begun"
    return FirecellError(error.code, f"{error.message} If it recovers, the command {fate}.")


async def shown(
    call: Call, machine: Machine, job: Job, outcome: Outcome, offsets: Offsets = (None, None)
) -> JobResult:
    if outcome.traffic.denials and not call.caller.can_ask:
        denials = [
            each.model_copy(update={"remedy": without_asking(each.remedy)})
            for each in outcome.traffic.denials
        ]
        outcome = replace(outcome, traffic=outcome.traffic.model_copy(update={"denials": denials}))
    if not call.caller.operator and (note := _of_leftovers(job, outcome)):
        outcome = replace(outcome, more_notes=(*outcome.more_notes, note))
    result = await outcome.result(job.name, offsets, machine.lifecycle.secrets)
    job.shown_bytes = max(job.shown_bytes, result.next_stdout_offset)
    cell = outcome.end and outcome.end.cell
    if cell and (cell.picture_sizes or cell.pictures_left_out):
        images, notes = await fetch_pictures(machine.supervisor, job.name, cell)
        return result.model_copy(update={"images": images, "notes": result.notes + notes})
    return result


def _of_leftovers(job: Job, outcome: Outcome) -> str | None:
    if outcome.rolled_back or not (outcome.end and outcome.end.processes_left_count):
        return None
    if outcome.end.cell is not None:
        can = "They end with its context, and only a running cell shows their output."
    elif outcome.left_running and job.row.delivery != "env":
        can = "read_job shows their output, and send_to_job with TERM stops them."
    else:
        can = "Their output is discarded unless redirected, and send_to_job with TERM stops them."
    unleased = " They have lost its credentials." if job.row.delivery else ""
    return f"It left processes running under `{job.name}`. {can}{unleased}"
