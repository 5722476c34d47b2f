"""What a cluster adds to a single host. Both are called through MCP on HTTP.

It runs in a network namespace of its own, so that Ray reaches nothing outside.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import anyio
from anyio.abc import ByteReceiveStream
from anyio.streams.buffered import BufferedByteReceiveStream
from mcp import Client
from pyroute2 import IPRoute

from benchmarks.measuring import REST_S, Rig, compare, start_up_of, timed
from benchmarks.product import Product, write_config
from benchmarks.ray_hosts import HEAD, NODE_IP_ADDRESSES, ray_environment, ray_start
from policies.names import LOCAL_TENANT
from sandbox_core.api.base import Caller, Request, ResultT
from sandbox_core.api.cluster import DrainNode, GetCluster, UndrainNode
from sandbox_core.config import load_config
from sandbox_core.home import Home, cache_directory
from sandbox_core.rpc import control
from sandbox_core.rpc.client import SocketHost
from sandbox_core.system import unix

FIRECELL = (sys.executable, "-P", "-m", "mcp_server")
_START_TIMEOUT_S = 120
_MAX_LINE_BYTES = 2**16
_WARM_UP_RUNS = 10
_CPU_RUNS = 300
_DRAIN_RUNS = 5
_RAY_STARTED = b"Ray runtime started"


async def cluster(rig: Rig) -> None:
    user = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    arguments = (str(rig.workspace), str(rig.pooled.home.path), str(rig.runs))
    await anyio.run_process(
        ["unshare", *user, "--net", sys.executable, "-m", __name__, *arguments],
        stdout=None,
        stderr=None,
    )


@asynccontextmanager
async def running(
    command: Sequence[str], settings: dict[str, str], ready: bytes
) -> AsyncIterator[int]:
    """Its pid, from when it has printed `ready`."""
    process = await anyio.open_process(command, env=os.environ | settings, stderr=subprocess.STDOUT)
    try:
        assert process.stdout is not None
        with anyio.fail_after(_START_TIMEOUT_S):
            await BufferedByteReceiveStream(process.stdout).receive_until(ready, _MAX_LINE_BYTES)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_discard, process.stdout)
            yield process.pid
            tasks.cancel_scope.cancel()
    finally:
        with anyio.CancelScope(shield=True):
            process.terminate()
            await process.wait()


async def _discard(output: ByteReceiveStream) -> None:
    async for _ in output:
        pass


async def _measure(workspace: Path, like: Home, ray_directory: Path, runs: int) -> None:
    config, ray = load_config(like), ray_environment(ray_directory)
    shared = {"FIRECELL_CACHE": str(cache_directory()), "PYTHONUNBUFFERED": "1"}
    async with AsyncExitStack() as stack:

        def new_home(name: str) -> tuple[Home, dict[str, str]]:
            home = Home(workspace.with_name(f"cluster-{name}"))
            write_config(home, config)
            home.policy(LOCAL_TENANT).write_text("[limits]\nrequests_per_s = 100000\n")
            stack.push_async_callback(control.stop, home)
            return home, shared | {"FIRECELL_HOME": str(home.path)}

        async def serve(port: int, home: Home, settings: dict[str, str], *flags: str) -> Client:
            command = [*FIRECELL, "serve", "--no-auth", "--listen", f"127.0.0.1:{port}", *flags]
            await stack.enter_async_context(running(command, settings, b"Listening"))
            return await stack.enter_async_context(Client(f"http://127.0.0.1:{port}/mcp"))

        coordinator, coordinator_settings = new_home("coordinator")
        await stack.enter_async_context(
            running(ray_start(None), coordinator_settings | ray, _RAY_STARTED)
        )
        for ip_address in NODE_IP_ADDRESSES:
            _, settings = new_home(ip_address)
            await anyio.run_process([*FIRECELL, "daemon", "start"], env=os.environ | settings)
            await stack.enter_async_context(
                running(ray_start(ip_address), settings | ray, _RAY_STARTED)
            )
        client = await serve(8001, coordinator, coordinator_settings | ray, "--cluster", HEAD)
        many = Product(coordinator, client, config.pool_size * len(NODE_IP_ADDRESSES))
        home, settings = new_home("single")
        one = Product(home, await serve(8002, home, settings), config.pool_size)
        await _compare(one, many, runs)


async def _compare(one: Product, many: Product, runs: int) -> None:
    # A boot on each node, which fills its pool.
    for machine in [
        (await many.call("create_isolated_machine"))["machine"] for _ in NODE_IP_ADDRESSES
    ]:
        await many.call("destroy_machine", machine=machine)
    async with one.created() as (here, _), many.created() as (there, _):
        execs = {
            "single host": timed(lambda: one.run(here, "true")),
            "cluster": timed(lambda: many.run(there, "true")),
        }
        for measure in [*execs.values()] * _WARM_UP_RUNS:
            await measure()
        await compare("A warm `true`, on HTTP", execs, runs)
    creates = {"single host": start_up_of(one.created), "cluster": start_up_of(many.created)}
    await compare("Create from the pool, to the first result", creates, runs, REST_S)
    async with many.created() as (machine, _):
        await _front_cpu(many, machine)
        await _drain(many, machine)


async def _front_cpu(many: Product, machine: str) -> None:
    async with await control.connect_to_host(many.home) as stream:
        stat = anyio.Path(f"/proc/{unix.peer_pid(stream)}/stat")

    async def used_s() -> float:
        user, system = (await stat.read_text()).rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    before_s = await used_s()
    for _ in range(_CPU_RUNS):
        await many.run(machine, "true")
    each_ms = (await used_s() - before_s) * 1000 / _CPU_RUNS
    print(f"\nThe coordinator uses {each_ms:.1f} ms of a core for each of {_CPU_RUNS} execs.")


async def _drain(many: Product, machine: str) -> None:
    async def ask(request: Request[ResultT]) -> ResultT:
        return await SocketHost(many.home).call(LOCAL_TENANT, request, caller=Caller(operator=True))

    times_s = []
    for _ in range(_DRAIN_RUNS):
        (node,) = (each.node for each in (await ask(GetCluster())).nodes if each.machines)
        started = time.perf_counter()
        await ask(DrainNode(name=node))
        await many.run(machine, "true")
        times_s.append(time.perf_counter() - started)
        await ask(UndrainNode(name=node))
    print(f"A drain of one machine, to its next result: {statistics.median(times_s):.1f} s.")


def main(workspace: str, like: str, runs: str) -> None:
    with IPRoute(groups=0) as links:
        links.link("set", index=1, state="up")
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as directory:
        anyio.run(_measure, Path(workspace), Home(Path(like)), Path(directory), int(runs))


if __name__ == "__main__":
    main(*sys.argv[1:])
