"""A deepagents agent whose shell and files are those of a machine.

ANTHROPIC_API_KEY=... python deep_agent.py "Find the 1000th prime"
"""

import sys

from deepagents import create_deep_agent

from sandbox_core import Firecell
from sandbox_core.integrations.deepagents import FirecellSandbox

with Firecell().create() as machine:
    agent = create_deep_agent(
        model="anthropic:claude-sonnet-5-6",
        backend=FirecellSandbox(machine),
        system_prompt="Work in /home/agent.",
    )
    state = agent.invoke({"messages": [{"role": "user", "content": sys.argv[1]}]})
    print(state["messages"][-1].text)
