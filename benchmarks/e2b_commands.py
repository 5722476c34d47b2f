"""A command through E2B's SDK, against the same through REST's `exec`, on one server."""

import httpx2
from e2b import AsyncSandbox

from benchmarks.measuring import Measure, Rig, compare, timed
from benchmarks.serving import serving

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
    async with (
        serving(rig.unpooled.home) as (url, key, _),
        httpx2.AsyncClient(base_url=url, headers={"Authorization": f"Bearer {key}"}) as rest,
        await AsyncSandbox.create(api_key=key, api_url=url, sandbox_url=url) as sandbox,
    ):
        for command in _COMMANDS:
            measures = _measures(rest, sandbox, command)
            for measure in [*measures.values()] * _WARM_UP_RUNS:
                await measure()
            await compare(f"`{command}` on HTTP", measures, rig.runs, _REST_S)
