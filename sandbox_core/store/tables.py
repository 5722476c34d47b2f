"""Each table's row, and the queries on it. All are run through `Store.run`."""

import json
from collections.abc import Sequence
from sqlite3 import Connection
from typing import NamedTuple

from policies.credentials.tables import Delivery
from sandbox_core.api.jobs import Rollback
from sandbox_core.api.machines import MachineState

REQUESTS_KEPT_S = 24 * 3600
MAX_KEPT_JOBS = 1000
MAX_KEPT_OUTPUT_BYTES = 32 * 1024 * 1024


def _insert(db: Connection, table: str, row: tuple[object, ...], mode: str = "") -> None:
    """A row's fields are in the order of its table's columns. `table` and `mode` are constants."""
    db.execute(f"INSERT {mode} INTO {table} VALUES ({', '.join('?' * len(row))})", row)  # noqa: S608


class RequestRow(NamedTuple):
    """A request with a `request_id` that made machines. Their ids are joined by spaces."""

    tenant: str
    request_id: str
    digest: str
    machine_ids: str
    made_at: float


def find_request(db: Connection, tenant: str, request_id: str) -> RequestRow | None:
    query = "SELECT * FROM requests WHERE tenant = ? AND request_id = ?"
    row = db.execute(query, (tenant, request_id)).fetchone()
    return RequestRow(*row) if row else None


def prune_requests(db: Connection, now: float) -> None:
    db.execute("DELETE FROM requests WHERE made_at < ?", (now - REQUESTS_KEPT_S,))


class UsageRow(NamedTuple):
    tenant: str
    month: str
    counter: str
    amount: float


def usage(db: Connection) -> list[UsageRow]:
    return [UsageRow(*row) for row in db.execute("SELECT * FROM usage")]


def put_usage(db: Connection, rows: Sequence[UsageRow]) -> None:
    for row in rows:
        _insert(db, "usage", row, "OR REPLACE")


def remove_tenant(db: Connection, tenant: str) -> None:
    """What is left once its machines, saved states and templates have gone."""
    db.execute("DELETE FROM usage WHERE tenant = ?", (tenant,))
    db.execute("DELETE FROM requests WHERE tenant = ?", (tenant,))


class MachineRow(NamedTuple):
    id: str
    tenant: str
    name: str
    state: MachineState
    bundle: str
    manifest: str
    created_at: float
    # Infinite for a persistent machine.
    expires_at: float
    # In the guest's journal of changes.
    birth_mark: str
    parent: str | None
    # These two are as they were when the row was read. The machine's network has the latest.
    permissions: str
    uploaded_bytes: int
    # The ids of all that it was forked from, nearest first, joined by spaces.
    ancestors: str
    problem: str | None
    # When the first of those was created, from which the longest lifetime counts.
    lineage_created_at: float
    # These two are in JSON.
    env: str = "{}"
    labels: str = "{}"
    # The `Rank` of the person who has paused it, or 0.
    pause_rank: int = 0


def machines(db: Connection) -> list[MachineRow]:
    return [MachineRow(*row) for row in db.execute("SELECT * FROM machines ORDER BY created_at")]


def add_machines(
    db: Connection, rows: Sequence[MachineRow], jobs: Sequence["JobRow"], request: RequestRow | None
) -> None:
    """With the request that made them, so that a retry finds either both or neither."""
    for row in rows:
        _insert(db, "machines", row)
        put_jobs(db, row.id, jobs)
    if request is not None:
        _insert(db, "requests", request)


def update_machine(db: Connection, row: MachineRow) -> None:
    db.execute(
        "UPDATE machines SET state = ?, bundle = ?, manifest = ?, problem = ? WHERE id = ?",
        (row.state, row.bundle, row.manifest, row.problem, row.id),
    )


def set_expiry(db: Connection, machine_id: str, expires_at: float) -> None:
    db.execute("UPDATE machines SET expires_at = ? WHERE id = ?", (expires_at, machine_id))


