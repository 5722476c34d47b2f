"""The machine of a run, made as `firecell run` makes it, and the way out of it to its tools."""

import http.client
import io
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from sandbox_core.api import Caller
from sandbox_core.api.jobs import Exec
from sandbox_core.api.machines import DestroyMachine, ListMachines
from sandbox_core.api.runs import DELEGATION_HOST, DELEGATION_MCP_URL, CreateRun
from sandbox_core.api.streams import ReadOutput, StartJob
from sandbox_core.rpc.client import SocketHost
from tests.support.clock import scaled
from tests.support.mcp import Tools
from tests.support.world import dial

OPERATOR = Caller(operator=True, who="test")


class Operator:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.start_daemon()

    def start_daemon(self):
        """By the sandbox's own command, so that it is on the island."""
        self.sandbox.cli("machine", "list")

    async def call(self, request, caller=OPERATOR):
        return await SocketHost(self.sandbox.home).call("local", request, caller=caller)

    async def create_run(self, name, **arguments):
        await self.call(CreateRun(name=name, **arguments))
        return Run(self, name)

    async def names(self):
        return {each.machine for each in (await self.call(ListMachines())).machines}

    async def destroy_all(self):
        """The newest first, so that none goes by itself meanwhile."""
        listed = (await self.call(ListMachines())).machines
        for each in sorted(listed, key=lambda each: each.created_at, reverse=True):
            await self.call(DestroyMachine(machine=each.machine))


class Run:
    def __init__(self, operator, name):
        self.operator = operator
        self.name = name

    async def exec(self, command, **arguments):
        request = Exec(machine=self.name, command=command, wait_s=scaled(120), **arguments)
        return await self.operator.call(request)

    async def run(self, command, **arguments):
        result = await self.exec(command, **arguments)
        assert result.exit_code == 0, result
        return result.stdout

    async def output(self, argv, stdin):
        """Whole, and not sanitized."""
        start = StartJob(machine=self.name, argv=argv, stdin=stdin, wait_s=5)
        output = await self.operator.call(start)
        received = output.stdout
        while output.end is None:
            more = ReadOutput(machine=self.name, job=output.job, stdout_offset=len(received))
            output = await self.operator.call(more)
            received += output.stdout
        assert output.end.exit_code == 0, output
        return received

    @asynccontextmanager
    async def mcp(self, mode="auto"):
        """A real client, each of whose requests is sent from inside the machine."""
        async with httpx2.AsyncClient(transport=httpx2.MockTransport(self._send)) as inside:
            transport = streamable_http_client(DELEGATION_MCP_URL, http_client=inside)
            async with Client(transport, mode=mode) as client:
                yield Tools(client)

    async def _send(self, request):
        headers = {**request.headers, "connection": "close", "accept-encoding": "identity"}
        lines = [f"{request.method} {request.url.raw_path.decode()} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        sent = "\r\n".join([*lines, "", request.content.decode()])
        command = f"{dial(f'{DELEGATION_HOST}:80')} && cat >&3 && cat <&3"
        raw = io.BytesIO(await self.output(["bash", "-c", command], sent))
        response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda mode: raw))
        response.begin()
        return httpx2.Response(
            response.status, headers=response.getheaders(), content=response.read()
        )
