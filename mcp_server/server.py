"""An MCP server over a `Host`. It holds no state about machines."""

import itertools
from importlib.metadata import version
from typing import Any

from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server

from mcp_server import approval
from mcp_server.rendering import render_error, render_result
from mcp_server.tools import INSTRUCTIONS, TOOLS
from sandbox_core.api import Caller, Host
from sandbox_core.errors import ApprovalNeededError, FirecellError


def make_server(host: Host, tenant: str) -> Server[Any]:
    """The SDK's low-level server, because its high-level one drops unknown arguments unseen."""
    definitions = [tool.definition() for tool in TOOLS.values()]

    async def list_tools(
        context: ServerRequestContext[Any], params: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        return types.ListToolsResult(tools=definitions)

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        if params.name not in TOOLS:
            raise MCPError(types.INVALID_PARAMS, f"No such tool. Use one of: {', '.join(TOOLS)}.")
        steps = itertools.count(1)

        async def progress(message: str) -> None:
            await context.session.report_progress(next(steps), None, message)

        try:
            request = TOOLS[params.name].request.parse(params.arguments or {})
            try:
                return render_result(await host.call(tenant, request, progress))
            except ApprovalNeededError as error:
                if not approval.can_ask(context):
                    raise
                denial = error
            machine = getattr(request, "machine", None) or getattr(request, "name", None)
            answer = await approval.ask(context, params, approval.question(machine, denial.entries))
            if isinstance(answer, types.InputRequiredResult):
                return answer
            if not answer:
                raise FirecellError(denial.code, f"The user did not approve. {denial.message}")
            caller = Caller(approved=denial.entries)
            return render_result(await host.call(tenant, request, progress, caller))
        except FirecellError as error:
            return render_error(error)

    return Server(
        "firecell",
        version=version("firecell"),
        instructions=INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
