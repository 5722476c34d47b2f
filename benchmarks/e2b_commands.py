"""A command through E2B's SDK, against the same through REST's `exec`, on one server."""

import os
import socket
import time

import httpx2
from e2b import AsyncSandbox

from benchmarks.clusters import FIRECELL, running
from benchmarks.measuring import Measure, Rig, compare, timed
from mcp_server.http.auth.accounts import open_accounts
from policies.names import LOCAL_TENANT

_COMMANDS = {"true": "", "echo hello": "hello\n"}
_WARM_UP_RUNS = 5
# Each pair then stays within the default `requests_per_s`.
_REST_S = 0.01


def _measures(rest: httpx2.AsyncClient, sandbox: AsyncSandbox, command: str) -> dict[str, Measure]:
    def check(stdout: str | None) -> None:
        if stdout != _COMMANDS[command]:
            raise RuntimeError(f"{command} printed {stdout!r}")

    async def by_rest() -> None:
        path = f"/v1/machines/{sandbox.sandbox_id}/exec"
        check((await rest.post(path, json={"command": command})).json().get("stdout"))

    async def by_sdk() -> None:
        check((await sandbox.commands.run(command)).stdout)

    return {"REST exec": timed(by_rest), "commands.run in E2B's Python SDK": timed(by_sdk)}


async def commands(rig: Rig) -> None:
    home = rig.unpooled.home
    async with open_accounts(home) as accounts:
        await accounts.add_tenant(LOCAL_TENANT)
        key, _ = await accounts.create_token(LOCAL_TENANT, time.time() + 3600, for_e2b=True)
    os.environ["no_proxy"] = f"127.0.0.1,{os.environ.get('no_proxy', '')}"
    headers = {"Authorization": f"Bearer {key}"}
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    serve, url = [*FIRECELL, "serve", "--listen", address], f"http://{address}"
    async with (
        running(serve, {"FIRECELL_HOME": str(home.path)}, b"Listening"),
        httpx2.AsyncClient(base_url=url, headers=headers, trust_env=False) as rest,
        await AsyncSandbox.create(api_key=key, api_url=url, sandbox_url=url) as sandbox,
    ):
        for command in _COMMANDS:
            measures = _measures(rest, sandbox, command)
            for measure in [*measures.values()] * _WARM_UP_RUNS:
                await measure()
            await compare(f"`{command}` on HTTP", measures, rig.runs, _REST_S)
