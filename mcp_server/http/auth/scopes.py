"""The names to which a token can be limited."""

from collections.abc import Sequence

from sandbox_core.api.reports import CONSOLE, GetUsage

METRICS = "metrics"


def check_tools(names: Sequence[str]) -> Sequence[str]:
    """Raises ValueError."""
    from mcp_server.mcp.tools import TOOLS  # Late, since it takes a second to import the SDK.

    known = [*TOOLS, GetUsage.operation, CONSOLE, METRICS]
    if not names or not set(names) <= set(known):
        raise ValueError(f"name one or more of {', '.join(known)}")
    return names
