"""MCP on standard input and output. Clients kill this process without warning, and may."""

import logging
import os
from pathlib import Path

import anyio
from mcp.server.stdio import stdio_server

from mcp_server.mcp.server import McpCaller, make_server
from mcp_server.mcp.tools import INSTRUCTIONS
from mcp_server.mcp.workspaces import Workspaces
from sandbox_core.api import Caller
from sandbox_core.api.catalog import TOOLS
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home, cache_directory
from sandbox_core.rpc import control
from sandbox_core.rpc.client import SocketHost

logger = logging.getLogger(__name__)


async def serve_stdio(home: Home, tenant: str, workspace: Path | None) -> None:
    host = SocketHost(home)
    workspaces = Workspaces(host, workspace, protected=(home.path, cache_directory()))
    client = McpCaller(host, tenant, Caller(who=f"stdio:{os.getpid()}"))
    server = make_server(TOOLS, INSTRUCTIONS, lambda context: client, workspaces)
    async with stdio_server() as (reader, writer), anyio.create_task_group() as tasks:
        tasks.start_soon(_start_daemon, home)
        await server.run(reader, writer, server.create_initialization_options())
        tasks.cancel_scope.cancel()


async def _start_daemon(home: Home) -> None:
    """Early, so that it can build the image, yet in the background, so that discovery is quick."""
    try:
        await (await control.connect_to_host(home)).aclose()
    except FirecellError as error:
        logger.warning("%s", error)  # The first call will meet it again, and tell the model.
