"""Tenants and their tokens, in a store of their own that the server and the command line use.

Only a token's SHA-256 is kept. A token is 256 random bits, so a slow hash would add nothing.
"""

import hashlib
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from sqlite3 import Connection, IntegrityError
from typing import NamedTuple

from anyio import to_thread

from sandbox_core.errors import limit_reached, policy_denied
from sandbox_core.home import Home
from sandbox_core.store import Store, open_store
from sandbox_core.system.logs import timestamp

_PREFIX, _E2B_PREFIX = PREFIXES = "fc_", "e2b_"
MAX_TOKENS_PER_TENANT = 10_000
# Longer than a call waits, so that one under way can still be ended by revoking its token.
_KEPT_AFTER_EXPIRY_S = 2 * 3600

# As with the daemon's store, a step that has been released is never changed.
MIGRATIONS = (
    """
    CREATE TABLE tenants (name TEXT PRIMARY KEY);

    CREATE TABLE tokens (
        id TEXT PRIMARY KEY,
        tenant TEXT NOT NULL REFERENCES tenants ON DELETE CASCADE,
        created_at REAL NOT NULL,
        expires_at REAL NOT NULL,
        machine TEXT,
        machine_id TEXT,
        tools TEXT NOT NULL,
        parent_id TEXT REFERENCES tokens ON DELETE CASCADE,
        sha256 TEXT NOT NULL UNIQUE
    );
    CREATE INDEX tokens_by_parent ON tokens (parent_id);
    """,
)


class Token(NamedTuple):
    id: str
    tenant: str
    created_at: float
    expires_at: float
    # The name is for people. It is the id that binds, since a name can be used again.
    machine: str | None
    machine_id: str | None
    tools: tuple[str, ...] | None
    # The token that made it, and with which it is revoked.
    parent_id: str | None

    def for_the_record(self) -> dict[str, object]:
        limits = {"machine": self.machine, "machine_id": self.machine_id, "tools": self.tools}
        given = {name: limit for name, limit in limits.items() if limit is not None}
        return {"token": self.id, **given, "expires_at": timestamp(self.expires_at)}


class Accounts:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def tenants(self) -> list[str]:
        rows = await self._store.run(lambda db: db.execute("SELECT name FROM tenants").fetchall())
        return [name for (name,) in rows]

    async def has_tenant(self, name: str) -> bool:
        query = "SELECT 1 FROM tenants WHERE name = ?"
        return bool(await self._store.run(lambda db: db.execute(query, (name,)).fetchone()))

    async def add_tenant(self, name: str) -> None:
        await self._change("INSERT OR IGNORE INTO tenants VALUES (?)", name)

    async def remove_tenant(self, name: str) -> None:
        await self._change("DELETE FROM tenants WHERE name = ?", name)

    async def create_token(
        self,
        tenant: str,
        expires_at: float,
        *,
        machine: str | None = None,
        machine_id: str | None = None,
        tools: Sequence[str] | None = None,
        parent_id: str | None = None,
        for_e2b: bool = False,
    ) -> tuple[str, Token]:
        """The secret, which cannot be had again, and its row."""
        # Some releases of E2B's SDKs refuse a key in any other form.
        secret = (
            _E2B_PREFIX + secrets.token_hex(32) if for_e2b else _PREFIX + secrets.token_urlsafe(32)
        )
        names = None if tools is None else tuple(dict.fromkeys(tools))
        token_id, now = secrets.token_hex(8), time.time()
        token = Token(token_id, tenant, now, expires_at, machine, machine_id, names, parent_id)
        await self._store.run(_add, token, _sha256(secret))
        await self._store.flush()
        return secret, token

    async def revoke(self, token_id: str) -> None:
        await self._change("DELETE FROM tokens WHERE id = ?", token_id)

    async def tokens(self) -> list[Token]:
        return await self._store.run(_select, "expires_at > ?", time.time())

    async def by_secret(self, secret: str) -> Token | None:
        """It may have expired, as with `by_id`."""
        return next(iter(await self._store.run(_select, "sha256 = ?", _sha256(secret))), None)

    async def by_id(self, token_id: str) -> Token | None:
        return next(iter(await self._store.run(_select, "id = ?", token_id)), None)

    async def _change(self, statement: str, value: str) -> None:
        await self._store.run(lambda db: db.execute(statement, (value,)).close())
        await self._store.flush()  # A power cut must not give back what was revoked.


@asynccontextmanager
async def open_accounts(home: Home) -> AsyncIterator[Accounts]:
    await to_thread.run_sync(home.create)
    async with open_store(home.accounts, MIGRATIONS) as store:
        yield Accounts(store)


def _sha256(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _select(db: Connection, condition: str, value: str | float) -> list[Token]:
    """`condition` is a constant."""
    query = f"SELECT * FROM tokens WHERE {condition} ORDER BY created_at"  # noqa: S608
    tokens = []
    for *start, tools, parent_id, _ in db.execute(query, (value,)):
        names = json.loads(tools)
        tokens.append(Token._make([*start, None if names is None else tuple(names), parent_id]))
    return tokens


def _add(db: Connection, token: Token, sha256: str) -> None:
    db.execute(
        "DELETE FROM tokens WHERE expires_at <= ?", (token.created_at - _KEPT_AFTER_EXPIRY_S,)
    )
    count = "SELECT count(*) FROM tokens WHERE tenant = ? AND expires_at > ?"
    if db.execute(count, (token.tenant, token.created_at)).fetchone()[0] >= MAX_TOKENS_PER_TENANT:
        raise limit_reached(
            f"A tenant can have {MAX_TOKENS_PER_TENANT} tokens. Revoke those that are no longer "
            "needed."
        )
    row = (*token[:6], json.dumps(token.tools), token.parent_id, sha256)
    try:
        db.execute("INSERT INTO tokens VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
    except IntegrityError:
        raise policy_denied("Your own token has just been revoked.") from None
