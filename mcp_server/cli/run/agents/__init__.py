"""What `firecell run` knows of each agent. A run uses it in this order:

    agent = find("claude")
    image = ensure_image(operator, agent, parent)  # Outside any event loop.
    ...  # Make a machine of `image`, with at least `agent.memory_mib` if policy allows.
    notes = await set_up(operator, machine, agent, Project(directory, mcp_server))
    ...  # Start `agent.argv(arguments)` with `agent.env`, in `directory`, as the user `agent`.

`agent.is_headless(arguments)` says whether it needs no terminal, and
`agent.argv(agent.continue_arguments)` opens its last conversation in one.
"""

from mcp_server.cli.run.agents.agent import Agent, McpServer, Project
from mcp_server.cli.run.agents.catalog import NAMES, find
from mcp_server.cli.run.agents.images import ensure_image
from mcp_server.cli.run.agents.settings import set_up

__all__ = ["NAMES", "Agent", "McpServer", "Project", "ensure_image", "find", "set_up"]