def set_pause_rank(db: Connection, machine_id: str, rank: int) -> None:
    db.execute("UPDATE machines SET pause_rank = ? WHERE id = ?", (rank, machine_id))


def set_permissions(db: Connection, machine_id: str, permissions: str) -> None:
    db.execute("UPDATE machines SET permissions = ? WHERE id = ?", (permissions, machine_id))


def set_uploaded_bytes(db: Connection, machine_id: str, size_bytes: int) -> None:
    db.execute("UPDATE machines SET uploaded_bytes = ? WHERE id = ?", (size_bytes, machine_id))


def remove_machine(db: Connection, machine_id: str) -> None:
    db.execute("DELETE FROM machines WHERE id = ?", (machine_id,))


def replace_machine(db: Connection, old: MachineRow, fork: MachineRow) -> None:
    """Remove `old`, and give `fork` its name, its parent and its ports."""
    db.execute("UPDATE OR REPLACE ports SET machine_id = ? WHERE machine_id = ?", (fork.id, old.id))
    remove_machine(db, old.id)
    query = "UPDATE machines SET name = ?, parent = ? WHERE id = ?"
    db.execute(query, (old.name, old.parent, fork.id))
    db.execute("UPDATE machines SET parent = ? WHERE instr(ancestors, ?) = 1", (old.name, fork.id))


def named_bundles(db: Connection) -> set[str]:
    rows = db.execute(
        "SELECT bundle FROM machines UNION SELECT bundle FROM templates "
        "UNION SELECT bundle FROM saved_states "
        "UNION SELECT undo_bundle FROM jobs WHERE outcome IS NULL AND undo_bundle IS NOT NULL"
    )
    return {name for (name,) in rows}


class PortRow(NamedTuple):
    label: str
    machine_id: str
    port: int


def ports(db: Connection) -> list[PortRow]:
    return [PortRow(*row) for row in db.execute("SELECT * FROM ports")]


def add_port(db: Connection, row: PortRow) -> None:
    """Unless its machine has just been destroyed."""
    if db.execute("SELECT 1 FROM machines WHERE id = ?", (row.machine_id,)).fetchone():
        _insert(db, "ports", row)


def remove_port(db: Connection, label: str) -> None:
    db.execute("DELETE FROM ports WHERE label = ?", (label,))


class TemplateRow(NamedTuple):
    key: str
    tenant: str
    bundle: str
    host_boot: str
    used_at: float


def templates(db: Connection) -> list[TemplateRow]:
    return [TemplateRow(*row) for row in db.execute("SELECT * FROM templates")]


def put_template(db: Connection, row: TemplateRow) -> None:
    _insert(db, "templates", row, "OR REPLACE")


def remove_template(db: Connection, key: str) -> None:
    db.execute("DELETE FROM templates WHERE key = ?", (key,))


class SavedRow(NamedTuple):
    bundle: str
    tenant: str
    # Whose checkpoint it is. A snapshot is nobody's.
    machine_id: str | None
    name: str
    manifest: str
    # The jobs that were running or had left something running, from `dump_jobs`.
    jobs: str
    size_bytes: int
    created_at: float
    # In JSON: that of the machine that was saved, which binds those made from it.
    egress_ceiling: str
    # In JSON: that machine's, which those made from it start with.
    env: str = "{}"


def saved_states(db: Connection) -> list[SavedRow]:
    return [SavedRow(*row) for row in db.execute("SELECT * FROM saved_states ORDER BY created_at")]


def add_saved_state(db: Connection, row: SavedRow) -> None:
    _insert(db, "saved_states", row)


def remove_saved_state(db: Connection, bundle: str) -> None:
    db.execute("DELETE FROM saved_states WHERE bundle = ?", (bundle,))


