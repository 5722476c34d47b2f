import pytest
from mcp import Client, types

from mcp_server.mcp import server
from mcp_server.mcp.tools import INSTRUCTIONS
from sandbox_core.api import Caller, Result
from sandbox_core.api.catalog import TOOLS

pytestmark = pytest.mark.anyio


class Recorder:
    async def call(self, tenant, request, progress, caller):
        self.request = request
        return Result()


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize(
    ("client", "asked_s", "waited_s"),
    [("claude-ai", 600, 50), ("claude-ai", 5, 5), ("codex-mcp-client", 600, 280), ("a", 600, 600)],
)
async def test_a_wait_ends_before_its_client_would_cancel_it(mode, client, asked_s, waited_s):
    host = Recorder()
    served = server.make_server(
        TOOLS, INSTRUCTIONS, lambda _: server.McpCaller(host, "a", Caller())
    )
    info = types.Implementation(name=client, version="1")
    async with Client(served, mode=mode, client_info=info) as connected:
        await connected.call_tool("exec", {"machine": "box", "command": ":", "wait_s": asked_s})
    assert host.request.wait_s == waited_s
