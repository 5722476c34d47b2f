"""Checkpoints and snapshots: saved bundles that have a name. They never change."""

import anyio

from policies.limits import Limits
from sandbox_core.errors import FirecellError
from sandbox_core.machines.guests import remove_bundle
from sandbox_core.machines.services import Services
from sandbox_core.store import tables
from sandbox_core.store.tables import SavedRow
from sandbox_core.vmm.bundle import Bundle

_MAX_SUGGESTED_NAMES = 20


def _kind(machine_id: str | None) -> str:
    return "snapshot" if machine_id is None else "checkpoint"


class SavedStates:
    """A checkpoint belongs to the machine with `machine_id`. With None, it is a snapshot."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._rows: list[SavedRow] = []
        # Those on their way into the store hold their name and their share of the quota.
        self._arriving: list[SavedRow] = []

    async def load(self) -> set[str]:
        """Return the bundles to keep."""
        self._rows = await self._services.store.run(tables.saved_states)
        return {row.bundle for row in self._rows}

    def of(self, tenant: str, machine_id: str | None) -> list[SavedRow]:
        return [row for row in self._rows if (row.tenant, row.machine_id) == (tenant, machine_id)]

    def all_of(self, tenant: str) -> list[SavedRow]:
        return [row for row in self._rows if row.tenant == tenant]

    def tenants(self) -> set[str]:
        return {row.tenant for row in self._rows}

    def get(self, tenant: str, machine_id: str | None, name: str) -> SavedRow:
        rows = self.of(tenant, machine_id)
        for row in rows:
            if row.name == name:
                return row
        names = ", ".join(row.name for row in rows[-_MAX_SUGGESTED_NAMES:])
        maker = "save_snapshot" if machine_id is None else "checkpoint"
        remedy = f"Use one of: {names}." if rows else f"There are none yet; make one with {maker}."
        raise FirecellError("not_found", f"There is no {_kind(machine_id)} `{name}`. {remedy}")

    def bundle(self, row: SavedRow) -> Bundle:
        return Bundle(self._services.home.bundles / row.bundle)

    def check_room(
        self, tenant: str, machine_id: str | None, name: str, limits: Limits, size_bytes: int
    ) -> None:
        rows = [row for row in self._rows + self._arriving if row.tenant == tenant]
        if any((row.machine_id, row.name) == (machine_id, name) for row in rows):
            raise FirecellError(
                "already_exists",
                f"There is already a {_kind(machine_id)} `{name}`. Choose another name, or first "
                "remove it with delete_saved_state.",
            )
        limits.check_saved(
            count=len(rows) + 1, size_bytes=sum(r.size_bytes for r in rows) + size_bytes
        )

    async def publish(self, row: SavedRow, limits: Limits) -> None:
        """Its bundle must be whole and on disk. If this raises, that is the caller's to remove."""
        self.check_room(row.tenant, row.machine_id, row.name, limits, row.size_bytes)
        self._arriving.append(row)
        try:
            await self._services.store.run(tables.add_saved_state, row)
        finally:
            self._arriving.remove(row)
        self._rows.append(row)
        await self._services.store.flush()

    async def remove(self, row: SavedRow) -> None:
        if row in self._rows:
            self._rows.remove(row)
            with anyio.CancelScope(shield=True):
                await self._services.forget_then_free(
                    lambda db: tables.remove_saved_state(db, row.bundle),
                    lambda: remove_bundle(self.bundle(row)),
                )
