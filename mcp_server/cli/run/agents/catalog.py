"""The agents, by name."""

from mcp_server.cli.run.agents.agent import Agent
from mcp_server.cli.run.agents.claude import Claude
from mcp_server.cli.run.agents.codex import Codex
from mcp_server.cli.run.agents.gemini import Gemini
from mcp_server.cli.run.agents.shell import Shell
from sandbox_core.errors import invalid_argument

_AGENTS: dict[str, Agent] = {agent.name: agent for agent in (Claude(), Codex(), Gemini(), Shell())}
NAMES = tuple(_AGENTS)


def find(name: str) -> Agent:
    if name not in _AGENTS:
        raise invalid_argument(f"There is no agent {name!r}. Use one of: {', '.join(NAMES)}.")
    return _AGENTS[name]
