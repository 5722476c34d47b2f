"""A real MCP client of a real `firecell mcp`."""

from contextlib import asynccontextmanager

from mcp import Client, StdioServerParameters


class Tools:
    def __init__(self, client):
        self.client = client

    async def call(self, tool, /, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result.content[0].text
        return result.structured_content

    async def error(self, tool, /, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error, result.structured_content
        assert result.structured_content is None
        return result.content[0].text

    async def listed(self):
        return {each["machine"]: each for each in (await self.call("list_machines"))["machines"]}

    async def names(self):
        return set(await self.listed())

    async def create(self, **arguments):
        return Machine(self, (await self.call("create_isolated_machine", **arguments))["machine"])


class Machine:
    def __init__(self, tools, name):
        self.tools = tools
        self.name = name

    async def call(self, tool, /, **arguments):
        return await self.tools.call(tool, machine=self.name, **arguments)

    async def error(self, tool, /, **arguments):
        return await self.tools.error(tool, machine=self.name, **arguments)

    async def exec(self, command, **arguments):
        return await self.call("exec", command=command, **arguments)

    async def run(self, command, **arguments):
        """The stdout of a command that must succeed."""
        result = await self.exec(command, **arguments)
        assert (result["status"], result["exit_code"]) == ("exited", 0), result
        return result["stdout"]

    async def fork(self):
        (name,) = (await self.call("fork_before_risky_op"))["machines"]
        return Machine(self.tools, name)

    async def state(self):
        return (await self.tools.listed())[self.name]["state"]


@asynccontextmanager
async def connect(sandbox, *flags, mode="auto", cwd=None, **options):
    server = StdioServerParameters(
        command=sandbox.command[0],
        args=[*sandbox.command[1:], "mcp", *flags],
        env=sandbox.environment,
        cwd=cwd or sandbox.path.parent,
    )
    async with Client(server, mode=mode, **options) as client:
        yield Tools(client)