class JobRow(NamedTuple):
    machine_id: str
    name: str
    command: str
    timeout_s: float
    interactive: bool
    as_root: bool
    request_id: str | None
    request_digest: str | None
    rollback: Rollback
    # How it was given credentials, if it was. `env` if any was a secret itself.
    delivery: Delivery | None = None
    # The machine as it was before the job, while that may be needed.
    undo_bundle: str | None = None
    outcome: str | None = None
    output: bytes | None = None
    # Whether it has ended, and the guest has its other processes and their later output.
    left_running: bool = False


def running_jobs(db: Connection, machine_id: str) -> list[tuple[JobRow, bool]]:
    """Each with whether the guest has forgotten nothing since, so that it has it if it got it."""
    query = "SELECT name FROM uninterrupted_jobs WHERE machine_id = ?"
    uninterrupted = {name for (name,) in db.execute(query, (machine_id,))}
    query = "SELECT * FROM jobs WHERE machine_id = ? AND outcome IS NULL ORDER BY rowid"
    rows = [JobRow(*row) for row in db.execute(query, (machine_id,))]
    return [(row, row.name in uninterrupted) for row in rows]


def leftovers(db: Connection, machine_id: str) -> list[JobRow]:
    """Without their output."""
    query = "SELECT * FROM jobs WHERE machine_id = ? AND left_running ORDER BY rowid"
    return [JobRow(*row)._replace(output=None) for row in db.execute(query, (machine_id,))]


def end_leftovers(db: Connection, machine_id: str, name: str) -> None:
    query = "UPDATE jobs SET left_running = 0 WHERE machine_id = ? AND name = ?"
    db.execute(query, (machine_id, name))


def all_jobs(db: Connection, machine_id: str) -> list[JobRow]:
    query = "SELECT * FROM jobs WHERE machine_id = ? ORDER BY rowid"
    return [JobRow(*row) for row in db.execute(query, (machine_id,))]


def find_job(db: Connection, machine_id: str, name: str) -> JobRow | None:
    query = "SELECT * FROM jobs WHERE machine_id = ? AND name = ?"
    row = db.execute(query, (machine_id, name)).fetchone()
    return JobRow(*row) if row else None


def job_of_request(db: Connection, machine_id: str, request_id: str) -> tuple[str, str] | None:
    """The job's name, and the digest of the request that started it."""
    query = "SELECT name, request_digest FROM jobs WHERE machine_id = ? AND request_id = ?"
    found: tuple[str, str] | None = db.execute(query, (machine_id, request_id)).fetchone()
    return found


def put_job(db: Connection, row: JobRow) -> None:
    _insert(db, "jobs", row, "OR REPLACE")


def accept_job(db: Connection, row: JobRow) -> None:
    """It takes the place of any job with its `request_id`."""
    put_job(db, row)
    _insert(db, "uninterrupted_jobs", (row.machine_id, row.name))


def interrupt_jobs(db: Connection, machine_id: str) -> None:
    """In the transaction by which a machine goes back, or boots again."""
    db.execute("DELETE FROM uninterrupted_jobs WHERE machine_id = ?", (machine_id,))


def put_jobs(db: Connection, machine_id: str, rows: Sequence[JobRow]) -> None:
    """Those of the saved state that a machine comes from. It has no other leftovers."""
    query = "UPDATE jobs SET left_running = 0 WHERE machine_id = ? AND left_running"
    db.execute(query, (machine_id,))
    for row in rows:
        # A saved state has a leftover's outcome without the output that goes with it.
        stored = find_job(db, machine_id, row.name)
        output = stored.output if stored and stored.outcome == row.outcome else row.output
        put_job(db, row._replace(machine_id=machine_id, output=output))


class PlaceholdersRow(NamedTuple):
    """Of a job with lasting credentials. It outlives the job, which a restore may bring back.

    It is apart from the job's row, so that no snapshot or migration takes it to another machine.
    """

    machine_id: str
    job: str
    # In JSON.
    given: str
    # Whether they are dead even if the job runs.
    revoked: bool = False


