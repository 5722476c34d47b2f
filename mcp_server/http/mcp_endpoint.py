"""MCP over Streamable HTTP, for the stateless revision and for those with a handshake."""

from collections.abc import Callable

import anyio
from anyio.abc import TaskGroup, TaskStatus
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.requests import Request
from starlette.types import Send

from mcp_server.http.allowances import Allowances
from mcp_server.http.auth.principal import Principal
from mcp_server.http.exchanges import LARGEST_JSON_BYTES, read_json_body
from mcp_server.http.mcp_sessions import Sessions
from mcp_server.mcp.server import Context, McpCaller, make_server
from mcp_server.mcp.tools import HOSTED_INSTRUCTIONS
from sandbox_core.api import Host
from sandbox_core.api.catalog import HOSTED_TOOLS
from sandbox_core.concurrency.keyed_lock import KeyedLock

SESSION_IDLE_S = 3600


class McpEndpoint:
    """Each tenant's sessions are apart, so that none can use up another's."""

    def __init__(
        self, host_for: Callable[[Principal], Host], allowances: Allowances, tasks: TaskGroup
    ) -> None:
        self._host_for = host_for
        self._allowances = allowances
        self._tasks = tasks
        self._server = make_server(HOSTED_TOOLS, HOSTED_INSTRUCTIONS, self._client_of)
        self._sessions: dict[str, Sessions] = {}
        self._starting = KeyedLock[str]()

    async def answer(self, http: Request, send: Send, principal: Principal) -> None:
        async with self._starting.hold(principal.tenant):
            if principal.tenant not in self._sessions:
                self._sessions[principal.tenant] = await self._tasks.start(self._keep_sessions)
        body = await read_json_body(http, self._allowances, principal, LARGEST_JSON_BYTES)
        await self._sessions[principal.tenant].handle(http, body, send, principal)

    async def _keep_sessions(self, task_status: TaskStatus[Sessions]) -> None:
        # With no settings for Host and Origin, since the gate checks those for every route.
        manager = StreamableHTTPSessionManager(
            self._server,
            session_idle_timeout=SESSION_IDLE_S,
            max_request_body_size=LARGEST_JSON_BYTES,
        )
        async with manager.run():
            task_status.started(Sessions(manager))
            await anyio.sleep_forever()

    def _client_of(self, context: Context) -> McpCaller:
        """By the request that carried this message, never by what opened its session."""
        assert context.request is not None
        principal: Principal = context.request.state.principal
        return McpCaller(self._host_for(principal), principal.tenant, principal.caller)
