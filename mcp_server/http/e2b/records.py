"""What E2B's API remembers that a machine does not, in a store of its own."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from sqlite3 import Connection
from typing import Any

from pydantic import AwareDatetime, BaseModel, ConfigDict

from sandbox_core.home import Home
from sandbox_core.store import Store, open_store

MIGRATIONS = (
    """
    CREATE TABLE signing_key (id INTEGER PRIMARY KEY CHECK (id = 1), secret BLOB NOT NULL);

    CREATE TABLE sandboxes (
        machine_id TEXT PRIMARY KEY,
        tenant TEXT NOT NULL,
        due_at REAL NOT NULL,
        record TEXT NOT NULL
    );
    CREATE INDEX sandboxes_by_tenant ON sandboxes (tenant);
    CREATE INDEX sandboxes_by_due_at ON sandboxes (due_at);

    CREATE TABLE snapshots (
        tenant TEXT NOT NULL,
        name TEXT NOT NULL,
        record TEXT NOT NULL,
        PRIMARY KEY (tenant, name)
    );
    """,
)


class SandboxRecord(BaseModel):
    """Stored, so fields can only be added. Times are in seconds since the epoch."""

    model_config = ConfigDict(frozen=True)

    tenant: str
    name: str
    machine_id: str
    # The machine's own. Listings have no ids, so this tells it from a later one of its name.
    created_at: AwareDatetime
    template: str
    started_at: float
    # Of the first of its line, from which limits.max_lifetime_s counts.
    born_at: float
    # The machine's, when it was last set from here.
    expires_at: float | None = None
    # Unlike a machine that is merely idle, a paused sandbox does not wake when it is used.
    is_paused: bool = False
    pauses_on_timeout: bool = False
    pause_at: float | None = None
    auto_resume: bool = False
    timeout_s: int = 0
    retention_s: int | None = None

    def but(self, **changes: Any) -> "SandboxRecord":
        return self.model_copy(update=changes)


class SnapshotRecord(BaseModel):
    # As it was given, which a snapshot's own name may be unable to spell.
    alias: str
    sandbox: str
    # A snapshot of its name that is newer than this is another.
    saved_by: AwareDatetime


@dataclass(frozen=True)
class Records:
    _store: Store
    signing_key: bytes

    async def sandbox(self, machine_id: str) -> SandboxRecord | None:
        rows = await self._run("SELECT record FROM sandboxes WHERE machine_id = ?", machine_id)
        return next(iter(_sandboxes(rows)), None)

    async def sandboxes(self, tenant: str) -> list[SandboxRecord]:
        return _sandboxes(await self._run("SELECT record FROM sandboxes WHERE tenant = ?", tenant))

    async def put_sandbox(self, record: SandboxRecord, due_at: float) -> None:
        row = record.machine_id, record.tenant, due_at, record.model_dump_json()
        await self._run("INSERT OR REPLACE INTO sandboxes VALUES (?, ?, ?, ?)", *row)

    async def take_due(self, now: float, again_at: float) -> list[SandboxRecord]:
        """Each comes again, unless it is put or forgotten meanwhile."""

        def take(db: Connection) -> list[Any]:
            rows = db.execute("SELECT record FROM sandboxes WHERE due_at <= ?", (now,)).fetchall()
            if rows:
                db.execute("UPDATE sandboxes SET due_at = ? WHERE due_at <= ?", (again_at, now))
            return rows

        return _sandboxes(await self._store.run(take))

    async def forget_sandbox(self, machine_id: str) -> None:
        await self._run("DELETE FROM sandboxes WHERE machine_id = ?", machine_id)

    async def snapshots(self, tenant: str) -> dict[str, SnapshotRecord]:
        rows = await self._run("SELECT name, record FROM snapshots WHERE tenant = ?", tenant)
        return {name: SnapshotRecord.model_validate_json(text) for name, text in rows}

    async def put_snapshot(self, tenant: str, name: str, record: SnapshotRecord) -> None:
        row = tenant, name, record.model_dump_json()
        await self._run("INSERT OR REPLACE INTO snapshots VALUES (?, ?, ?)", *row)

    async def forget_snapshot(self, tenant: str, name: str) -> None:
        await self._run("DELETE FROM snapshots WHERE tenant = ? AND name = ?", tenant, name)

    async def forget_tenant(self, tenant: str) -> None:
        await self._run("DELETE FROM sandboxes WHERE tenant = ?", tenant)
        await self._run("DELETE FROM snapshots WHERE tenant = ?", tenant)

    async def _run(self, statement: str, *values: str | float) -> list[Any]:
        return await self._store.run(lambda db: db.execute(statement, values).fetchall())


def _sandboxes(rows: list[Any]) -> list[SandboxRecord]:
    return [SandboxRecord.model_validate_json(text) for (text,) in rows]


def _signing_key(db: Connection) -> bytes:
    db.execute("INSERT OR IGNORE INTO signing_key VALUES (1, ?)", (secrets.token_bytes(32),))
    return bytes(db.execute("SELECT secret FROM signing_key").fetchone()[0])


@asynccontextmanager
async def open_records(home: Home) -> AsyncIterator[Records]:
    async with open_store(home.e2b, MIGRATIONS) as store:
        yield Records(store, await store.run(_signing_key))
