"""The one owner of a job, from its acceptance to its stored result.

    accept   Save the machine if the job may be rolled back, and put the job on record.
    start    Hand the command to the guest, again until the guest is known to have it.
    follow   Poll the guest until the command has ended.
    finish   Roll back if need be, and store the result, however long a full disk delays that.

`run` does the last three in the background, so none of them depends on a caller who is waiting.
"""

import logging
import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

import anyio

from sandbox_core.errors import FirecellError, HostFullError, not_found
from sandbox_core.guest.agent.protocol import MAX_ARGUMENT_BYTES, RefusedError
from sandbox_core.guest.client import ANSWER_TIMEOUT_S, Agent, Command, JobReport, new_once
from sandbox_core.machines.jobs.credentials import JobCredentials
from sandbox_core.machines.jobs.outcome import Outcome
from sandbox_core.machines.jobs.records import JobRecords
from sandbox_core.machines.lifecycle import Lifecycle
from sandbox_core.machines.refusals import explain_refusal, paused
from sandbox_core.machines.saver import NETWORK_NOTE, Saver
from sandbox_core.machines.state import FINISHED, GONE, HELD, SUSPENDED, State
from sandbox_core.machines.supervisor import Supervisor
from sandbox_core.network.traffic import TrafficStats
from sandbox_core.store.tables import JobRow

logger = logging.getLogger(__name__)

# The agent answers at least this often, which is how a hung guest is told from a quiet command.
POLL_S = 5
# The agent enforces timeouts. This long after one, the host stops believing it.
_OVERDUE_S = 60
_REPLY_FIRST_S = 0.005
_FIRST_RETRY_S = 0.5
_MAX_RETRY_S = 5

_ROLLED_BACK = f"Rolled back: the machine is as it was before this command. {NETWORK_NOTE}"
_NOT_ROLLED_BACK = (
    "The rollback FAILED, so what the command did remains: its saved state has been removed from "
    "the firecell home."
)
LOST_TRACK = Outcome("lost", note="firecell lost track of this job.")
_LOST_TO_A_STOP = Outcome(
    "lost", note="The machine restarted, which ended this job. It keeps its disk."
)
_NOT_STARTED = Outcome(
    "not_started",
    note="This command did NOT run: firecell restarted before the machine got it. Run it again, "
    "with the same `request_id` if it had one.",
)

_T = TypeVar("_T")


