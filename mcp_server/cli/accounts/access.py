"""The accounts, for a command that is not async."""

import sqlite3
from collections.abc import Awaitable, Callable
from typing import TypeVar

from mcp_server.http.auth.accounts import Accounts, open_accounts
from sandbox_core.concurrency import clock
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home

_T = TypeVar("_T")


def with_accounts(home: Home, work: Callable[[Accounts], Awaitable[_T]]) -> _T:
    async def run() -> _T:
        async with open_accounts(home) as accounts:
            return await work(accounts)

    try:
        return clock.run(run)
    except sqlite3.Error as error:
        raise FirecellError(
            "not_ready", f"Cannot use {home.accounts}: {error}. Check the disk, and try again."
        ) from error
