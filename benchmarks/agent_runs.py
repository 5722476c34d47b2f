"""`firecell run` to its agent's first output, against the same steps by hand."""

import os
import shlex
import sys
import tempfile
import time
from pathlib import Path
from subprocess import DEVNULL

import anyio
from anyio import to_thread

from benchmarks.measuring import REST_S, Rig, compare
from mcp_server.cli.operator import Operator
from mcp_server.cli.run import agents
from mcp_server.cli.run.starting import DEFAULT_VCPUS
from policies import logins
from policies.names import LOCAL_TENANT
from sandbox_core.credentials.logins import SavedLogins

_FIRECELL = sys.executable, "-P", "-m", "mcp_server"
_FILES = 1000
_FILE_BYTES = 4000
_MAX_RUNS = 10
_COMMIT = "git init -q && git add . && git -c user.name=A -c user.email=a@example.com commit -qm A"


async def of_shell(rig: Rig) -> None:
    await _compare(rig, agents.find("shell"), ["-c", "echo up"])


async def of_claude(rig: Rig) -> None:
    """`--help` loads the program and asks no model. The first use downloads the agent."""
    home = rig.unpooled.home
    (host,) = logins.hosts_of("claude")
    home.policy(LOCAL_TENANT).write_text(f'[egress]\nallow = ["@npm", "{host}"]\n')
    SavedLogins(home).save(LOCAL_TENANT, "claude", "not-a-key")
    environment = {**os.environ, "FIRECELL_HOME": str(home.path)}
    await anyio.run_process([*_FIRECELL, "image", "agent", "claude"], env=environment)
    await _compare(rig, agents.find("claude"), ["--help"])


def _make_project(workspace: Path) -> Path:
    project = Path(tempfile.mkdtemp(dir=workspace))
    for number in range(_FILES):
        (project / f"{number}.txt").write_text(os.urandom(_FILE_BYTES // 2).hex())
    return project


async def _compare(rig: Rig, agent: agents.Agent, arguments: list[str]) -> None:
    product = rig.unpooled
    project = await to_thread.run_sync(_make_project, rig.workspace)
    await anyio.run_process(_COMMIT, cwd=project)
    image = await to_thread.run_sync(
        agents.ensure_image, Operator(product.home, LOCAL_TENANT), agent
    )
    size = {"image": image, "vcpus": DEFAULT_VCPUS, "memory_mib": agent.memory_mib}
    command = [*_FIRECELL, "run", agent.name, str(project)]
    environment = {**os.environ, "FIRECELL_HOME": str(product.home.path)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed copy has its bytecode.

    async def by_hand() -> float:
        started = time.perf_counter()
        machine = (await product.call("create_isolated_machine", **size))["machine"]
        await product.call("copy_in", machine=machine, source=str(project), destination="app")
        await product.run(machine, shlex.join(agent.argv(arguments)), env=dict(agent.env))
        elapsed_s = time.perf_counter() - started
        await product.call("destroy_machine", machine=machine)
        return elapsed_s

    async def in_one() -> float:
        started = time.perf_counter()
        async with await anyio.open_process(
            [*command, "--", *arguments], env=environment, stdin=DEVNULL, stderr=DEVNULL
        ) as process:
            assert process.stdout is not None
            await process.stdout.receive()
            elapsed_s = time.perf_counter() - started
            async for _ in process.stdout:
                pass
            if await process.wait() != 0:
                raise RuntimeError(f"`firecell run` exited with {process.returncode}")
        return elapsed_s

    await in_one()  # The first run makes a template.
    measures = {"create, copy_in and exec, through MCP": by_hand, "firecell run": in_one}
    title = f"{agent.title} on {_FILES:,} files; the goal is at most 1.5"
    await compare(title, measures, min(rig.runs, _MAX_RUNS), REST_S)
