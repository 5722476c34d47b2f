"""The store: what the daemon must remember, in SQLite."""
