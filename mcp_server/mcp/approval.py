"""Asking the user whether a machine may go beyond the policy's ceiling.

The answer comes from the client, in a part of the protocol that a model does not write.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp_types.version import is_version_at_least

_ANSWER_TIMEOUT_S = 600
# From this revision on, a server cannot ask in the middle of a call. The client calls again.
_CALLS_AGAIN_SINCE = "2026-07-28"
# Some clients accept a form with no fields by themselves.
_FORM = {
    "type": "object",
    "properties": {"allow": {"type": "boolean", "title": "Allow", "default": False}},
    "required": ["allow"],
}


def question(machine: str | None, entries: Sequence[str]) -> str:
    """Of the model's words it has only a name and hosts, in ASCII, as they will be dialled."""
    whom = f"the machine `{machine}`" if machine else "a new machine"
    return (
        f"The agent wants {whom} to reach {', '.join(entries)}, which firecell's policy does not "
        "allow. Anything in the machine could be sent there. Allow this for that machine and its "
        "forks?"
    )


def calls_again(context: ServerRequestContext[Any]) -> bool:
    return is_version_at_least(context.protocol_version, _CALLS_AGAIN_SINCE)


def can_ask(context: ServerRequestContext[Any]) -> bool:
    capabilities = context.session.client_capabilities
    modes = capabilities.elicitation if capabilities else None
    return modes is not None and (modes.form is not None or modes.url is None)


async def ask(
    context: ServerRequestContext[Any], params: types.CallToolRequestParams, message: str
) -> bool | types.InputRequiredResult:
    """The user's answer, or the result with which to have the client ask and call again."""
    answer: object = None
    if calls_again(context):
        # So that an answer holds only for the very question that was shown.
        key = hashlib.sha256(message.encode()).hexdigest()
        answer = (params.input_responses or {}).get(key)
        if answer is None:
            form = types.ElicitRequestFormParams(message=message, requested_schema=_FORM)
            return types.InputRequiredResult(input_requests={key: types.ElicitRequest(params=form)})
    else:
        with anyio.move_on_after(_ANSWER_TIMEOUT_S), suppress(MCPError):
            answer = await context.session.elicit_form(message, _FORM, context.request_id)
    return (
        isinstance(answer, types.ElicitResult)
        and answer.action == "accept"
        and (answer.content or {}).get("allow") is True
    )
