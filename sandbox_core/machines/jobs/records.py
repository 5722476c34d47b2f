"""What is stored of one machine's jobs."""

import logging
import sqlite3
from contextlib import suppress
from typing import NamedTuple

from pydantic import TypeAdapter

from sandbox_core.credentials.lasting import Placeholders
from sandbox_core.machines.host_disk import MAKE_ROOM, HostDisk, is_for_want_of_room
from sandbox_core.machines.jobs.outcome import Outcome
from sandbox_core.machines.lifecycle import Transaction
from sandbox_core.store import Store, tables
from sandbox_core.store.tables import JobRow
from sandbox_core.tenants.meter import Meter

logger = logging.getLogger(__name__)

_PRUNE_EVERY_BYTES = 4 * 1024 * 1024
# What a row counts for, so that many small jobs also lead to pruning.
_BYTES_PER_ROW = 64 * 1024
_GIVEN = TypeAdapter(list[Placeholders])


class StoredPlaceholders(NamedTuple):
    given: list[Placeholders]
    revoked: bool


class JobRecords:
    def __init__(
        self, machine: tables.MachineRow, store: Store, meter: Meter, disk: HostDisk
    ) -> None:
        self._machine_id, self._tenant = machine.id, machine.tenant
        self._store = store
        self._meter = meter
        self._disk = disk
        self._unpruned_bytes = 0

    async def find(self, name: str) -> JobRow | None:
        return await self._store.run(tables.find_job, self._machine_id, name)

    async def find_request(self, request_id: str) -> tuple[str, str] | None:
        """The name of its job, and its digest."""
        return await self._store.run(tables.job_of_request, self._machine_id, request_id)

    async def unfinished(self) -> list[tuple[JobRow, bool]]:
        """Each with whether it may never have reached the guest."""
        return await self._store.run(tables.running_jobs, self._machine_id)

    async def leftovers(self) -> list[JobRow]:
        return await self._store.run(tables.leftovers, self._machine_id)

    async def end_leftovers(self, name: str) -> None:
        """For those that were lost, with any later output."""
        await self._store.run(tables.end_leftovers, self._machine_id, name)

    async def accept(self, row: JobRow, lasting: list[Placeholders]) -> None:
        def add(db: sqlite3.Connection) -> None:
            tables.accept_job(db, row)
            if lasting:
                given = _GIVEN.dump_json(lasting).decode()
                tables.add_placeholders(db, tables.PlaceholdersRow(row.machine_id, row.name, given))

        await self._store.run(add)
        self._meter.add(self._tenant, "commands")

    async def placeholders(self) -> dict[str, StoredPlaceholders]:
        """By job."""
        rows = await self._store.run(tables.placeholders, self._machine_id)
        return {
            row.job: StoredPlaceholders(_GIVEN.validate_json(row.given), row.revoked)
            for row in rows
        }

    async def set_placeholders_revoked(self, name: str, revoked: bool) -> None:
        try:
            await self._store.run(tables.set_placeholders_revoked, self._machine_id, name, revoked)
        except sqlite3.Error:
            logger.exception("Could not record what became of the placeholders of %s", name)

    async def reopen(self, row: JobRow) -> None:
        """For a job that runs again in a restored guest. Its earlier end may have been stored."""
        try:
            await self._store.run(tables.put_job, row)
        except sqlite3.Error:
            logger.exception("Could not record %s", row.name)

    async def remove(self, name: str) -> None:
        await self._store.run(tables.remove_job, self._machine_id, name)

    def ending(self, name: str, outcome: Outcome) -> Transaction:
        return lambda db: tables.end_job(
            db, self._machine_id, name, *outcome.dump(), left_running=outcome.left_running
        )

    async def end(self, name: str, outcome: Outcome) -> None:
        await self._store.run(self.ending(name, outcome))

    async def prune_after(self, outcome: Outcome) -> None:
        size_bytes = outcome.stdout.size_bytes + outcome.stderr.size_bytes
        self._unpruned_bytes += size_bytes + _BYTES_PER_ROW
        if self._unpruned_bytes > _PRUNE_EVERY_BYTES:
            self._unpruned_bytes = 0
            with suppress(sqlite3.Error):  # The next pruning makes up for it.
                await self._store.run(tables.prune_jobs, self._machine_id)

    def remedy(self, error: Exception) -> str:
        """For a step of a job's end that has failed, and will be repeated."""
        if is_for_want_of_room(error) or self._disk.is_low:
            return f"The host's disk is too full, and it goes on when there is room. {MAKE_ROOM}"
        return (
            "That has failed, and is being tried again. Ask the operator to read the daemon's log, "
            "or destroy the machine."
        )
