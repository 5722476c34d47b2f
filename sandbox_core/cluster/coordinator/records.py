"""The coordinator's own store. All its queries are run through `Store.run`.

It has each node's last inventory, so that a coordinator which starts while a node is away still
knows that node's names and what they count for.
"""

from sqlite3 import Connection

from sandbox_core.cluster.messages import SyncReport
from sandbox_core.store.tables import RequestRow, UsageRow

# As with the daemon's store, a step that has been released is never changed.
MIGRATIONS = (
    """
    CREATE TABLE nodes (
        name TEXT PRIMARY KEY,
        contact TEXT NOT NULL,
        inventory TEXT NOT NULL DEFAULT '{}',
        is_drained INTEGER NOT NULL DEFAULT 0
    );
    CREATE TABLE forgotten_nodes (name TEXT PRIMARY KEY);
    CREATE TABLE claims (
        id TEXT PRIMARY KEY,
        node TEXT NOT NULL REFERENCES nodes ON DELETE CASCADE,
        claim TEXT NOT NULL
    );
    CREATE TABLE requests (
        tenant TEXT NOT NULL,
        request_id TEXT NOT NULL,
        digest TEXT NOT NULL,
        machine_ids TEXT NOT NULL,
        made_at REAL NOT NULL,
        PRIMARY KEY (tenant, request_id)
    );
    CREATE TABLE usage (
        node TEXT NOT NULL,
        tenant TEXT NOT NULL,
        month TEXT NOT NULL,
        counter TEXT NOT NULL,
        amount REAL NOT NULL,
        PRIMARY KEY (node, tenant, month, counter)
    );
    CREATE TABLE deleted_snapshots (bundle TEXT PRIMARY KEY, deleted_at REAL NOT NULL);
    """,
)


def nodes(db: Connection) -> list[tuple[str, str, str, int]]:
    return db.execute("SELECT name, contact, inventory, is_drained FROM nodes").fetchall()


def put_node(db: Connection, name: str, contact: str) -> None:
    db.execute(
        "INSERT INTO nodes (name, contact) VALUES (?, ?) "
        "ON CONFLICT (name) DO UPDATE SET contact = excluded.contact",
        (name, contact),
    )


def set_drained(db: Connection, node: str, is_drained: bool) -> None:
    db.execute("UPDATE nodes SET is_drained = ? WHERE name = ?", (is_drained, node))


def forget_node(db: Connection, node: str) -> None:
    """What was used on it still counts."""
    db.execute("DELETE FROM nodes WHERE name = ?", (node,))
    db.execute("INSERT OR IGNORE INTO forgotten_nodes VALUES (?)", (node,))


def is_forgotten(db: Connection, node: str) -> bool:
    return bool(db.execute("SELECT 1 FROM forgotten_nodes WHERE name = ?", (node,)).fetchone())


def claims(db: Connection) -> list[str]:
    return [claim for (claim,) in db.execute("SELECT claim FROM claims")]


def add_claim(db: Connection, claim_id: str, node: str, claim: str) -> None:
    db.execute("INSERT INTO claims VALUES (?, ?, ?)", (claim_id, node, claim))


def end_claim(db: Connection, claim_id: str, made: RequestRow | None) -> None:
    db.execute("DELETE FROM claims WHERE id = ?", (claim_id,))
    if made is not None:
        db.execute("INSERT OR REPLACE INTO requests VALUES (?, ?, ?, ?, ?)", made)


def usage(db: Connection) -> list[tuple[str, UsageRow]]:
    return [(node, UsageRow(*rest)) for node, *rest in db.execute("SELECT * FROM usage")]


def put_report(
    db: Connection, node: str, report: SyncReport, ended: dict[str, RequestRow | None]
) -> None:
    """With the claims that it ends, by id, and what each has made."""
    if report.inventory is not None:
        inventory = report.inventory.model_dump_json()
        db.execute("UPDATE nodes SET inventory = ? WHERE name = ?", (inventory, node))
    query = "INSERT OR REPLACE INTO usage VALUES (?, ?, ?, ?, ?)"
    db.executemany(query, [(node, *row) for row in report.usage])
    for claim_id, made in ended.items():
        end_claim(db, claim_id, made)


def deleted_snapshots(db: Connection) -> dict[str, float]:
    return dict(db.execute("SELECT * FROM deleted_snapshots"))


def add_deleted_snapshot(db: Connection, bundle: str, deleted_at: float) -> None:
    db.execute("INSERT OR REPLACE INTO deleted_snapshots VALUES (?, ?)", (bundle, deleted_at))


def remove_deleted_snapshot(db: Connection, bundle: str) -> None:
    db.execute("DELETE FROM deleted_snapshots WHERE bundle = ?", (bundle,))
