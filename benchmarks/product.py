"""The product as a client meets it: through MCP on stdio, with a home and a daemon of its own."""

import json
import os
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
from mcp import Client, StdioServerParameters

from policies.names import LOCAL_TENANT
from sandbox_core.api.daemon import GetStatus
from sandbox_core.config import Config
from sandbox_core.home import Home
from sandbox_core.rpc import control
from sandbox_core.rpc.client import SocketHost

_POOL_TIMEOUT_S = 60


class Product:
    def __init__(self, home: Home, client: Client, pool_size: int) -> None:
        self.home = home
        self._client = client
        self._pool_size = pool_size

    def daemon_pid(self) -> int:
        daemon = control.find_daemon(self.home)
        assert daemon is not None
        daemon.close()
        return daemon.pid

    async def call(self, tool: str, /, **arguments: object) -> dict[str, Any]:
        result = await self._client.call_tool(tool, arguments)
        if result.is_error or result.structured_content is None:
            raise RuntimeError(f"{tool} failed: {result.content}")
        fields: dict[str, Any] = result.structured_content
        return fields

    async def be_refused(self) -> None:
        if not (await self._client.call_tool("exec", {})).is_error:
            raise RuntimeError("a call with no arguments was carried out")

    async def run(self, machine: str, command: str, **arguments: object) -> dict[str, Any]:
        result = await self.call("exec", machine=machine, command=command, **arguments)
        if result["exit_code"] != 0:
            raise RuntimeError(f"{command} failed: {result}")
        return result

    @asynccontextmanager
    async def created(self, **arguments: object) -> AsyncIterator[tuple[str, float]]:
        """A machine, and the seconds from asking for it to the first result of `true`."""
        started = time.perf_counter()
        machine = (await self.call("create_isolated_machine", **arguments))["machine"]
        await self.run(machine, "true")
        elapsed_s = time.perf_counter() - started
        # A refill must not be left running into somebody else's measurement.
        with anyio.fail_after(_POOL_TIMEOUT_S):
            host = SocketHost(self.home)
            while (await host.call(LOCAL_TENANT, GetStatus())).pooled < self._pool_size:  # noqa: ASYNC110
                await anyio.sleep(0.05)
        yield machine, elapsed_s
        await self.call("destroy_machine", machine=machine)


def write_config(home: Home, config: Config) -> None:
    home.create()
    settings = config.model_dump(mode="json", exclude_none=True)
    home.config.write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()))


@asynccontextmanager
async def open_product(home: Home, config: Config, workspace: Path) -> AsyncIterator[Product]:
    write_config(home, config)
    server = StdioServerParameters(
        command=sys.executable,
        args=["-P", "-m", "mcp_server", "mcp"],
        env={**os.environ, "FIRECELL_HOME": str(home.path)},
        cwd=workspace,
    )
    try:
        async with Client(server) as client:
            product = Product(home, client, config.pool_size)
            async with product.created():  # Boots the template, and fills the pool.
                pass
            yield product
    finally:
        with anyio.CancelScope(shield=True):
            await control.stop(home)
