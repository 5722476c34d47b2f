"""Putting an agent's settings into a machine."""

from mcp_server.cli.operator import Operator
from mcp_server.cli.run.agents.agent import Agent, Project


async def set_up(operator: Operator, machine: str, agent: Agent, project: Project) -> list[str]:
    """Once for each machine, before the agent starts. Returns notes for the person."""
    return []
