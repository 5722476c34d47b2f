"""What E2B's API remembers that a machine does not, in a store of its own."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from sqlite3 import Connection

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


@dataclass(frozen=True)
class Records:
    _store: Store
    signing_key: bytes


def _signing_key(db: Connection) -> bytes:
    db.execute("INSERT OR IGNORE INTO signing_key VALUES (1, ?)", (secrets.token_bytes(32),))
    return bytes(db.execute("SELECT secret FROM signing_key").fetchone()[0])


@asynccontextmanager
async def open_records(home: Home) -> AsyncIterator[Records]:
    async with open_store(home.e2b, MIGRATIONS) as store:
        yield Records(store, await store.run(_signing_key))
