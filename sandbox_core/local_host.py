"""The `Host` that runs machines on this computer, from its start to its end."""

import logging
import os
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import cast

import anyio
import httpx2
from anyio import to_thread

from sandbox_core.api import Request
from sandbox_core.api.base import MODEL, Caller, ResultT, check_tenant
from sandbox_core.audit.auditor import Auditor
from sandbox_core.audit.log import AuditLog
from sandbox_core.cluster.node.node import Node
from sandbox_core.config import Config
from sandbox_core.credentials.client import new_client
from sandbox_core.credentials.issuer import Issuer
from sandbox_core.credentials.journal import Journal
from sandbox_core.credentials.loan import settled
from sandbox_core.dispatch import dispatch
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home
from sandbox_core.housekeeping import Housekeeping
from sandbox_core.images.cache import Cache
from sandbox_core.machines.backends import Backends
from sandbox_core.machines.capacity import Capacity
from sandbox_core.machines.guests import (
    remove_bundles,
)
from sandbox_core.machines.meter import Meter
from sandbox_core.machines.network import Network
from sandbox_core.machines.pool import Pool
from sandbox_core.machines.readiness import Readiness
from sandbox_core.machines.registry import Registry
from sandbox_core.machines.saved_states import SavedStates
from sandbox_core.machines.services import Services
from sandbox_core.machines.spare_memory import SpareMemory
from sandbox_core.machines.supply import Supply
from sandbox_core.machines.templates import Templates
from sandbox_core.machines.tenants import Policies
from sandbox_core.network.host_settings import Keeper, read_host_settings
from sandbox_core.network.outside import Outside
from sandbox_core.network.proxy import Proxy
from sandbox_core.operations import Call, Daemon
from sandbox_core.progress import Progress, ignore_progress
from sandbox_core.store.store import open_store
from sandbox_core.vmm import cgroups
from sandbox_core.vmm.launcher import Launcher

logger = logging.getLogger(__name__)

_WARDEN = "sandbox_core.daemon.warden"


class LocalHost:
    def __init__(
        self, services: Services, policies: Policies, cache: Cache, config: Config
    ) -> None:
        self._services = services
        self._saved_states = SavedStates(services)
        settings = Keeper(
            partial(read_host_settings, services.home, cache, config), services.start_soon
        )
        proxy = Proxy(services.home, settings, Outside())
        self._network = Network(services, policies, proxy, config.ingress)
        self._issuer = Issuer(Journal(services.home.leases), self._client_for)
        self._registry = Registry(services, self._saved_states, self._network, self._issuer)
        self._supply = Supply(
            Readiness(services.home, cache, config, services.backends, services.tasks),
            Templates(services.home, services.store, services.start_soon),
            Pool(config.pool_size),
        )
        self._daemon = Daemon(
            services,
            policies,
            self._registry,
            self._network,
            self._supply,
            self._saved_states,
            self._issuer,
        )
        self._node = self._daemon.node = Node(self._daemon, self, config.cluster_port)
        self._housekeeping = Housekeeping(self._daemon, config)

    async def _client_for(self, tenant: str) -> httpx2.AsyncClient:
        proxy = self._network.proxy
        settings = await proxy.settings.ensure()
        try:
            trust = await proxy.trust(tenant, await self._daemon.policies.current(tenant))
        except FirecellError:  # A lease must be revoked whatever state the policy is in.
            trust = await to_thread.run_sync(settings.trust)
        return new_client(settings, trust)

    def begin_stopping(self) -> None:
        self._daemon.stopping = True
        self._node.stop_listening()

    async def call(
        self,
        tenant: str,
        request: Request[ResultT],
        progress: Progress = ignore_progress,
        caller: Caller = MODEL,
    ) -> ResultT:
        check_tenant(tenant)
        return cast(ResultT, await dispatch(Call(self._daemon, tenant, progress, caller), request))

    async def start(self) -> None:
        """Adopt what the store names, remove all else, and begin the work in the background."""
        self._services.start_soon(self._services.auditor.run)
        self._services.auditor.record("daemon_started", {})
        await self._services.capacity.disk.measure()
        await self._node.load()
        await self._services.meter.load()
        await self._issuer.load()
        keep = (
            await self._saved_states.load()
            | await self._registry.load()
            | await self._supply.templates.load()
        )
        await self._node.departures.load()
        await self._node.arrivals.load()
        # An adopted job may be rolling its machine back already, into a new bundle.
        await remove_bundles(self._services.home, keep=lambda b: b.name in keep or b.is_claimed)
        for entry in self._registry.expired(time.time()):
            await self._registry.destroy(entry, "expired")
        await self._network.start()
        self._supply.readiness.start()
        self._services.start_soon(self._supply.pool.run)
        self._services.start_soon(self._services.spare_memory.run)
        self._housekeeping.start()
        await self._node.start()

    async def hibernate_all(self) -> None:
        loans = [loan for e in self._registry.entries() for loan in e.link.gateway.loans.live()]
        for loan in loans:
            loan.end()
        await self._housekeeping.hibernate_all()
        await settled(loans)  # Any that is left is in the journal, for the next daemon.
        await self._network.record_uploads()
        await self._services.meter.save()

    async def release(self) -> None:
        if self._registry.awake():
            await self._services.backends.launcher.leave()
        for entry in self._registry.entries():
            entry.machine.trail.flush_repeats()
            await entry.machine.release()
        self._services.auditor.record("daemon_stopped", {})
        await self._services.auditor.finish()


@asynccontextmanager
async def open_local_host(home: Home, cache: Cache, config: Config) -> AsyncIterator[LocalHost]:
    """The caller must hold the home's lock. Machines outlive the block; the pool does not."""
    limits = await to_thread.run_sync(cgroups.find, home.path, config.disk_mib_per_s)
    logger.info("Limits on each VMM: %s", ", ".join(limits.controllers) or "none; see `doctor`")
    warden = (sys.executable, "-P", "-m", _WARDEN, str(home.path), str(os.getpid()))
    launcher = Launcher(limits, warden, keeps_spare=True)
    async with open_store(home.store) as store:
        host = None
        try:
            await launcher.start()
            async with anyio.create_task_group() as tasks:
                backends = Backends(home, cache, config, launcher)
                policies = Policies(home)
                auditor = Auditor(AuditLog(home.audit), policies.audit_mib_per_day)
                meter, capacity = Meter(store, policies), Capacity(home, config)
                spares = SpareMemory(home, config.min_free_disk_mib)
                services = Services(home, store, backends, auditor, meter, capacity, spares, tasks)
                host = LocalHost(services, policies, cache, config)
                await host.start()
                yield host
                tasks.cancel_scope.cancel()
        finally:
            with anyio.CancelScope(shield=True):
                if host is not None:
                    await host.release()
                await launcher.aclose()
