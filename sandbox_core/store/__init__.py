"""The store: what the daemon must remember, in SQLite."""

from sandbox_core.store.store import Store, open_store

__all__ = ["Store", "open_store"]
