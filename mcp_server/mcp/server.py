"""An MCP server over a `Host`. It holds no state about machines."""

import itertools
from collections.abc import Awaitable, Callable, Mapping
from importlib.metadata import version
from typing import Any, NamedTuple, NoReturn, TypeVar

from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server

from mcp_server.mcp import approval
from mcp_server.mcp.quirks import parse_call
from mcp_server.mcp.rendering import render_error, render_result
from mcp_server.mcp.tools import definitions
from mcp_server.mcp.workspaces import Workspaces
from sandbox_core.api import Caller, Host
from sandbox_core.api.catalog import Tool
from sandbox_core.api.copies import CopyIn, CopyOut
from sandbox_core.errors import ApprovalNeededError, FirecellError, not_found

Context = ServerRequestContext[Any]
_T = TypeVar("_T")


class McpCaller(NamedTuple):
    """Whom a request is from, and where it goes."""

    host: Host
    tenant: str
    caller: Caller


def make_server(
    tools: Mapping[str, Tool],
    instructions: str,
    client_of: Callable[[Context], McpCaller],
    workspaces: Workspaces | None = None,
) -> Server[Any]:
    """The SDK's low-level server, because its high-level one drops unknown arguments unseen."""
    listed = definitions(tools)

    async def list_tools(
        context: Context, params: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        caller = client_of(context).caller
        return types.ListToolsResult(tools=[d for d in listed if caller.may_use(d.name)])

    async def call_tool(
        context: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        host, tenant, caller = client_of(context)
        caller = caller.model_copy(update={"can_ask": approval.can_ask(context)})
        if params.name not in tools:  # As a result, since not every client shows a model the rest.
            names = ", ".join(filter(caller.may_use, sorted(tools)))
            return render_error(not_found(f"No such tool. Use one of: {names}."))
        steps = itertools.count(1)

        async def progress(message: str) -> None:
            await context.session.report_progress(next(steps), None, message)

        try:
            request = parse_call(context, tools[params.name].request, params.arguments or {})
            if workspaces is not None and isinstance(request, CopyIn | CopyOut):
                found = await workspaces.find(context, params, request)
                if isinstance(found, types.InputRequiredResult):
                    return found
                return render_result(await found.copy(tenant, request, progress, caller))
            try:
                return render_result(await host.call(tenant, request, progress, caller))
            except ApprovalNeededError as error:
                if not caller.can_ask:
                    raise
                denial = error
            machine = getattr(request, "machine", None) or getattr(request, "name", None)
            answer = await approval.ask(context, params, approval.question(machine, denial.entries))
            if isinstance(answer, types.InputRequiredResult):
                return answer
            if not answer:
                raise FirecellError(denial.code, f"The user did not approve. {denial.message}")
            caller = caller.model_copy(update={"approved": denial.entries})
            return render_result(await host.call(tenant, request, progress, caller))
        except FirecellError as error:
            return render_error(error)

    return Server(
        "firecell",
        version=version("firecell"),
        instructions=instructions,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_prompts=_always(types.ListPromptsResult(prompts=[])),
        on_list_resources=_always(types.ListResourcesResult(resources=[])),
        on_list_resource_templates=_always(
            types.ListResourceTemplatesResult(resource_templates=[])
        ),
        on_read_resource=_no_resource,
    )


def _always(result: _T) -> Callable[[Context, object], Awaitable[_T]]:
    """Many clients ask for these lists whatever a server declares, and show an error as one."""

    async def answer(context: Context, params: object) -> _T:
        return result

    return answer


async def _no_resource(context: Context, params: types.ReadResourceRequestParams) -> NoReturn:
    raise MCPError(types.INVALID_PARAMS, "There are no resources. Use tools.", {"uri": params.uri})
