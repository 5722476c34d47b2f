"""The `Host` over a whole cluster, from its start to its end."""

import importlib.util
import logging
import re
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import Any, cast

import anyio
from anyio import to_thread

from policies.limits import Refusal
from sandbox_core.api.base import MODEL, Caller, Request, Result, ResultT, check_tenant
from sandbox_core.api.daemon import RemoveTenant
from sandbox_core.audit.auditor import Auditor
from sandbox_core.cluster.front import records
from sandbox_core.cluster.front.cluster import Cluster
from sandbox_core.cluster.front.operations import OPERATIONS, Call
from sandbox_core.cluster.front.operations.passing_on import pass_on
from sandbox_core.cluster.identity import Identity
from sandbox_core.config import load_config
from sandbox_core.daemon.server import serve
from sandbox_core.deadlines import scaled
from sandbox_core.dispatch import admit_to_log, call_fields
from sandbox_core.errors import FirecellError, HostFaultError
from sandbox_core.home import Home
from sandbox_core.machines.tenants import Policies
from sandbox_core.progress import Progress, ignore_progress
from sandbox_core.store.store import open_store
from sandbox_core.system.locks import try_lock

logger = logging.getLogger(__name__)

_FIRST_START_S = 60
_ADDRESS = re.compile(r"auto|([A-Za-z0-9][\w.-]*|\[[0-9a-fA-F:.]+\]):[0-9]{1,5}", re.ASCII)


class ClusterHost:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    async def call(
        self,
        tenant: str,
        request: Request[ResultT],
        progress: Progress = ignore_progress,
        caller: Caller = MODEL,
    ) -> ResultT:
        check_tenant(tenant)
        cluster, started, outcome = self._cluster, time.monotonic(), "cancelled"
        call = Call(cluster, tenant, progress, caller.model_copy(update={"grant": None}))
        is_recorded = await admit_to_log(cluster.auditor, cluster.policies, tenant, caller, request)
        try:
            result = await _carry_out(call, request)
            outcome = "ok"
        except FirecellError as error:
            outcome = error.code
            raise
        finally:
            if is_recorded and not call.is_on_record:
                whose = {"tenant": tenant, "machine": getattr(request, "machine", None)}
                fields = call_fields(caller, request, outcome, time.monotonic() - started)
                cluster.auditor.record("call", whose | fields)
        return cast(ResultT, result)


async def _carry_out(call: Call, request: Request[Any]) -> Result:
    if (tool := request.tool_needed()) is not None:
        call.caller.check_tool(tool)
    try:
        with ExitStack() as stack:
            if not isinstance(request, RemoveTenant):
                stack.enter_context(call.cluster.under_way.call(call.tenant))
            return await OPERATIONS.get(type(request), pass_on)(call, request)
    except FirecellError:
        raise
    except Refusal as refusal:
        raise FirecellError(refusal.code, str(refusal)) from None
    except Exception as error:
        logger.exception("A call failed")
        raise HostFaultError(
            "machine_failed", "firecell met a fault of its own. See the log of `firecell serve`."
        ) from error


@asynccontextmanager
async def open_cluster_host(
    home: Home, ray_address: str, policies: Policies, auditor: Auditor
) -> AsyncIterator[ClusterHost]:
    """It also answers on a socket in the home, so that the command line acts on the cluster."""
    _check(ray_address)
    config = await to_thread.run_sync(load_config, home)
    await to_thread.run_sync(home.create)
    with try_lock(home.path / "front.lock") as taken:
        if not taken:
            raise FirecellError(
                "not_ready", "This home's front is running already. A cluster has only one."
            )
        was_front = home.is_front()
        identity = await to_thread.run_sync(Identity.open, home.front, "front")
        async with (
            open_store(home.front / "store.sqlite3", records.MIGRATIONS) as store,
            anyio.create_task_group() as tasks,
        ):
            cluster = Cluster(home, config, identity, ray_address, store, policies, auditor, tasks)
            await cluster.start()
            if can_serve := was_front or await _reaches_ray(cluster):
                host = ClusterHost(cluster)
                await tasks.start(serve, host, home.front_socket)
                yield host
            tasks.cancel_scope.cancel()
        if can_serve:
            return
        # No node can know its key. A mistyped address must not leave the home a cluster's.
        await to_thread.run_sync(shutil.rmtree, home.front)
        raise FirecellError("not_ready", _cannot_reach(ray_address, cluster.ray.problem))


def _check(ray_address: str) -> None:
    if not _ADDRESS.fullmatch(ray_address):
        raise FirecellError(
            "invalid_argument", "--cluster must be the address of Ray's head, as 10.0.0.1:6379."
        )
    if importlib.util.find_spec("ray") is None:
        raise FirecellError("not_ready", "A cluster needs Ray: pip install 'firecell[cluster]'.")


async def _reaches_ray(cluster: Cluster) -> bool:
    with anyio.move_on_after(scaled(_FIRST_START_S)):
        await cluster.ray.has_tried.wait()
    return cluster.ray.has_connected


def _cannot_reach(ray_address: str, problem: str | None) -> str:
    return (
        f"Ray at {ray_address} cannot be used: {problem or 'it does not answer.'}\nRun this on a "
        "host where `ray start` has run, with RAY_AUTH_MODE=token and the same token everywhere."
    )
