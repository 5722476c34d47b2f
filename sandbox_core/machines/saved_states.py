"""Checkpoints and snapshots: saved bundles that have a name. They never change."""

from collections.abc import Sequence
from contextlib import suppress

import anyio
from anyio import to_thread

from policies.limits import Limits
from sandbox_core.api.base import Grant
from sandbox_core.engines.bundle import Bundle
from sandbox_core.engines.guests import remove_bundle
from sandbox_core.home import Home
from sandbox_core.machines.refusals import no_such_saved_state, saved_state_exists
from sandbox_core.store import Store, tables
from sandbox_core.store.tables import SavedRow


def _kind(machine_id: str | None) -> str:
    return "snapshot" if machine_id is None else "checkpoint"


class SavedStates:
    """A checkpoint belongs to the machine with `machine_id`. With None, it is a snapshot.

    States share files. Each file counts toward the `size_bytes` of the oldest one that has it.
    """

    def __init__(self, home: Home, store: Store) -> None:
        self._home = home
        self._store = store
        self.rows: list[SavedRow] = []
        # Those on their way into the store hold their name and their share of the quota.
        self._pending: list[SavedRow] = []
        # As `Bundle.stored_bytes`, by bundle.
        self._files: dict[str, dict[int, int]] = {}

    async def load(self) -> set[str]:
        """Return the bundles to keep."""
        rows = await self._store.run(tables.saved_states)
        await self.measure(rows)
        self.enter(rows)
        return {row.bundle for row in rows}

    async def measure(self, rows: Sequence[SavedRow]) -> None:
        """Before they `enter`."""

        def measure_each() -> None:
            for row in rows:
                with suppress(FileNotFoundError):  # Whoever uses it is told so.
                    self._files[row.bundle] = self.bundle(row).stored_bytes()

        await to_thread.run_sync(measure_each)

    def _with_sizes(self, rows: Sequence[SavedRow]) -> list[SavedRow]:
        counted, sized = set[int](), []
        for row in sorted(rows, key=lambda row: row.created_at):
            files = self._files.get(row.bundle, {})
            size_bytes = sum(map(files.__getitem__, files.keys() - counted))
            counted.update(files)
            sized.append(row._replace(size_bytes=size_bytes))
        return sized

    def _recount(self, tenant: str) -> None:
        own = [row for row in self.rows if row.tenant == tenant]
        self.rows = [row for row in self.rows if row.tenant != tenant] + self._with_sizes(own)

    def of(self, tenant: str, machine_id: str | None) -> list[SavedRow]:
        return [row for row in self.rows if (row.tenant, row.machine_id) == (tenant, machine_id)]

    def tenants(self) -> set[str]:
        return {row.tenant for row in self.rows}

    def get(self, tenant: str, machine_id: str | None, name: str) -> SavedRow:
        rows = self.of(tenant, machine_id)
        for row in rows:
            if row.name == name:
                return row
        raise no_such_saved_state(_kind(machine_id), name, [row.name for row in rows])

    def bundle(self, row: SavedRow) -> Bundle:
        return Bundle(self._home.bundles / row.bundle)

    def check_room(self, row: SavedRow, limits: Limits, grant: Grant | None) -> None:
        rows = [each for each in self.rows + self._pending if each.tenant == row.tenant]
        if any((each.machine_id, each.name) == (row.machine_id, row.name) for each in rows):
            raise saved_state_exists(_kind(row.machine_id), row.name)
        elsewhere_bytes = grant.saved_bytes if grant else 0
        rows = self._with_sizes([*rows, row])
        limits.check_saved(
            count=len(rows), size_bytes=elsewhere_bytes + sum(each.size_bytes for each in rows)
        )

    def enter(self, rows: Sequence[SavedRow]) -> None:
        """Once they are in the store."""
        self.rows += rows
        for tenant in {row.tenant for row in rows}:
            self._recount(tenant)

    async def publish(self, row: SavedRow, limits: Limits, grant: Grant | None) -> None:
        """Its bundle must be whole and on disk. If this raises, that is the caller's to remove."""
        try:
            await self.measure([row])
            self.check_room(row, limits, grant)
            self._pending.append(row)
            try:
                await self._store.run(tables.add_saved_state, row)
            finally:
                self._pending.remove(row)
        except BaseException:
            self._files.pop(row.bundle, None)
            raise
        self.enter([row])
        await self._store.flush()

    async def forget(self, tenant: str) -> None:
        for row in self.of(tenant, None):
            await self.remove(row)

    async def remove(self, row: SavedRow) -> None:
        if any(each.bundle == row.bundle for each in self.rows):
            self.rows = [each for each in self.rows if each.bundle != row.bundle]
            self._files.pop(row.bundle, None)
            self._recount(row.tenant)
            with anyio.CancelScope(shield=True):
                await self._store.forget_then_free(
                    lambda db: tables.remove_saved_state(db, row.bundle),
                    lambda: remove_bundle(self.bundle(row)),
                )
