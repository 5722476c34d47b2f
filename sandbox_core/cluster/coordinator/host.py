"""The `Host` over a whole cluster, from its start to its end."""

import importlib.util
import re
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio import to_thread

import sandbox_core.cluster.coordinator.handlers  # noqa: F401 (registers them)
from sandbox_core.api.base import Caller, Request
from sandbox_core.audit.auditor import Auditor
from sandbox_core.cluster.coordinator import records
from sandbox_core.cluster.coordinator.call import Call, handlers
from sandbox_core.cluster.coordinator.handlers.forwarding import forward
from sandbox_core.cluster.coordinator.members import Cluster
from sandbox_core.cluster.identity import TlsIdentity
from sandbox_core.concurrency.progress import Progress
from sandbox_core.config import load_config
from sandbox_core.daemon.dispatcher import Dispatcher
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home
from sandbox_core.rpc.server import serve
from sandbox_core.store.store import open_store
from sandbox_core.system.locks import try_lock
from sandbox_core.tenants.policies import Policies

_FIRST_START_S = 60
_ADDRESS = re.compile(r"auto|([A-Za-z0-9][\w.-]*|\[[0-9a-fA-F:.]+\]):[0-9]{1,5}", re.ASCII)


def _dispatcher(cluster: Cluster) -> Dispatcher:
    def new_call(tenant: str, progress: Progress, caller: Caller) -> Call:
        caller = caller.model_copy(update={"grant": None})  # Only the coordinator gives one.
        return Call(tenant, progress, caller, cluster.policies, cluster)

    return Dispatcher(
        new_call,
        {Request: forward, **handlers.bind()},
        cluster.policies,
        cluster.auditor,
        cluster.under_way,
        "the log of `firecell serve`",
    )


@asynccontextmanager
async def open_cluster_host(
    home: Home, ray_address: str, policies: Policies, auditor: Auditor
) -> AsyncIterator[Dispatcher]:
    """It also answers on a socket in the home, so that the command line acts on the cluster."""
    _check(ray_address)
    config = await to_thread.run_sync(load_config, home)
    await to_thread.run_sync(home.create)
    with try_lock(home.path / "front.lock") as taken:
        if not taken:
            raise FirecellError(
                "not_ready", "This home's coordinator is running already. A cluster has only one."
            )
        was_coordinator = home.is_coordinator()
        identity = await to_thread.run_sync(TlsIdentity.open, home.coordinator, "coordinator")
        async with (
            open_store(home.coordinator / "store.sqlite3", records.MIGRATIONS) as store,
            anyio.create_task_group() as tasks,
        ):
            cluster = Cluster(home, config, identity, ray_address, store, policies, auditor, tasks)
            await cluster.start()
            if can_serve := was_coordinator or await _reaches_ray(cluster):
                host = _dispatcher(cluster)
                await tasks.start(serve, host, home.coordinator_socket)
                yield host
            tasks.cancel_scope.cancel()
        if can_serve:
            return
        # No node can know its key. A mistyped address must not leave the home a cluster's.
        await to_thread.run_sync(shutil.rmtree, home.coordinator)
        raise FirecellError("not_ready", _cannot_reach(ray_address, cluster.ray.problem))


def _check(ray_address: str) -> None:
    if not _ADDRESS.fullmatch(ray_address):
        raise FirecellError(
            "invalid_argument", "--cluster must be the address of Ray's head, as 10.0.0.1:6379."
        )
    if importlib.util.find_spec("ray") is None:
        raise FirecellError("not_ready", "A cluster needs Ray: pip install 'firecell[cluster]'.")


async def _reaches_ray(cluster: Cluster) -> bool:
    with anyio.move_on_after(_FIRST_START_S):
        await cluster.ray.has_tried.wait()
    return cluster.ray.has_connected


def _cannot_reach(ray_address: str, problem: str | None) -> str:
    return (
        f"Ray at {ray_address} cannot be used: {problem or 'it does not answer.'}\nRun this on a "
        "host where `ray start` has run, with RAY_AUTH_MODE=token and the same token everywhere."
    )
