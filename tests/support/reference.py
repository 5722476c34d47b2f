"""Prints the tool reference. A test checks that docs/reference.md is what this gives."""

from mcp_server.mcp.tools import INSTRUCTIONS, definitions
from sandbox_core.api.catalog import HOSTED_TOOLS, TOOLS

_INTRODUCTION = """\
# Tool reference

What a model is told of each tool, word for word. [Tools](tools.md) has the behaviour and limits
behind them. `scripts/write-reference` writes this page from the code."""
_HINTS = {
    "read_only": "read-only",
    "destructive": "destructive",
    "idempotent": "idempotent",
    "open_world": "open-world",
}


def _type(field):
    if "enum" in field:
        return ", ".join(f"`{each}`" for each in field["enum"])
    return f"list of {field['items']['type']}" if field["type"] == "array" else field["type"]


def _section(tool, heading):
    (definition,) = definitions({tool.request.operation: tool})
    schema = definition.input_schema
    rows = [
        f"| `{name}`{'' if name in schema['required'] else ', optional'} | {_type(field)} | "
        f"{_plain(field['description'])} |"
        for name, field in schema["properties"].items()
    ]
    table = "\n".join(["| Argument | Type | Meaning |", "|---|---|---|", *rows]) if rows else ""
    fields = [f"`{name}`" for name in tool.request.result_type().model_fields if name != "notes"]
    hints = [text for name, text in _HINTS.items() if name in tool.hints]
    end = f"Result: {', '.join(fields)}. Hints: {', '.join(hints) or 'none'}."
    return [f"## {heading}", _plain(definition.description), table, end]


def _plain(text):
    return text.replace("*", r"\*").replace("|", r"\|")


def page():
    parts = [_INTRODUCTION, "## The server's instructions", f"```text\n{INSTRUCTIONS}```"]
    for name in (each.name for each in definitions(TOOLS)):
        tool = TOOLS[name]
        parts += _section(tool, f"`{name}`")
        if HOSTED_TOOLS[name] != tool:
            parts += _section(HOSTED_TOOLS[name], f"`{name}` on HTTP")
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    print(page())
