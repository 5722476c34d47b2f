"""Making the coordinator's parts, and giving each what it uses. No part is given the whole."""

import importlib.util
import re
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio
from anyio import to_thread

import sandbox_core.cluster.coordinator.handlers  # noqa: F401 (registers them)
from sandbox_core.api.base import Caller, Request
from sandbox_core.audit.auditor import Auditor
from sandbox_core.cluster.coordinator import records
from sandbox_core.cluster.coordinator.audit_copy import prune_copies
from sandbox_core.cluster.coordinator.call import CoordinatorCall, handlers
from sandbox_core.cluster.coordinator.claims import OpenClaims
from sandbox_core.cluster.coordinator.directory import Directory
from sandbox_core.cluster.coordinator.handlers.forwarding import forward
from sandbox_core.cluster.coordinator.members import Members
from sandbox_core.cluster.coordinator.migrator import Migrator
from sandbox_core.cluster.coordinator.ports import find_exposed, serve_exposed
from sandbox_core.cluster.coordinator.ray_hosts import RayHosts
from sandbox_core.cluster.coordinator.scheduler import Scheduler
from sandbox_core.cluster.coordinator.syncer import INTERVAL_S, Syncer
from sandbox_core.cluster.identity import TlsIdentity
from sandbox_core.concurrency.progress import Progress
from sandbox_core.concurrency.tasks import Background
from sandbox_core.config import Config, load_config
from sandbox_core.daemon.dispatcher import Dispatcher
from sandbox_core.errors import FirecellError, invalid_argument, not_ready
from sandbox_core.home import Home
from sandbox_core.network.ingress import IngressProxy
from sandbox_core.rpc.server import serve
from sandbox_core.store import Store, open_store, tables
from sandbox_core.system.locks import try_lock
from sandbox_core.tenants.calls import TenantCalls
from sandbox_core.tenants.policies import Policies

_FIRST_START_S = 60
_SELDOM_S = 60
# Longer than any copy of a snapshot can be on its way.
_DELETION_KEPT_S = 24 * 3600
_ADDRESS = re.compile(r"auto|([A-Za-z0-9][\w.-]*|\[[0-9a-fA-F:.]+\]):[0-9]{1,5}", re.ASCII)


async def _start(
    home: Home,
    config: Config,
    identity: TlsIdentity,
    ray_address: str,
    store: Store,
    policies: Policies,
    auditor: Auditor,
    background: Background,
) -> tuple[Dispatcher, RayHosts]:
    directory, tenant_calls = Directory(), TenantCalls()
    claims, find = OpenClaims(directory, store), partial(find_exposed, directory)
    ingress = IngressProxy(home.coordinator / "ingress.port", find, config.ingress)
    syncer = Syncer(directory, claims, home, policies, ingress, store)
    migrator = Migrator(directory, syncer, tenant_calls, background)
    members = Members(
        identity, home.node_audits, directory, claims, syncer, migrator, store, auditor, background
    )
    ray_log = home.coordinator / "ray.log"
    ray = RayHosts(ray_address, identity.certificate, ray_log, directory, members)
    directory.listeners += [syncer.update_view, ingress.review, ray.hurry]

    async def follow_tenants() -> None:
        """So that an edit binds machines about which no call is made."""
        await policies.follow()
        for tenant in {each for node in directory.nodes.values() for each in node.tenants}:
            with suppress(FirecellError), tenant_calls.call(tenant):
                await syncer.config(tenant)

    def new_call(tenant: str, progress: Progress, caller: Caller) -> CoordinatorCall:
        caller = caller.model_copy(update={"grant": None})  # Only the coordinator gives one.
        return CoordinatorCall(
            tenant, progress, caller, policies, directory, claims, syncer, migrator
        )

    await claims.load()
    directory.deleted_snapshots = await store.run(records.deleted_snapshots)
    for name, row in await store.run(records.usage):
        directory.usage.take(name, [row])
    await members.load()
    # Before any node is sent a view, which would lack the rest of these.
    await follow_tenants()
    await serve_exposed(directory, ingress)
    directory.announce_change()
    background.start_soon(ray.run)
    background.start_soon(ingress.run)
    background.repeat(follow_tenants, INTERVAL_S)
    background.repeat(partial(serve_exposed, directory, ingress), _SELDOM_S)
    background.repeat(ingress.follow_certificate, _SELDOM_S)
    background.repeat(partial(_prune, home, config, directory, store, auditor), _SELDOM_S)
    await members.start()
    scheduler = Scheduler(directory, ray)
    parts = auditor, home, ingress, members, policies, ray, scheduler, store, tenant_calls
    bound = handlers.bind(*parts)
    bound[Request] = forward
    log_name = "the log of `firecell serve`"
    return Dispatcher(new_call, bound, policies, auditor, tenant_calls, log_name), ray


async def _prune(
    home: Home, config: Config, directory: Directory, store: Store, auditor: Auditor
) -> None:
    now, deleted = time.time(), directory.deleted_snapshots
    await store.run(tables.prune_requests, now)
    kept = {row.bundle for node in directory.nodes.values() for row in node.inventory.snapshots}
    for bundle in {b for b, at in deleted.items() if now - at > _DELETION_KEPT_S} - kept:
        await store.run(records.remove_deleted_snapshot, bundle)
        del deleted[bundle]
    before = now - config.audit_retention_days * 24 * 3600
    await to_thread.run_sync(prune_copies, home.node_audits, set(directory.nodes), before)
    await auditor.prune(days=config.audit_retention_days, max_mib=config.audit_max_mib)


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
            raise not_ready("This home's coordinator is running already. A cluster has only one.")
        was_coordinator = home.is_coordinator()
        identity = await to_thread.run_sync(TlsIdentity.open, home.coordinator, "coordinator")
        async with (
            open_store(home.coordinator / "store.sqlite3", records.MIGRATIONS) as store,
            anyio.create_task_group() as tasks,
        ):
            host, ray = await _start(
                home, config, identity, ray_address, store, policies, auditor, Background(tasks)
            )
            if not was_coordinator:
                with anyio.move_on_after(_FIRST_START_S):
                    await ray.has_tried.wait()
            if can_serve := was_coordinator or ray.has_connected:
                await tasks.start(serve, host, home.coordinator_socket)
                yield host
            tasks.cancel_scope.cancel()
        if can_serve:
            return
        # No node can know its key. A mistyped address must not leave the home a cluster's.
        await to_thread.run_sync(shutil.rmtree, home.coordinator)
        raise not_ready(
            f"Ray at {ray_address} cannot be used: {ray.problem or 'it does not answer.'}\nRun "
            "this on a host where `ray start` has run, with RAY_AUTH_MODE=token and the same "
            "token everywhere."
        )


def _check(ray_address: str) -> None:
    if not _ADDRESS.fullmatch(ray_address):
        raise invalid_argument("--cluster must be the address of Ray's head, as 10.0.0.1:6379.")
    if importlib.util.find_spec("ray") is None:
        raise not_ready("Install firecell with its extra `cluster`, which has Ray.")
