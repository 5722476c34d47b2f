"""A Pydantic AI agent whose workspace is a machine, which is made when it is first used.

ANTHROPIC_API_KEY=... python pydantic_agent.py "Find the 1000th prime"
"""

import asyncio
import sys

from pydantic_ai import Agent, RunContext

from sandbox_core.integrations import sanitize
from sandbox_core.integrations.pydantic_ai import FirecellWorkspaceBackend

agent = Agent("anthropic:claude-sonnet-5-6")


@agent.tool
async def shell(context: RunContext[object], command: str) -> str:
    """Run a shell command in your Linux machine."""
    result = await context.workspace.run(["bash", "-c", command], timeout=120)
    # A workspace gives exact output, so this is the place to make it fit for a model.
    output = sanitize(result.stdout[-5000:] + result.stderr[-5000:])
    return f"exit code {result.exit_code}\n{output}"


async def main(task: str) -> None:
    async with FirecellWorkspaceBackend() as workspace:
        print((await agent.run(task, workspace=workspace)).output)


asyncio.run(main(sys.argv[1]))
