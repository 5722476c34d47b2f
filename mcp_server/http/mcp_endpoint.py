"""MCP over Streamable HTTP, for the stateless revision and for those with a handshake."""

from collections import Counter, OrderedDict
from contextlib import suppress

import anyio
import pydantic_core
from anyio.abc import TaskGroup, TaskStatus
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import Message, Scope, Send

from mcp_server.http.allowances import Allowances
from mcp_server.http.auth.principal import Principal
from mcp_server.http.exchanges import (
    LARGEST_JSON_BYTES,
    TOO_LARGE_REMEDY,
    check_length,
    check_parts,
    max_json_bytes,
    read_json_body,
)
from mcp_server.http.tenant_host import HostFor
from mcp_server.mcp.server import Context, McpCaller, make_server
from mcp_server.mcp.tools import HOSTED_INSTRUCTIONS
from sandbox_core.api.catalog import HOSTED_TOOLS
from sandbox_core.concurrency.keyed_lock import KeyedLock

SESSION_IDLE_S = 3600
MAX_SESSIONS = 4096
MAX_SESSIONS_PER_NARROWED_TOKEN = 16
# A session keeps its handshake for as long as it lives.
MAX_HANDSHAKE_BYTES = 16 * 1024
MAX_HANDSHAKE_PARTS = 256
_HEADER = "mcp-session-id"


class McpEndpoint:
    """Each tenant's sessions are apart, so that none can use up another's."""

    def __init__(
        self,
        host_for: HostFor,
        allowances: Allowances,
        tasks: TaskGroup,
        *,
        stateless: bool = False,
    ) -> None:
        def client_of(context: Context) -> McpCaller:
            """By the request that carried this message, never by what opened its session."""
            assert context.request is not None
            principal: Principal = context.request.state.principal
            return McpCaller(host_for(principal), principal.tenant, principal.caller)

        self._allowances = allowances
        self._tasks = tasks
        self._stateless = stateless
        self._server = make_server(HOSTED_TOOLS, HOSTED_INSTRUCTIONS, client_of)
        self._sessions: dict[str, Sessions] = {}
        self._starting = KeyedLock[str]()

    async def answer(self, http: Request, send: Send, principal: Principal) -> None:
        async with self._starting.hold(principal.tenant):
            if principal.tenant not in self._sessions:
                self._sessions[principal.tenant] = await self._tasks.start(self._keep_sessions)
        body = await read_json_body(http, self._allowances, principal, LARGEST_JSON_BYTES)
        await self._sessions[principal.tenant].handle(http, body, send, principal)

    async def _keep_sessions(self, task_status: TaskStatus["Sessions"]) -> None:
        # With no settings for Host and Origin, since the gate checks those for every route.
        manager = StreamableHTTPSessionManager(
            self._server,
            stateless=self._stateless,
            session_idle_timeout=None if self._stateless else SESSION_IDLE_S,
            max_request_body_size=LARGEST_JSON_BYTES,
        )
        async with manager.run():
            task_status.started(Sessions(manager))
            await anyio.sleep_forever()


class Sessions:
    """One tenant's. Beyond a limit the longest idle one is ended, and its client opens another."""

    def __init__(self, manager: StreamableHTTPSessionManager) -> None:
        self._manager = manager
        self._owners = OrderedDict[str, str]()
        self._under_way = Counter[str]()

    async def handle(self, http: Request, body: bytes, send: Send, principal: Principal) -> None:
        who, session = principal.caller.who, http.headers.get(_HEADER, "")
        method, tool = _subject_of(body)
        check_length(len(body), max_json_bytes(tool), TOO_LARGE_REMEDY)
        if method == "initialize":
            check_length(len(body), MAX_HANDSHAKE_BYTES, "Send less in `initialize`.")
            check_parts(body, MAX_HANDSHAKE_PARTS)
        is_own = self._owners.get(session) == who
        if is_own:
            self._owners.move_to_end(session)
        unread = [{"type": "http.request", "body": body}]

        async def receive() -> Message:
            return unread.pop() if unread else await http.receive()

        async def watch(message: Message) -> None:
            if message.get("status") == 200:
                if is_own and http.method == "DELETE":
                    self._owners.pop(session, None)
                elif not session and (opened := Headers(raw=message["headers"]).get(_HEADER)):
                    await self._enter(opened, principal, http.scope)
            await send(message)

        used = Counter([session] if is_own else [])
        self._under_way += used
        try:
            await self._manager.handle_request(_as(who, http.scope), receive, watch)
        finally:
            self._under_way -= used

    async def _enter(self, session: str, principal: Principal, scope: Scope) -> None:
        self._owners[session] = who = principal.caller.who
        own = [each for each, owner in self._owners.items() if owner == who]
        if principal.is_narrowed and len(own) > MAX_SESSIONS_PER_NARROWED_TOKEN:
            candidates = own
        else:
            candidates = list(self._owners) if len(self._owners) > MAX_SESSIONS else []
        # Those with a request under way are bounded by the limit on requests.
        if idle := [each for each in candidates if each != session and not self._under_way[each]]:
            await self._end(idle[0], scope)

    async def _end(self, session: str, like: Scope) -> None:
        """As its owner would, since the SDK has no other way."""

        async def receive() -> Message:
            return {"type": "http.request"}

        async def discard(message: Message) -> None:
            pass

        scope = {**like, "method": "DELETE", "headers": [(_HEADER.encode(), session.encode())]}
        await self._manager.handle_request(_as(self._owners.pop(session), scope), receive, discard)


def _as(who: str, scope: Scope) -> Scope:
    """The SDK lets only the one who opened a session use it."""
    return {**scope, "user": AuthenticatedUser(AccessToken(token="", client_id=who, scopes=[]))}


def _subject_of(body: bytes) -> tuple[str, str]:
    """A message's method, and the tool that it calls. Either may be empty."""
    with suppress(ValueError):
        match pydantic_core.from_json(body):
            case {"method": "tools/call", "params": {"name": str(tool)}}:
                return "tools/call", tool
            case {"method": str(method)}:
                return method, ""
    return "", ""
