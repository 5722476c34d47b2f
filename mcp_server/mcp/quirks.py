"""What particular clients add to a call, and how long they will wait for its answer."""

from collections.abc import Mapping
from typing import Any

from mcp.server.context import ServerRequestContext

from sandbox_core.api import Request

# Gemini CLI adds this to every tool's schema for its own scheduler, and then sends it on.
_NOT_FOR_US = ("wait_for_previous",)
# These cancel a call after a fixed time, whatever its progress, and that would kill its command.
# By the name that each gives itself: a little under that time.
_LONGEST_WAIT_S = {
    "claude-ai": 50,
    "cursor-vscode": 50,
    "codex-mcp-client": 280,
    "gemini-cli-mcp-client": 580,
}


def parse_call(
    context: ServerRequestContext[Any], kind: type[Request[Any]], arguments: Mapping[str, Any]
) -> Request[Any]:
    request = kind.parse(
        {name: each for name, each in arguments.items() if name not in _NOT_FOR_US}
    )
    client = context.session.client_params
    longest_s = _LONGEST_WAIT_S.get(client.client_info.name) if client else None
    if longest_s is not None and getattr(request, "wait_s", 0) > longest_s:
        return request.model_copy(update={"wait_s": longest_s})
    return request
