"""One machine's state and its row in the store. This is the only writer of either.

The store always names a bundle that is whole. Each change makes a new bundle, commits its name and
only then removes the old one, so a daemon can die at any point and the next finds one or the other.
"""

import secrets
import time
from collections.abc import Callable, Sequence
from sqlite3 import Connection
from typing import Any

import anyio

from sandbox_core.api.machines import MachineState
from sandbox_core.audit.auditor import Auditor
from sandbox_core.audit.trail import Trail
from sandbox_core.errors import FirecellError, machine_failed, not_found
from sandbox_core.machines import lifetimes, refusals
from sandbox_core.machines import state as states
from sandbox_core.machines.host_disk import HostDisk
from sandbox_core.machines.state import Event, State
from sandbox_core.store import Store, tables

Transaction = Callable[[Connection], None]


class Lifecycle:
    def __init__(
        self, row: tables.MachineRow, store: Store, auditor: Auditor, disk: HostDisk
    ) -> None:
        self._row = row
        self._state = states.loaded(row.state)
        self._store = store
        self._disk = disk
        # Set, and replaced, at each transition.
        self.changed = anyio.Event()
        # Counts the times that it has lost its processes and kept its disk.
        self.stops = 0
        # Replaced whenever its files may have gone back, so that a copy under way can tell.
        self.generation = secrets.token_hex(8)
        self.used_at = time.monotonic()
        # For the next result about this machine.
        self.notes: list[str] = []
        # Those that its guest has been given, to be redacted from whatever it shows.
        self.secrets: Sequence[str] = ()
        self.trail = Trail(auditor, row, lambda: self.secrets)

    @property
    def row(self) -> tables.MachineRow:
        return self._row

    @property
    def state(self) -> State:
        return self._state

    @property
    def shown_state(self) -> MachineState:
        return states.SHOWN.get(self._state, self._row.state)

    @property
    def is_persistent(self) -> bool:
        return self._row.expires_at == lifetimes.NEVER

    @property
    def has_expired(self) -> bool:
        """By the wall clock, which unlike a timer goes on while the host sleeps."""
        return self._row.expires_at <= time.time()

    def can(self, event: Event) -> bool:
        return (self._state, event) in states.TRANSITIONS

    def apply(self, event: Event, **changes: Any) -> None:
        """At once, and without telling the store. `changes` are to other fields of the row."""
        self._state, self._row = self._after(event, changes)
        if event in (Event.STOP, Event.FAIL):
            self.stops += 1
            self.begin_generation()
        self.changed.set()
        self.changed = anyio.Event()

    async def commit(self, event: Event, also: Transaction | None = None, **changes: Any) -> None:
        """As `apply`, once the store has it. `also` goes into the same transaction."""
        _, row = self._after(event, changes)

        def transaction(db: Connection) -> None:
            tables.update_machine(db, row)
            if also is not None:
                also(db)

        await self._store.run(transaction)
        self.apply(event, **changes)

    async def store(self) -> None:
        """Bring the store up to date after `apply`."""
        await self._store.run(tables.update_machine, self._row)

    def _after(self, event: Event, changes: dict[str, Any]) -> tuple[State, tables.MachineRow]:
        state = states.after(self._state, event)
        return state, self._row._replace(state=states.STORED.get(state, self._row.state), **changes)

    def call_off_migration(self) -> None:
        if self._state is State.MIGRATING:
            back = {"hibernated": Event.HIBERNATE, "stopped": Event.STOP, "failed": Event.FAIL}
            self.apply(back[self._row.state])

    def begin_generation(self) -> None:
        self.generation = secrets.token_hex(8)

    def touch(self) -> None:
        """Put off its hibernation."""
        self.used_at = time.monotonic()

    async def set_expiry(self, expires_at: float) -> None:
        await self._store.run(tables.set_expiry, self._row.id, expires_at)
        self._row = self._row._replace(expires_at=expires_at)
        await self._store.flush()
        if self._state in states.GONE:
            raise self.error()

    async def set_pause_rank(self, rank: int) -> None:
        await self._store.run(tables.set_pause_rank, self._row.id, rank)
        self._row = self._row._replace(pause_rank=rank)
        await self._store.flush()

    def check_not_paused(self) -> None:
        if self._row.pause_rank:
            raise refusals.paused(self._row.name)

    def take_name_of(self, replaced: tables.MachineRow) -> None:
        """Once the store has that."""
        former_name = self._row.name
        self._row = self._row._replace(name=replaced.name, parent=replaced.parent)
        self.trail.rename(replaced.name)
        self.trail.record("machine_renamed", former_name=former_name, replaces=replaced.id)

    def follow_renaming(self, other: tables.MachineRow) -> None:
        """Once the store has that."""
        if self._row.ancestors.startswith(other.id):
            self._row = self._row._replace(parent=other.name)

    def error(self) -> FirecellError:
        """Why the machine cannot be used."""
        row = self._row
        if self._state in states.HELD:
            return refusals.held(row.name, can_be_read=self._disk.lets_held_kernels_run(row.tenant))
        match self._state:
            case State.MIGRATING | State.MIGRATED:
                return refusals.moving(row.name)
            case State.DESTROYED:
                return not_found(f"Machine `{row.name}` has been destroyed. Create another.")
            case State.STOPPED:
                why = f"has lost its processes: {row.problem}. Any use boots it from its disk."
            case State.FAILED:
                why = f"has failed: {row.problem}. Restore a checkpoint, or destroy it."
            case _:
                why = "does not answer. It may recover, so try once more; if not, destroy it."
        return machine_failed(f"Machine `{row.name}` {why}")