def placeholders(db: Connection, machine_id: str) -> list[PlaceholdersRow]:
    query = "SELECT * FROM placeholders WHERE machine_id = ?"
    return [PlaceholdersRow(*row) for row in db.execute(query, (machine_id,))]


def add_placeholders(db: Connection, row: PlaceholdersRow) -> None:
    _insert(db, "placeholders", row)


def set_placeholders_revoked(db: Connection, machine_id: str, job: str, revoked: bool) -> None:
    query = "UPDATE placeholders SET revoked = ? WHERE machine_id = ? AND job = ?"
    db.execute(query, (revoked, machine_id, job))


def inherit_placeholders(db: Connection, parent_id: str, forks: Sequence[MachineRow]) -> None:
    for row in placeholders(db, parent_id):
        for fork in () if row.revoked else forks:
            add_placeholders(db, row._replace(machine_id=fork.id))


def dump_jobs(rows: Sequence[JobRow]) -> str:
    return json.dumps([row._asdict() for row in rows])


def load_jobs(text: str) -> list[JobRow]:
    return [JobRow(**fields) for fields in json.loads(text)]


def end_job(
    db: Connection,
    machine_id: str,
    name: str,
    outcome: str,
    output: bytes,
    *,
    left_running: bool = False,
) -> None:
    db.execute(
        # It moves to the end of the table, so that pruning goes by when jobs ended.
        "UPDATE jobs SET outcome = ?, output = ?, left_running = ?, "
        "rowid = (SELECT max(rowid) + 1 FROM jobs) WHERE machine_id = ? AND name = ?",
        (outcome, output, left_running, machine_id, name),
    )


def remove_job(db: Connection, machine_id: str, name: str) -> None:
    db.execute("DELETE FROM jobs WHERE machine_id = ? AND name = ?", (machine_id, name))


def prune_jobs(db: Connection, machine_id: str) -> None:
    """Drop the output of the oldest jobs, and then the jobs, to keep a machine within bounds."""
    rows = db.execute(
        "SELECT rowid, length(output) FROM jobs WHERE machine_id = ? AND outcome IS NOT NULL "
        "AND NOT left_running ORDER BY rowid DESC",
        (machine_id,),
    ).fetchall()
    total_bytes = 0
    for position, (rowid, size_bytes) in enumerate(rows):
        total_bytes += size_bytes or 0
        if position >= MAX_KEPT_JOBS:
            db.execute("DELETE FROM jobs WHERE rowid = ?", (rowid,))
        elif size_bytes and total_bytes > MAX_KEPT_OUTPUT_BYTES:
            db.execute("UPDATE jobs SET output = NULL WHERE rowid = ?", (rowid,))


class HandoverRow(NamedTuple):
    """`node` may have committed the machine's transfer, so it must not wake here."""

    ticket: str
    machine_id: str
    node: str


def handovers(db: Connection) -> list[HandoverRow]:
    return [HandoverRow(*row) for row in db.execute("SELECT * FROM departures")]


def add_handover(db: Connection, row: HandoverRow) -> None:
    _insert(db, "departures", row)


def remove_handover(db: Connection, ticket: str) -> None:
    db.execute("DELETE FROM departures WHERE ticket = ?", (ticket,))


def add_commit(db: Connection, ticket: str, machine_id: str, former_nodes: str) -> None:
    """It outlives the machine, since the node that it left may ask long afterwards."""
    _insert(db, "arrivals", (ticket, machine_id, former_nodes))


def is_committed(db: Connection, ticket: str) -> bool:
    return bool(db.execute("SELECT 1 FROM arrivals WHERE ticket = ?", (ticket,)).fetchone())


def former_nodes(db: Connection) -> dict[str, str]:
    """By the id of each machine that has migrated here. Their names are joined by spaces."""
    query = (
        "SELECT machine_id, former_nodes FROM arrivals JOIN machines ON id = machine_id "
        "ORDER BY arrivals.rowid"
    )
    return dict(db.execute(query))
