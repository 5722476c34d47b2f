"""What a machine's ended jobs have left running, such as a server that was started with `&`.

A leftover is not a running job: its result stands, its leases have ended, and it neither counts
toward a limit nor keeps anything else from starting. The guest goes on keeping its output. The host
only follows it, so that it can be listed without waking the machine, and stores the last of that
output when it ends.
"""

import logging
import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import anyio

from sandbox_core.concurrency.tasks import Background
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.protocol import MAX_LEFTOVERS, RefusedError
from sandbox_core.guest.client import JobReport
from sandbox_core.machines.jobs.outcome import Outcome
from sandbox_core.machines.jobs.records import JobRecords
from sandbox_core.machines.lifecycle import Lifecycle
from sandbox_core.machines.state import FINISHED, GONE, State
from sandbox_core.machines.supervisor import Supervisor
from sandbox_core.store.tables import JobRow

logger = logging.getLogger(__name__)

_POLL_S = 60
# An agent that answers early, again and again, must not keep the daemon busy.
_MIN_GAP_S = 1
# The agent's own limit, with room for those of whose end we have yet to hear.
_MAX_FOLLOWED = 2 * MAX_LEFTOVERS
# Only the daemon that gave it can redact it, and only for a while.
_WITHHELD = "Its later output is withheld, since it was given a secret itself."


@dataclass(eq=False)
class _Followed:
    row: JobRow
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    ended: anyio.Event = field(default_factory=anyio.Event)


@dataclass(eq=False)
class Leftovers:
    _life: Lifecycle
    _supervisor: Supervisor
    _records: JobRecords
    _background: Background
    _wait_for_any_rollback: Callable[[], Awaitable[None]]

    def __post_init__(self) -> None:
        self._followed: dict[str, _Followed] = {}

    def rows(self) -> list[JobRow]:
        return [each.row for each in self._followed.values()]

    def follow(self, row: JobRow) -> None:
        """`row` is in the store already, and has no output."""
        self.drop(row.name)
        followed = self._followed[row.name] = _Followed(row)
        self._background.start_soon(self._follow, followed)

    def drop(self, name: str) -> None:
        """Stop following it, and leave the store as it is."""
        if (followed := self._followed.pop(name, None)) is not None:
            followed.scope.cancel()
            followed.ended.set()

    async def so_far(self, row: JobRow, outcome: Outcome) -> Outcome:
        """The job's `outcome`, with the output and processes that the guest has now."""
        try:
            report = await self._supervisor.ask(lambda a: a.read(row.name), while_held=True)
        except RefusedError:  # They have just ended, or been lost.
            stored = Outcome.stored_in(await self._records.find(row.name) or row)
            return (stored or outcome).without_leftovers()
        except FirecellError as error:
            return _noted(outcome, f"Its later output cannot be read now. {error.message}")
        if row.delivery == "env":
            is_left = report.end is not None and report.end.left_running
            return _noted(outcome, _WITHHELD) if is_left else outcome.without_leftovers()
        return outcome.with_leftovers(report)

    async def has_news(self, name: str, seen_bytes: int, wait_s: float) -> bool:
        """Whether, within `wait_s`, it ends or its two streams together have more than that."""
        with anyio.move_on_after(wait_s) as waiting, suppress(FirecellError, RefusedError):
            await self._supervisor.ask(  # Its own wait is the longer, so an answer is news.
                lambda agent: agent.wait_for_leftovers(name, wait_s + 1, seen_bytes), wake=False
            )
        return not waiting.cancelled_caught

    async def wait_for_end(self, name: str) -> None:
        if name in self._followed:
            await self._followed[name].ended.wait()

    async def _follow(self, followed: _Followed) -> None:
        name = followed.row.name
        with followed.scope:
            try:
                has_room = len(self._followed) <= _MAX_FOLLOWED
                last = await self._last_outcome(followed.row) if has_room else None
                if self._life.state not in GONE:
                    await self._store_end(name, last)
            except sqlite3.Error as error:  # The next daemon finds it unfinished, and asks again.
                logger.warning("Could not record the end of what %s left: %r", name, error)
            finally:
                if self._followed.get(name) is followed:
                    self.drop(name)

    async def _last_outcome(self, row: JobRow) -> Outcome | None:
        """Fit to be stored, or None if there is no later output to store."""
        while True:
            generation, last = self._life.generation, None
            report = await self._last_report(row.name)
            if report and row.delivery != "env" and (outcome := Outcome.stored_in(row)):
                last = await outcome.with_leftovers(report).masked(self._life.secrets)
            await self._wait_for_any_rollback()
            if self._life.generation == generation:  # Or else they may have come back.
                return last

    async def _last_report(self, name: str) -> JobReport | None:
        """None if the guest has lost them."""
        while True:
            next_poll = anyio.current_time() + _MIN_GAP_S
            try:
                report = await self._supervisor.ask(
                    lambda a: a.wait_for_leftovers(name, _POLL_S), wake=False, while_held=True
                )
                if report.end is None or not report.end.left_running:
                    return report
            except RefusedError:
                return None
            except FirecellError:
                if self._life.state in FINISHED | {State.STOPPED}:
                    return None
            await anyio.sleep_until(next_poll)

    async def _store_end(self, name: str, last: Outcome | None) -> None:
        await (self._records.end(name, last) if last else self._records.end_leftovers(name))
        self._supervisor.forget_job(name)
        if last:
            await self._records.prune_after(last)


def _noted(outcome: Outcome, note: str) -> Outcome:
    return replace(outcome, more_notes=(*outcome.more_notes, note))
