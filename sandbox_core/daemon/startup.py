"""Making the daemon's parts, and giving each what it uses. No part is given the whole."""

import os
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import anyio
import httpx2
from anyio import to_thread

import sandbox_core.daemon.handlers  # noqa: F401 (registers them)
from sandbox_core.audit.auditor import Auditor
from sandbox_core.audit.log import AuditLog
from sandbox_core.concurrency.tasks import Background, Work
from sandbox_core.config import Config
from sandbox_core.credentials.issuer import SecretIssuer
from sandbox_core.credentials.journal import LeaseJournal
from sandbox_core.credentials.lease import wait_until_revoked
from sandbox_core.credentials.logins import SavedLogins
from sandbox_core.daemon.call import Call, handlers
from sandbox_core.daemon.dispatcher import Dispatcher
from sandbox_core.daemon.handlers.outputs import Outputs
from sandbox_core.daemon.handlers.reports import HostReports
from sandbox_core.daemon.handlers.tenants import TenantHoldings
from sandbox_core.daemon.upkeep.chores import MachineChores
from sandbox_core.daemon.upkeep.disk_watch import DiskWatch
from sandbox_core.daemon.upkeep.reconciler import Reconciler
from sandbox_core.engines.engines import Engines, open_engines
from sandbox_core.engines.guests import remove_bundles
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home
from sandbox_core.images.cache import Cache
from sandbox_core.machines.capacity import Capacity
from sandbox_core.machines.host_network import HostNetwork
from sandbox_core.machines.provisioning.pool import Pool
from sandbox_core.machines.provisioning.provisioner import Provisioner
from sandbox_core.machines.provisioning.readiness import Readiness
from sandbox_core.machines.provisioning.templates import Templates
from sandbox_core.machines.registry import Registry
from sandbox_core.machines.saved_states import SavedStates
from sandbox_core.network.host_settings import SettingsCache
from sandbox_core.network.provider_client import new_client
from sandbox_core.network.proxy import Proxy
from sandbox_core.network.uplink import Uplink
from sandbox_core.store import Store, open_store
from sandbox_core.tenants.calls import TenantCalls
from sandbox_core.tenants.meter import Meter
from sandbox_core.tenants.policies import Policies

_WARDEN = "sandbox_core.daemon.warden"
_OFTEN_S = 1
_RECONCILE_S = 5
_SAVE_USAGE_S = 10
_SELDOM_S = 60
# The watch also waits by itself, for as long as is safe.
_DISK_WATCH_REST_S = 0.02


