"""The image that has an agent."""

from mcp_server.cli.image import keeping
from mcp_server.cli.image.agents import PACKAGES, AgentImage
from mcp_server.cli.operator import Operator
from mcp_server.cli.run.agents.agent import Agent
from mcp_server.cli.terminal import tell_progress
from sandbox_core.images import base


def ensure_image(operator: Operator, agent: Agent, parent: str | None = None) -> str:
    """The name of `parent` with the agent added. Blocks, and runs an event loop of its own."""
    parent = parent or base.NAME
    if agent.name not in PACKAGES:
        keeping.prepare(operator.home, operator.tenant, parent, tell_progress)
        return parent
    image = AgentImage(operator, agent.name, parent)
    image.ensure()
    return image.name
