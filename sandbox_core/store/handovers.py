"""The rows that keep a machine from running on two nodes. All are run through `Store.run`."""

from sqlite3 import Connection
from typing import NamedTuple


class HandoverRow(NamedTuple):
    """`node` may have committed the machine's transfer, so it must not wake here."""

    ticket: str
    machine_id: str
    node: str


def rows(db: Connection) -> list[HandoverRow]:
    return [HandoverRow(*row) for row in db.execute("SELECT * FROM departures")]


def add_handover(db: Connection, row: HandoverRow) -> None:
    db.execute("INSERT INTO departures VALUES (?, ?, ?)", row)


def remove_handover(db: Connection, ticket: str) -> None:
    db.execute("DELETE FROM departures WHERE ticket = ?", (ticket,))


def add_commit(db: Connection, ticket: str, machine_id: str, former_nodes: str) -> None:
    """It outlives the machine, since the node that it left may ask long afterwards."""
    db.execute("INSERT INTO arrivals VALUES (?, ?, ?)", (ticket, machine_id, former_nodes))


def is_committed(db: Connection, ticket: str) -> bool:
    return bool(db.execute("SELECT 1 FROM arrivals WHERE ticket = ?", (ticket,)).fetchone())


def former_nodes(db: Connection) -> dict[str, str]:
    """By the id of each machine that has migrated here. Their names are joined by spaces."""
    query = (
        "SELECT machine_id, former_nodes FROM arrivals JOIN machines ON id = machine_id "
        "ORDER BY arrivals.rowid"
    )
    return dict(db.execute(query))
