import sqlite3
from contextlib import closing

from sandbox_core.store import tables
from sandbox_core.store.migrations import migrate


def test_pruning_drops_the_output_and_then_the_jobs_that_ended_first(monkeypatch):
    monkeypatch.setattr(tables, "MAX_KEPT_JOBS", 3)
    monkeypatch.setattr(tables, "MAX_KEPT_OUTPUT_BYTES", 20)
    with closing(sqlite3.connect(":memory:")) as db:
        migrate(db)
        for name in ("long", "running", "a", "b", "c"):
            tables.put_job(db, tables.JobRow("m", name, "", 1, False, False, None, None, "never"))
        for name in ("a", "b", "c", "long"):
            tables.end_job(db, "m", name, "{}", bytes(10))
        tables.prune_jobs(db, "m")
        kept = dict(db.execute("SELECT name, length(output) FROM jobs"))
    assert kept == {"long": 10, "c": 10, "b": None, "running": None}
