"""A `firecell serve` for a benchmark."""

import os
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from benchmarks.clusters import FIRECELL, running
from mcp_server.http.auth.accounts import open_accounts
from policies.names import LOCAL_TENANT
from sandbox_core.home import Home


class Server(NamedTuple):
    url: str
    # In the form that E2B's SDKs take too.
    token: str
    pid: int


@asynccontextmanager
async def serving(home: Home) -> AsyncIterator[Server]:
    async with open_accounts(home) as accounts:
        await accounts.add_tenant(LOCAL_TENANT)
        token, _ = await accounts.create_token(LOCAL_TENANT, time.time() + 3600, for_e2b=True)
    os.environ["no_proxy"] = f"127.0.0.1,{os.environ.get('no_proxy', '')}"
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    serve = [*FIRECELL, "serve", "--listen", address]
    async with running(serve, {"FIRECELL_HOME": str(home.path)}, b"Listening") as pid:
        yield Server(f"http://{address}", token, pid)
