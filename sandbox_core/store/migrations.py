"""The store's schema, as the steps that lead to it.

The version of a store is the number of steps that it has had, kept in `user_version`. A step that
has been released is never changed: add another.
"""

import sqlite3
from collections.abc import Sequence

from sandbox_core.errors import not_ready

MIGRATIONS = (
    """
    CREATE TABLE machines (
        id TEXT PRIMARY KEY,
        tenant TEXT NOT NULL,
        name TEXT NOT NULL,
        state TEXT NOT NULL,
        bundle TEXT NOT NULL,
        manifest TEXT NOT NULL,
        created_at REAL NOT NULL,
        expires_at REAL NOT NULL,
        birth_mark TEXT NOT NULL,
        parent TEXT,
        reach TEXT NOT NULL,
        uploaded_bytes INTEGER NOT NULL,
        ancestors TEXT NOT NULL,
        problem TEXT,
        UNIQUE (tenant, name)
    );

    CREATE TABLE ports (
        label TEXT PRIMARY KEY,
        machine_id TEXT NOT NULL REFERENCES machines ON DELETE CASCADE,
        port INTEGER NOT NULL,
        UNIQUE (machine_id, port)
    );

    CREATE TABLE templates (
        key TEXT PRIMARY KEY,
        tenant TEXT NOT NULL,
        bundle TEXT NOT NULL,
        host_boot TEXT NOT NULL,
        used_at REAL NOT NULL
    );

    CREATE TABLE jobs (
        machine_id TEXT NOT NULL REFERENCES machines ON DELETE CASCADE,
        name TEXT NOT NULL,
        command TEXT NOT NULL,
        timeout_s REAL NOT NULL,
        interactive INTEGER NOT NULL,
        as_root INTEGER NOT NULL,
        request_id TEXT,
        request_digest TEXT,
        rollback TEXT NOT NULL,
        delivery TEXT,
        undo_bundle TEXT,
        outcome TEXT,
        output BLOB,
        PRIMARY KEY (machine_id, name),
        UNIQUE (machine_id, request_id)
    );

    CREATE TABLE saved_states (
        bundle TEXT PRIMARY KEY,
        tenant TEXT NOT NULL,
        machine_id TEXT REFERENCES machines ON DELETE CASCADE,
        name TEXT NOT NULL,
        manifest TEXT NOT NULL,
        jobs TEXT NOT NULL,
        size_bytes INTEGER NOT NULL,
        created_at REAL NOT NULL,
        egress_ceiling TEXT NOT NULL
    );
    CREATE UNIQUE INDEX saved_names ON saved_states (tenant, ifnull(machine_id, ''), name);

    CREATE TABLE requests (
        tenant TEXT NOT NULL,
        request_id TEXT NOT NULL,
        digest TEXT NOT NULL,
        machine_ids TEXT NOT NULL,
        made_at REAL NOT NULL,
        PRIMARY KEY (tenant, request_id)
    );

    CREATE TABLE usage (
        tenant TEXT NOT NULL,
        month TEXT NOT NULL,
        counter TEXT NOT NULL,
        amount REAL NOT NULL,
        PRIMARY KEY (tenant, month, counter)
    );
    """,
    """
    ALTER TABLE machines ADD COLUMN lineage_created_at REAL NOT NULL DEFAULT 0;
    UPDATE machines SET lineage_created_at = created_at;
    CREATE INDEX running_jobs ON jobs (machine_id) WHERE outcome IS NULL;
    """,
    """
    CREATE TABLE departures (
        ticket TEXT PRIMARY KEY,
        machine_id TEXT NOT NULL REFERENCES machines ON DELETE CASCADE,
        node TEXT NOT NULL
    );
    CREATE TABLE arrivals (
        ticket TEXT PRIMARY KEY,
        machine_id TEXT NOT NULL,
        former_nodes TEXT NOT NULL
    );
    """,
    """
    CREATE TABLE uninterrupted_jobs (
        machine_id TEXT NOT NULL,
        name TEXT NOT NULL,
        PRIMARY KEY (machine_id, name),
        FOREIGN KEY (machine_id, name) REFERENCES jobs ON DELETE CASCADE
    ) WITHOUT ROWID;
    """,
    "ALTER TABLE machines RENAME COLUMN reach TO permissions;",
    """
    ALTER TABLE jobs ADD COLUMN left_running INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX leftovers ON jobs (machine_id) WHERE left_running;
    """,
    """
    ALTER TABLE machines ADD COLUMN env TEXT NOT NULL DEFAULT '{}';
    ALTER TABLE machines ADD COLUMN labels TEXT NOT NULL DEFAULT '{}';
    ALTER TABLE saved_states ADD COLUMN env TEXT NOT NULL DEFAULT '{}';
    """,
    """
    CREATE TABLE placeholders (
        machine_id TEXT NOT NULL REFERENCES machines ON DELETE CASCADE,
        job TEXT NOT NULL,
        given TEXT NOT NULL,
        revoked INTEGER NOT NULL,
        PRIMARY KEY (machine_id, job)
    ) WITHOUT ROWID;
    """,
    "ALTER TABLE machines ADD COLUMN pause_rank INTEGER NOT NULL DEFAULT 0;",
)


def migrate(connection: sqlite3.Connection, migrations: Sequence[str] = MIGRATIONS) -> None:
    """Bring a store up to date. Each step happens whole or not at all."""
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > len(migrations):
        raise not_ready(
            f"The store is of version {version}, from a newer firecell; this one knows "
            f"{len(migrations)}. Nothing was changed. Upgrade firecell, or use another "
            "FIRECELL_HOME."
        )
    if version == 0:
        # Gives the space of removed rows back. It can only be chosen while there are no tables.
        connection.execute("PRAGMA auto_vacuum = FULL")
    for number, step in enumerate(migrations[version:], start=version + 1):
        try:
            connection.executescript(f"BEGIN; {step}; PRAGMA user_version = {number}; COMMIT;")
        except BaseException:
            connection.rollback()
            raise
