import sqlite3
from contextlib import closing

import pytest

from sandbox_core.errors import FirecellError
from sandbox_core.store import tables
from sandbox_core.store.migrations import MIGRATIONS, migrate

NEXT_STEP = "ALTER TABLE templates ADD COLUMN colour TEXT DEFAULT 'red'"


@pytest.fixture
def db(tmp_path):
    with closing(sqlite3.connect(tmp_path / "store")) as db:
        migrate(db)
        with db:
            db.execute("INSERT INTO templates VALUES ('key', 'local', 'bundle', 'boot', 1)")
        yield db


def version(db):
    return db.execute("PRAGMA user_version").fetchone()[0]


def test_a_later_release_adds_its_steps_once_and_keeps_the_rows(db):
    for _ in range(2):
        migrate(db, (*MIGRATIONS, NEXT_STEP))
    assert version(db) == len(MIGRATIONS) + 1
    assert db.execute("SELECT key, colour FROM templates").fetchall() == [("key", "red")]


def test_a_step_that_fails_changes_nothing(db):
    with pytest.raises(sqlite3.OperationalError):
        migrate(db, (*MIGRATIONS, f"DELETE FROM templates; {NEXT_STEP}; NOT SQL"))
    assert version(db) == len(MIGRATIONS)
    assert db.execute("SELECT * FROM templates").fetchall() == [
        ("key", "local", "bundle", "boot", 1)
    ]


def test_a_newer_store_is_refused(db):
    migrate(db, (*MIGRATIONS, NEXT_STEP))
    with pytest.raises(FirecellError, match="newer firecell"):
        migrate(db)


def test_a_machine_from_the_first_version_counts_its_lifetime_from_its_creation():
    row = ("id", "local", "a", "running", "b", "{}", 100.0, 200.0, "mark", None, "{}", 0, "", None)
    with closing(sqlite3.connect(":memory:")) as db:
        migrate(db, MIGRATIONS[:1])
        with db:
            db.execute(f"INSERT INTO machines VALUES ({', '.join('?' * len(row))})", row)
        migrate(db)
        assert tables.machines(db) == [tables.MachineRow(*row, lineage_created_at=100.0)]


def test_machines_and_snapshots_from_before_env_and_labels_have_none():
    machine = ("id", "local", "a", "running", "b", "{}", 1.0, 2.0, "m", None, "{}", 0, "", None, 1)
    saved = ("bundle", "local", None, "name", "{}", "[]", 0, 1.0, "null")
    with closing(sqlite3.connect(":memory:")) as db:
        migrate(db, MIGRATIONS[:6])
        with db:
            for table, row in (("machines", machine), ("saved_states", saved)):
                db.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)
        migrate(db)
        assert tables.machines(db) == [(*machine, "{}", "{}", 0)]
        assert tables.saved_states(db) == [(*saved, "{}")]