@dataclass(eq=False, repr=False)
class Job:
    row: JobRow
    credentials: JobCredentials
    _life: Lifecycle
    _supervisor: Supervisor
    _saver: Saver
    _records: JobRecords

    def __post_init__(self) -> None:
        self.name = self.row.name
        # Until the guest is known to have it. It is never stored, since it may hold secrets.
        self._command: Command | None = None
        self._stops_before = self._life.stops
        # Counted by polls, which leaves out any time in which the machine was suspended.
        self._waited_s = 0.0
        self._kill_wanted = False
        # Whether the machine has gone back to a time before its end, which need not be stored.
        self.runs_again = False
        # Whether the guest is known to have had it.
        self.started = True
        self.pid: int | None = None
        self.outcome: Outcome | None = None
        # Set before an `outcome` that has left something running: its row, without the output.
        self.leftover: JobRow | None = None
        # Why it never started.
        self.refusal: FirecellError | None = None
        # Once it has ended: why its rollback, or the record of its end, has to wait.
        self.delay: str | None = None
        # How much of its terminal a caller has been shown.
        self.shown_bytes = 0
        self.traffic_stats = TrafficStats()
        # Set, and replaced, whenever any of the above may have changed.
        self.news = anyio.Event()

    async def accept(self, command: Command, who: str) -> None:
        """Unless this raises, `run` must follow."""
        self._command, self.started = command, False
        trail, leased = self._life.trail, [lease.name for lease in self.credentials.leases] or None
        fields = {
            "user": command.user,
            "command": command.command[:MAX_ARGUMENT_BYTES],
            "command_length": size if (size := len(command.command)) > MAX_ARGUMENT_BYTES else None,
            "language": command.language,
            "context": command.context,
            "credentials": leased,
        }
        trail.record("job_started", who=who, job=self.name, **fields)
        for name in self.credentials.used():  # The guest has these, so no later use can be seen.
            trail.record("credential_used", credential=name, job=self.name, delivery="env")
        try:
            if self.row.rollback != "never":
                self.row = self.row._replace(undo_bundle=await self._saver.save_for_rollback())
            await self._records.accept(self.row, self.credentials.to_store())
        except BaseException:
            await self.discard_undo()
            self.refusal = not_found("That job was never started.")
            await self._audit_end()
            if self._life.state in GONE:
                raise self._life.error() from None
            raise

    async def run(self, first_wait_s: float) -> None:
        """`started` is known within `first_wait_s`, unless the machine is suspended or hangs."""
        try:
            self.credentials.end_after(self.row.timeout_s)
            end = await self._start_and_follow(min(first_wait_s, POLL_S))
            await self.credentials.settle()
            await (self._finish(end) if isinstance(end, Outcome) else self._withdraw(end))
            if self.leftover is None:
                self._supervisor.forget_job(self.name)
        except Exception:
            logger.exception("Lost track of %s in %s", self.name, self._life.row.name)
            self.outcome = self.outcome or LOST_TRACK
        finally:
            self.credentials.end()
            self._life.touch()
            self.announce()
        await self._audit_end()

    async def _start_and_follow(self, wait_s: float) -> Outcome | FirecellError:
        """An error says why the guest has refused the command."""
        while self._waited_s < self.row.timeout_s + _OVERDUE_S:
            next_poll = anyio.current_time() + wait_s
            if (end := await self._hear_from_guest(wait_s)) is not None:
                return end
            self.announce()
            # An agent that answers early, again and again, must not keep the daemon busy.
            await anyio.sleep_until(next_poll)
            self._waited_s += 0 if self._life.state in HELD else wait_s
            wait_s = POLL_S
        await self.kill()
        return Outcome("timed_out", note="The machine did not confirm that the command has ended.")

    async def _hear_from_guest(self, wait_s: float) -> Outcome | FirecellError | None:
        """None while it has not ended."""
        life = self._life

        async def request(agent: Agent) -> JobReport | None:
            if self._kill_wanted:
                await agent.signal(self.name, "KILL")
            # A start that went unanswered may have been the very command that rebooted it.
            elif self._command is not None and life.stops == self._stops_before:
                return await self._start(agent, self._command, wait_s)
            return await agent.wait(self.name, wait_s)

        try:
            report = await self._supervisor.ask(request, wake=False, while_held=True)
        except RefusedError as error:
            return self._unknown_to_guest(error)
        except FirecellError as error:
            if life.state is State.STOPPED:
                return _LOST_TO_A_STOP
            # A rollback needs no help from the guest, so it is a way out of one that hangs.
            if life.state in FINISHED or (self._kill_wanted and self.row.undo_bundle):
                return Outcome("lost", note=error.message)
            self._waited_s += ANSWER_TIMEOUT_S
            return None
        if report is None:
            return None
        self._command, self.started, self.pid = None, True, report.pid
        return None if report.end is None else Outcome.of(report)

    async def _start(self, agent: Agent, command: Command, wait_s: float) -> JobReport | None:
        """The agent starts a name only once, so this is safe to repeat."""
        if self._life.state not in HELD:
            return await agent.start(self.name, command, wait_s)
        with suppress(RefusedError):  # It must wait for room, unless an earlier try got through.
            return await agent.wait(self.name, wait_s)
        return None

    def _unknown_to_guest(self, error: RefusedError) -> Outcome | FirecellError:
        if self._life.stops != self._stops_before:
            return _LOST_TO_A_STOP
        if self.started:
            return Outcome("lost", note="The machine went back to a time without this job.")
        if self._command is not None:
            return explain_refusal(error)
        return _NOT_STARTED if error.reason == "unknown_job" else Outcome("lost")

    async def _withdraw(self, refusal: FirecellError) -> None:
        if self.row.undo_bundle is not None:  # That nothing ran is only the guest's word.
            await self._finish_undoable(self.row.undo_bundle, Outcome("killed"))
        await self._persist(lambda: self._records.remove(self.name))
        self.refusal = refusal

    async def _finish(self, outcome: Outcome) -> None:
        if outcome is not _NOT_STARTED:
            outcome = self._with_what_the_host_saw(outcome)
        if self.row.undo_bundle is not None:
            outcome = await self._finish_undoable(self.row.undo_bundle, outcome)
            self.leftover, self.outcome = await self._row_if_left_running(outcome), outcome
        else:
            # The result goes out meanwhile. Until it is stored the guest still has it too.
            self.leftover, self.outcome = await self._row_if_left_running(outcome), outcome
            self.announce()
            await anyio.sleep(_REPLY_FIRST_S)
            await self._store(outcome)

    async def _row_if_left_running(self, outcome: Outcome) -> JobRow | None:
        if not outcome.left_running:
            return None
        text, _ = (await outcome.masked(self._life.secrets)).dump()
        return self.row._replace(undo_bundle=None, outcome=text, left_running=True)

    async def _finish_undoable(self, undo: str, outcome: Outcome) -> Outcome:
        """Nobody sees the outcome, and no other work begins, until any rollback has been made."""
        if self.row.rollback == "always" or not outcome.succeeded:
            why = "The machine crashed or hung." if outcome.status == "lost" else outcome.note
            undone = replace(outcome, rolled_back=True, note=f"{why or ''} {_ROLLED_BACK}".strip())
            # Stored with the change itself, since the guest that knew the outcome is then gone.
            ending = self._records.ending(self.name, await undone.masked(self._life.secrets))
            if await self._persist(lambda: self._saver.roll_back(undo, ending)):
                await self.discard_undo()
                await self._records.prune_after(undone)
                return undone
            if self._life.state not in GONE:
                outcome = replace(outcome, note=_NOT_ROLLED_BACK)
        await self._store(outcome)
        await self.discard_undo()
        return outcome

    async def _store(self, outcome: Outcome) -> None:
        masked = await outcome.masked(self._life.secrets)
        await self._persist(lambda: self._records.end(self.name, masked))
        await self._records.prune_after(outcome)

    async def _persist(self, step: Callable[[], Awaitable[_T]]) -> _T | None:
        """Repeat a step of the job's end until it works, or is of no more use."""
        gap_s = _FIRST_RETRY_S
        while not (self._life.state in GONE or self.runs_again):
            try:
                return await step()
            except (FirecellError, OSError, sqlite3.Error) as error:
                delay = (
                    f"`{self.name}` has ended, and has yet to be recorded or rolled back. "
                    f"{self._records.remedy(error)}"
                )
                if delay != self.delay:
                    logger.warning("Could not end %s yet: %r", self.name, error)
                    self.delay = delay
                    self.announce()
            await anyio.sleep(gap_s)
            gap_s = min(2 * gap_s, _MAX_RETRY_S)
        return None

    async def _audit_end(self) -> None:
        if self._life.state is not State.MIGRATED:  # Then it goes on at another node.
            outcome = self.outcome
            fields = await outcome.summary(self._life.secrets) if outcome else {"status": "refused"}
            self._life.trail.record("job_ended", job=self.name, **fields)

    def _with_what_the_host_saw(self, outcome: Outcome) -> Outcome:
        traffic = self.traffic_stats.traffic()
        if used := self.credentials.used():
            traffic = traffic.model_copy(update={"credentials_used": used})
        if not self.credentials.can_be_redacted:
            outcome = outcome.without_text()
        return replace(outcome, traffic=traffic, more_notes=tuple(self.credentials.notes))

    def announce(self) -> None:
        self.news.set()
        self.news = anyio.Event()

    async def discard_undo(self) -> None:
        if self.row.undo_bundle is not None:
            await self._saver.discard(self.row.undo_bundle)

    def on_going_back(self) -> None:
        """The guest is as it was earlier, and would take a repeated start for a new job."""
        self._command, self.started, self._waited_s = None, True, 0

    def want_killed(self) -> bool:
        """Returns whether that is news. Its credentials do not wait for the guest to comply."""
        is_news = self.outcome is None and not self._kill_wanted
        if is_news:
            self._kill_wanted = True
            self.credentials.end()
        return is_news

    async def record_kill(self) -> None:
        """Or a guest that ignores it would have its placeholders back from the next daemon."""
        self.want_killed()
        if self.credentials.lasting:
            with anyio.CancelScope(shield=True):
                await self._records.set_placeholders_revoked(self.name, True)

    async def kill(self) -> None:
        """If this comes too early or is not heard, the next poll repeats it."""
        await self.record_kill()
        with suppress(FirecellError, RefusedError):
            await self._supervisor.ask(
                lambda agent: agent.signal(self.name, "KILL"), wake=False, while_held=True
            )

    async def signal(self, signal: str) -> None:
        if signal == "KILL":
            await self.record_kill()  # Even if the guest hangs.
        once = new_once()
        await self._supervisor.ask(
            lambda agent: agent.signal(self.name, signal, once), while_held=True
        )

    async def write_stdin(self, data: bytes, *, close: bool) -> None:
        once = new_once()
        await self._supervisor.ask(lambda agent: agent.write_stdin(self.name, data, close, once))

    async def wake_machine(self) -> None:
        """So that the job goes on. If the machine is held, `so_far` says so."""
        try:
            if self.outcome is None and self.delay is None:
                await self._supervisor.wake(while_held=True)
        except HostFullError:
            if self._life.state not in HELD:
                raise

    async def so_far(self) -> Outcome:
        life, outcome = self._life, Outcome("running")
        if self.outcome is not None:
            return self.outcome
        if life.state in SUSPENDED - HELD:
            note = self.delay or "Another call has suspended the machine. read_job wakes it."
            note = paused(life.row.name).message if life.row.pause_rank else note
            return replace(outcome, note=note)
        try:
            awaits_rollback = life.state in FINISHED and self.row.undo_bundle
            # Asking would count as a use, and end a pause that came after this call began.
            if not awaits_rollback and life.state is not State.HELD_PAUSED:
                report = await self._supervisor.ask(lambda a: a.read(self.name), while_held=True)
                outcome = self._with_what_the_host_saw(Outcome.of(report))
        except RefusedError:
            pass  # It has ended meanwhile, and the guest has dropped it.
        except HostFullError:
            if life.state not in HELD:
                raise
        if self.row.undo_bundle:  # Its end is not a result until any rollback has been made.
            outcome = replace(outcome, status="running", end=None)
        if outcome.end is not None:
            return outcome
        why = self.delay or (life.error().message if life.state in HELD else None)
        return self.outcome or replace(outcome, note=why)
