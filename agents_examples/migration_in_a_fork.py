"""Try each migration on a live copy of the machine, and apply only one that loses no row."""

from sandbox_core import Firecell, Machine

SCHEMA = """
CREATE TABLE users (id INTEGER PRIMARY KEY, email TEXT);
INSERT INTO users (email) VALUES ('a@example.com'), (NULL), ('b@example.com');
"""
MIGRATIONS = {
    "careless": """
        CREATE TABLE new (id INTEGER PRIMARY KEY, email TEXT NOT NULL);
        INSERT OR IGNORE INTO new SELECT * FROM users;
        DROP TABLE users; ALTER TABLE new RENAME TO users;
    """,
    "careful": """
        CREATE TABLE new (id INTEGER PRIMARY KEY, email TEXT NOT NULL);
        INSERT INTO new SELECT id, ifnull(email, '') FROM users;
        DROP TABLE users; ALTER TABLE new RENAME TO users;
    """,
}
APPLY = """
import sqlite3, sys
db = sqlite3.connect("app.db")
db.executescript(sys.stdin.read())
print(db.execute("SELECT count(*) FROM users").fetchone()[0])
"""


def apply(machine: Machine, sql: str) -> int | None:
    """How many users there are afterwards, or None if it failed."""
    result = machine.exec("python3 apply.py", stdin=sql)
    return int(result.stdout) if result.ok else None


def main() -> None:
    with Firecell().create() as machine:
        machine.write("apply.py", APPLY)
        users = apply(machine, SCHEMA)
        for name, sql in MIGRATIONS.items():
            with machine.fork() as copy:
                left = apply(copy, sql)
            print(f"{name}: {left} of {users} users are left in the copy")
            if left == users:
                print(f"Applied {name}. The original has {apply(machine, sql)} users.")
                break


if __name__ == "__main__":
    main()
