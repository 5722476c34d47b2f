"""A job that has not ended, and the task that follows it to its end, whoever is waiting."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import anyio

from sandbox_core.deadlines import scaled
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.protocol import RefusedError
from sandbox_core.guest.client import ANSWER_TIMEOUT_S, Agent, Command, JobReport
from sandbox_core.machines.lending import Lent
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.outcome import Outcome
from sandbox_core.machines.refusals import explain_refusal
from sandbox_core.network.traffic import Tally
from sandbox_core.store.tables import JobRow

# The agent answers at least this often, which is how a hung guest is told from a quiet command.
POLL_S = 5
# The agent enforces timeouts. This long after one, the host stops believing it.
_OVERDUE_S = 60
_NO_LONGER_LENT = (
    "This job's credentials are dead: it has been forked or restored, or the daemon has restarted. "
    "Run the command again."
)
_WITHHELD = "Its output is withheld, since the secret that it was given can no longer be redacted."

_LOST_TO_A_STOP = Outcome(
    "lost", note="The machine restarted, which ended this job. It keeps its disk."
)
_NOT_STARTED = Outcome(
    "not_started",
    note="This command did NOT run: firecell restarted before the machine got it. Run it again, "
    "with the same `request_id` if it had one.",
)


class Job:
    def __init__(
        self,
        machine: Machine,
        row: JobRow,
        command: Command | None,
        lent: Lent | None = None,
        *,
        may_be_unsent: bool = False,
    ) -> None:
        """Without a `command` the guest has this job, unless an earlier daemon left it unsent.

        Commands are not stored, since their variables and input may be secret.
        """
        self._machine = machine
        self.row = row
        self.name = row.name
        self._command = command
        # Whether the guest is known to have had it.
        self.started = command is None and not may_be_unsent
        self._stops_before = machine.stops
        self.outcome: Outcome | None = None
        # Why it never started.
        self.refusal: FirecellError | None = None
        self.kill_wanted = False
        # Once it has ended: why its rollback, or the record of its end, has to wait.
        self.delay: str | None = None
        # Whether the machine has gone back to a time before its end.
        self.runs_again = False
        # Counted by polls, which leaves out any time in which the machine was suspended.
        self._waited_s = 0.0
        # How much of its terminal a caller has been shown.
        self.shown_bytes = 0
        self.tally = Tally()
        self.lent = lent or Lent(notes=[_NO_LONGER_LENT] if row.delivery else [])
        # The secret that it was given is known only to the daemon that gave it.
        self._can_be_redacted = lent is not None or row.delivery != "env"
        self.news = anyio.Event()

    @property
    def secrets(self) -> Sequence[str]:
        return self._machine.secrets

    def complete(self, outcome: Outcome) -> Outcome:
        """What the guest has said of it, with what only the host knows."""
        traffic, notes = self.tally.traffic(), tuple(self.lent.notes)
        if used := self.lent.used():
            traffic = traffic.model_copy(update={"credentials_used": used})
        if outcome is _NOT_STARTED:
            return outcome
        if not self._can_be_redacted:
            outcome, notes = outcome.without_text(), (*notes, _WITHHELD)
        return replace(outcome, traffic=traffic, more_notes=notes)

    def want_killed(self) -> None:
        """Its credentials do not wait for the guest to comply."""
        self.kill_wanted = True
        self.lent.end()

    def end_loans(self) -> None:
        self.lent.end()
        if self.row.delivery and _NO_LONGER_LENT not in self.lent.notes:
            self.lent.notes.append(_NO_LONGER_LENT)

    def on_going_back(self) -> None:
        """The guest is as it was earlier, and would take a repeated start for a new job."""
        self._command, self.started = None, True
        self._waited_s = 0

    def announce(self) -> None:
        self.news.set()
        self.news = anyio.Event()

    async def kill(self) -> None:
        """If this comes too early or is not heard, `follow` repeats it."""
        self.want_killed()
        with suppress(FirecellError, RefusedError):
            await self._machine.ask(
                lambda agent: agent.signal(self.name, "KILL"), wake=False, while_held=True
            )

    async def follow(self, first_wait_s: float) -> Outcome | FirecellError:
        """An error says why the job never started."""
        wait_s = min(first_wait_s, POLL_S)
        while self._waited_s < self.row.timeout_s + scaled(_OVERDUE_S):
            next_poll = anyio.current_time() + wait_s
            try:
                report = await self._poll(wait_s)
            except RefusedError as error:
                if self._machine.stops != self._stops_before:
                    return _LOST_TO_A_STOP
                if self.started:
                    return Outcome("lost", note="The machine went back to a time without this job.")
                if self._command is not None:
                    return explain_refusal(error)
                return _NOT_STARTED if error.reason == "unknown_job" else Outcome("lost")
            except FirecellError as error:
                if self._machine.row.state == "stopped":
                    return _LOST_TO_A_STOP
                # A rollback needs no help from the guest, so it is a way out of one that hangs.
                if self._machine.finished or (self.kill_wanted and self.row.undo_bundle):
                    return Outcome("lost", note=error.message)
                self._waited_s += scaled(ANSWER_TIMEOUT_S)
            else:
                if report is not None:
                    self._command, self.started = None, True
                    if report.end is not None:
                        return Outcome.of(report)
            self.announce()
            # An agent that answers early, again and again, must not keep the daemon busy.
            await anyio.sleep_until(next_poll)
            self._waited_s += 0 if self._machine.is_held else wait_s
            wait_s = POLL_S
        await self.kill()
        return Outcome("timed_out", note="The machine did not confirm that the command has ended.")

    async def _poll(self, wait_s: float) -> JobReport | None:
        """None if it has yet to be started, and the machine is held."""

        async def poll(agent: Agent) -> JobReport | None:
            if self.kill_wanted:
                await agent.signal(self.name, "KILL")
            # A start that went unanswered may have been the very command that rebooted it.
            elif self._command is not None and self._machine.stops == self._stops_before:
                if not self._machine.is_held:
                    return await agent.start(self.name, self._command, wait_s)
                with suppress(RefusedError):
                    return await agent.wait(self.name, wait_s)
                return None
            return await agent.wait(self.name, wait_s)

        return await self._machine.ask(poll, wake=False, while_held=True)
