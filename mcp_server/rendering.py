"""From a result or an error to what a model sees.

Some clients show a model only `content` and others only `structuredContent`, so each is complete.
"""

import json
from typing import Any

from mcp import types

from sandbox_core.api import Result
from sandbox_core.errors import FirecellError


def render_error(error: FirecellError) -> types.CallToolResult:
    """Text alone: some clients would show structured content in its place."""
    return types.CallToolResult(content=[types.TextContent(text=str(error))], is_error=True)


def render_result(result: Result) -> types.CallToolResult:
    fields = _without_empty_parts(result.model_dump(mode="json"))
    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"))
    return types.CallToolResult(content=[types.TextContent(text=text)], structured_content=fields)


def _without_empty_parts(fields: dict[str, Any]) -> dict[str, Any]:
    if "effects" in fields:
        fields["effects"] = {name: part for name, part in fields["effects"].items() if part}
    for each in (fields, *(m for m in fields.get("machines", ()) if isinstance(m, dict))):
        if not each["notes"]:
            del each["notes"]
    return fields
