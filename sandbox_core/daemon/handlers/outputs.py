"""Jobs as a person watches them. Nothing here wakes a machine to read, or counts as its use."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

import anyio

from policies.output import Mask, last_screen, show_streams, show_text
from sandbox_core.api import Result
from sandbox_core.api import reports as api
from sandbox_core.daemon.call import Call, handlers
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.protocol import RefusedError
from sandbox_core.machines.jobs.cells import show_cell
from sandbox_core.machines.jobs.job import Job
from sandbox_core.machines.jobs.outcome import Outcome
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.sanitizing import sanitize_in_thread
from sandbox_core.machines.state import State

_SHOWN_CHARS = 60_000
_SCREEN_BYTES = 256 * 1024
_ANSWER_WAIT_S = 5
# A pause is urgent, and what a job has printed is not.
_BEFORE_PAUSE_S = 0.5
_NOT_NOW = "The machine is not running or does not answer, so later output cannot be read now."
_WITHHELD = "Its output is withheld, since it was given a secret itself."


class Outputs:
    def __init__(self) -> None:
        # Only the guest has a running job's output, and a paused guest cannot be asked.
        self._at_pause = WeakKeyDictionary[Job, Outcome]()
        # Consoles take turns, so that they leave a thread for the results of commands.
        self.sanitizing = anyio.Lock()

    async def keep_for_a_pause(self, machine: Machine) -> None:
        with anyio.move_on_after(_BEFORE_PAUSE_S):
            for job in machine.jobs.running():
                if (outcome := await _from_guest(machine, job)) is not None:
                    self._at_pause[job] = outcome

    async def latest(self, machine: Machine, job: Job) -> Outcome | None:
        if job.outcome is not None and not job.outcome.left_running:
            return job.outcome
        if not machine.row.pause_rank:
            self._at_pause.pop(job, None)
        return await _from_guest(machine, job) or job.outcome or self._at_pause.get(job)


async def _from_guest(machine: Machine, job: Job) -> Outcome | None:
    if machine.lifecycle.state is not State.RUNNING:
        return None
    with anyio.move_on_after(_ANSWER_WAIT_S), suppress(FirecellError, RefusedError):
        report = await machine.supervisor.ask(lambda agent: agent.read(job.name), wake=False)
        if job.outcome is not None:  # Once a lease has ended, nothing can redact its secret.
            return None if job.row.delivery == "env" else job.outcome.with_leftovers(report)
        # Its end is not a result until its owner has made any rollback.
        outcome = replace(Outcome.of(report), status="running", end=None)
        can_show = job.credentials.can_be_redacted
        return outcome if can_show else replace(outcome.without_text(), note=_WITHHELD)
    return None


@handlers.add
async def show_output(call: Call, request: api.ShowOutput, outputs: Outputs) -> api.ShownOutput:
    machine = call.look_at(request.machine)
    job = await machine.jobs.get(request.job)
    known = await outputs.latest(machine, job)
    outcome = known or Outcome("running", note=_NOT_NOW)
    shown = api.ShownOutput(
        status=outcome.status,
        is_live=outcome.status == "running" or outcome.left_running,
        has_terminal=job.row.interactive,
        size_bytes=outcome.stdout.size_bytes + outcome.stderr.size_bytes,
        notes=[outcome.note] if outcome.note else [],
    )
    if known is None or (shown.is_live and shown.size_bytes == request.seen_bytes):
        return shown
    as_screen = shown.has_terminal and not request.as_log
    async with outputs.sanitizing:
        stdout, stderr = await sanitize_in_thread(
            as_text, outcome, as_screen, shown.is_live, machine.lifecycle.secrets
        )
    return shown.model_copy(update={"stdout": stdout, "stderr": stderr})


def as_text(
    outcome: Outcome, as_screen: bool, is_live: bool, secrets: Sequence[str]
) -> tuple[str, str]:
    """Blocks. Secrets are masked first, since redrawing could leave a part of one."""
    mask = Mask(secrets)
    stdout, stderr = mask.capture(outcome.stdout), mask.capture(outcome.stderr)
    if as_screen and stdout.head:
        data = stdout.tail if stdout.dropped_bytes else stdout.head + stdout.tail
        data = mask.feed(data) if is_live and secrets else data
        return show_text(last_screen(data[-_SCREEN_BYTES:]), _SHOWN_CHARS, secrets)[0], ""
    out, err = show_streams(
        stdout,
        stderr,
        stdout_offset_bytes=None,
        stderr_offset_bytes=None,
        finished=not is_live,
        budget_chars=_SHOWN_CHARS,
        secrets=secrets,
    )
    if outcome.end is None or outcome.end.cell is None:
        return out.text, err.text
    cell, _, _ = show_cell(outcome.end.cell, secrets)
    error = cell.get("error")
    return out.text + (cell.get("result") or ""), err.text + (error.traceback if error else "")


@handlers.add
async def stop_job(call: Call, request: api.StopJob) -> Result:
    machine = call.find(request.machine)
    job = await machine.jobs.get(request.job)
    if job.outcome is None and machine.row.pause_rank:
        await job.record_kill()
        return Result(notes=["The job will be killed when the machine is resumed."])
    if job.outcome is None or job.outcome.left_running:
        await job.signal("KILL")
    return Result()