class Daemon:
    """Call `adopt` and then `start`. A cluster's node does its own part of each in between."""

    def __init__(
        self,
        home: Home,
        cache: Cache,
        config: Config,
        store: Store,
        engines: Engines,
        background: Background,
    ) -> None:
        self.home, self.config, self.store, self.background = home, config, store, background
        self.policies = policies = Policies(home)
        self.auditor = auditor = Auditor(AuditLog(home.audit), policies.audit_mib_per_day)
        self.meter = meter = Meter(store, policies)
        self.capacity = capacity = Capacity(home, config)
        self.saved_states = saved_states = SavedStates(home, store)
        self._engines = engines
        self.readiness = Readiness(home, cache, config, engines, background)
        self._templates = Templates(home, store, background)
        self._pool = Pool(config.pool_size)
        self.provisioner = Provisioner(self.readiness, self._templates, self._pool, engines)
        settings = SettingsCache.of_host(home, cache, config, background.start_soon)
        proxy = Proxy(home, settings, Uplink())
        self.network = HostNetwork(home, config.ingress, proxy, policies, store, meter, background)
        self._issuer = SecretIssuer(
            LeaseJournal(home.leases), partial(_provider_client, proxy, policies)
        )
        self.registry = registry = Registry(
            *(auditor, engines, background, capacity, self._issuer, SavedLogins(home), meter),
            *(self.network, policies, saved_states, store),
        )
        self._chores = MachineChores(registry, meter, background)
        self.reports = HostReports(
            registry, saved_states, meter, self._pool, self.readiness, capacity, auditor
        )
        self.holdings = TenantHoldings([registry, saved_states, self.provisioner, proxy])
        tenant_calls = TenantCalls()
        bound = handlers.bind(
            *(auditor, engines, capacity, home, meter, policies, proxy, registry, saved_states),
            *(store, tenant_calls, self.holdings, self.network, self.provisioner, self.reports),
            Outputs(),
        )
        new_call = partial(Call, _policies=policies, _registry=registry, _meter=meter)
        log = str(home.log)
        self.dispatcher = Dispatcher(new_call, bound, policies, auditor, tenant_calls, log)

    async def adopt(self) -> None:
        """Take over what the store names, and remove every other bundle."""
        self.background.start_soon(self.auditor.run)
        self.auditor.record("daemon_started", {})
        await self.capacity.disk.measure()
        await self.meter.load()
        await self._issuer.load()
        keep = (
            await self.saved_states.load()
            | await self.registry.load()
            | await self._templates.load()
        )
        # An adopted job may be rolling its machine back already, into a new bundle.
        await remove_bundles(self.home, keep=lambda b: b.name in keep or b.is_claimed)

    async def start(self) -> None:
        """Begin the work that goes on in the background."""
        for machine in self.registry.expired():
            await self.registry.expire(machine)
        await self.network.start()
        self.readiness.start()
        self.background.start_soon(self._pool.run)
        config, network = self.config, self.network
        prune_audit = partial(
            self.auditor.prune, days=config.audit_retention_days, max_mib=config.audit_max_mib
        )
        disk_watch = DiskWatch(self.registry, self.capacity.disk, self.background)
        reconciler = Reconciler(
            self.home, self.store, self.registry, self._pool, self._engines, self.background
        )
        chores: list[tuple[Work, float]] = [
            *((chore, _OFTEN_S) for chore in self._chores.all()),
            (network.follow_policies, _OFTEN_S),
            (network.record_uploads, _OFTEN_S),
            (self._issuer.retry_revocations, _OFTEN_S),
            (disk_watch.look, _DISK_WATCH_REST_S),
            (reconciler.reconcile, _RECONCILE_S),
            (self.meter.save, _SAVE_USAGE_S),
            (network.follow_host_settings, _SELDOM_S),
            (network.ingress.follow_certificate, _SELDOM_S),
            (lambda: self._templates.evict(time.time()), _SELDOM_S),
            (reconciler.remove_leftovers, _SELDOM_S),
            (prune_audit, _SELDOM_S),
        ]
        for chore, interval_s in chores:
            self.background.repeat(chore, interval_s)

    async def hibernate_all(self) -> None:
        tables = [machine.network.gateway.leases for machine in self.registry.machines()]
        leases = [lease for table in tables for lease in table.ordinary()]
        for lease in leases:
            lease.end()
        await self._chores.hibernate_all()
        for table in tables:  # Only now, so that no guest sees a lasting placeholder refused.
            leases += table.live()
            table.end_all()
        await wait_until_revoked(leases)  # Any that is left is in the journal, for the next daemon.
        await self.network.record_uploads()
        await self.meter.save()

    async def release(self) -> None:
        if self.registry.awake():
            await self._engines.call_warden()
        for machine in self.registry.machines():
            machine.lifecycle.trail.flush_repeats()
            await machine.supervisor.detach()
        self.auditor.record("daemon_stopped", {})
        await self.auditor.finish()


async def _provider_client(proxy: Proxy, policies: Policies, tenant: str) -> httpx2.AsyncClient:
    settings = await proxy.settings.ensure()
    try:
        trust = await proxy.trust(tenant, await policies.current(tenant))
    except FirecellError:  # A lease must be revoked whatever state the policy is in.
        trust = await to_thread.run_sync(settings.trust)
    return new_client(settings, trust)


@asynccontextmanager
async def open_daemon(home: Home, cache: Cache, config: Config) -> AsyncIterator[Daemon]:
    """The caller must hold the home's lock. Machines outlive the block; the pool does not."""
    warden = (sys.executable, "-P", "-m", _WARDEN, str(home.path), str(os.getpid()))
    async with (
        open_store(home.store) as store,
        open_engines(home, cache, config, warden=warden) as engines,
    ):
        daemon = None
        try:
            await engines.get_ready()
            async with anyio.create_task_group() as tasks:
                daemon = Daemon(home, cache, config, store, engines, Background(tasks))
                yield daemon
                tasks.cancel_scope.cancel()
        finally:
            with anyio.CancelScope(shield=True):
                if daemon is not None:
                    await daemon.release()
