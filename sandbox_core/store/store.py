"""A connection to SQLite. Only the daemon that holds the home's lock opens the store itself."""

import logging
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import anyio
from anyio import to_thread

from sandbox_core.errors import not_ready
from sandbox_core.store.migrations import MIGRATIONS, migrate
from sandbox_core.system.locks import wait_for_lock

logger = logging.getLogger(__name__)

_MAX_IDLE_LOG_BYTES = 1024 * 1024
_OPEN_TIMEOUT_S = 30

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Store:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._one_at_a_time = anyio.CapacityLimiter(1)

    async def run(
        self,
        query: Callable[Concatenate[sqlite3.Connection, _P], _T],
        *arguments: _P.args,
        **options: _P.kwargs,
    ) -> _T:
        """Run a function of `store.tables` as one transaction.

        It cannot be cancelled, so the caller always knows whether it happened. A commit survives
        the death of any process; to survive a power cut it needs `flush`.
        """

        def transaction() -> _T:
            with self._connection:
                return query(self._connection, *arguments, **options)

        with anyio.CancelScope(shield=True):
            result = await to_thread.run_sync(transaction, limiter=self._one_at_a_time)
        return result

    async def forget_then_free(
        self, forget: Callable[[sqlite3.Connection], None], free: Callable[[], Awaitable[None]]
    ) -> None:
        """In that order, unless the disk is so full that the store first needs the room."""
        try:
            await self.run(forget)
        except sqlite3.OperationalError:
            await free()
            await self.run(forget)
        else:
            await free()

    async def flush(self) -> None:
        """Never raises, since what has been committed stands whether or not this works."""
        try:
            await self.run(lambda db: db.execute("PRAGMA wal_checkpoint").fetchall())
        except sqlite3.Error:
            logger.exception("Could not flush the store")


def _connect(path: Path, migrations: Sequence[str]) -> sqlite3.Connection:
    connection = sqlite3.connect(path, check_same_thread=False)
    try:
        with wait_for_lock(path.with_suffix(".lock"), _OPEN_TIMEOUT_S):
            migrate(connection, migrations)
            connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute(f"PRAGMA journal_size_limit = {_MAX_IDLE_LOG_BYTES}")
        connection.execute("PRAGMA foreign_keys = ON")
    except BaseException:
        connection.close()
        raise
    return connection


@asynccontextmanager
async def open_store(path: Path, migrations: Sequence[str] = MIGRATIONS) -> AsyncIterator[Store]:
    try:
        connection = await to_thread.run_sync(_connect, path, migrations)
    except (sqlite3.Error, OSError) as error:
        raise not_ready(
            f"The store {path} cannot be opened: {error}. Check the disk, or restore the file "
            "from a backup."
        ) from error
    try:
        yield Store(connection)
    finally:
        with anyio.CancelScope(shield=True):
            await to_thread.run_sync(connection.close)
