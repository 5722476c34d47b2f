"""The `Host` that runs machines on this computer, from its start to its end."""

import errno
import logging
import sqlite3
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import cast

import anyio
import httpx2
from anyio import to_thread

from policies.limits import Refusal
from policies.network.reach import NeedsApproval
from sandbox_core.api import Request, trees
from sandbox_core.api.base import MODEL, Caller, ResultT, check_name
from sandbox_core.config import Config
from sandbox_core.credentials.client import new_client
from sandbox_core.credentials.issuer import Issuer
from sandbox_core.credentials.journal import Journal
from sandbox_core.credentials.loan import settled
from sandbox_core.errors import ApprovalNeededError, FirecellError
from sandbox_core.guest.agent.protocol import RefusedError
from sandbox_core.home import Home
from sandbox_core.housekeeping import Housekeeping
from sandbox_core.images.cache import Cache
from sandbox_core.machines.backends import Backends
from sandbox_core.machines.guests import (
    GUEST_FAULTS,
    describe_fault,
    remove_bundles,
)
from sandbox_core.machines.network import Network
from sandbox_core.machines.pool import Pool
from sandbox_core.machines.readiness import Readiness
from sandbox_core.machines.refusals import explain_refusal
from sandbox_core.machines.registry import Registry
from sandbox_core.machines.saved_states import SavedStates
from sandbox_core.machines.services import Services
from sandbox_core.machines.supply import Supply
from sandbox_core.machines.templates import Templates
from sandbox_core.machines.tenants import Policies
from sandbox_core.network.host_settings import Keeper, read_host_settings
from sandbox_core.network.outside import Outside
from sandbox_core.network.proxy import Proxy
from sandbox_core.operations import OPERATIONS, Call, Daemon
from sandbox_core.progress import Progress, ignore_progress
from sandbox_core.store.store import open_store
from sandbox_core.vmm.launcher import Launcher

logger = logging.getLogger(__name__)


class LocalHost:
    def __init__(self, services: Services, cache: Cache, config: Config) -> None:
        self._services = services
        self._saved_states = SavedStates(services)
        policies = Policies(services.home)
        settings = Keeper(
            partial(read_host_settings, services.home, cache, config), services.start_soon
        )
        self._network = Network(services, policies, Proxy(services.home, settings, Outside()))
        self._issuer = Issuer(Journal(services.home.leases), self._client_for)
        self._registry = Registry(services, self._saved_states, self._network, self._issuer)
        self._supply = Supply(
            Readiness(cache, config, services.backends, services.tasks),
            Templates(services.home, services.store),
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
        self._housekeeping = Housekeeping(self._daemon)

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

    async def call(
        self,
        tenant: str,
        request: Request[ResultT],
        progress: Progress = ignore_progress,
        caller: Caller = MODEL,
    ) -> ResultT:
        try:
            check_name(tenant)
        except ValueError as error:
            raise FirecellError("invalid_argument", f"Bad tenant name: {error}.") from None
        call = Call(self._daemon, tenant, progress, caller)
        try:
            result = await OPERATIONS[type(request)](call, request)
        except FirecellError:
            raise
        except Exception as error:
            raise self._translate(error) from error
        if type(request).__module__ != trees.__name__:  # Nobody reads the notes of those.
            for machine in call.machines:
                notes, machine.notes = machine.notes, []
                if notes:
                    result = result.model_copy(update={"notes": notes + result.notes})
        return cast(ResultT, result)

    def _translate(self, error: Exception) -> FirecellError:
        if isinstance(error, NeedsApproval):
            return ApprovalNeededError(str(error), error.entries)
        if isinstance(error, Refusal):
            return FirecellError(error.code, str(error))
        if isinstance(error, RefusedError):
            return explain_refusal(error)
        logger.error("A call failed", exc_info=error)
        if _is_disk_full(error):
            return FirecellError(
                "limit_reached",
                "The host's disk is too full for this. Destroy a machine, delete a saved state, "
                "or free some room.",
            )
        if isinstance(error, GUEST_FAULTS):
            what = (
                f"The machine failed: {describe_fault(error)}. Try again, or run `firecell doctor`."
            )
        else:
            what = f"firecell met a fault of its own. The details are in {self._services.home.log}."
        return FirecellError("machine_failed", what)

    async def start(self) -> None:
        """Adopt what the store names, remove all else, and begin the work in the background."""
        await self._issuer.load()
        keep = (
            await self._saved_states.load()
            | await self._registry.load()
            | await self._supply.templates.load()
        )
        await remove_bundles(self._services.home, keep=keep)
        await self._registry.destroy_expired(time.time())
        await self._network.start()
        self._supply.readiness.start()
        self._services.start_soon(self._supply.pool.run)
        self._housekeeping.start()

    async def hibernate_all(self) -> None:
        loans = [loan for e in self._registry.entries() for loan in e.link.gateway.loans.live()]
        for loan in loans:
            loan.end()
        await self._housekeeping.hibernate_all()
        await settled(loans)  # Any that is left is in the journal, for the next daemon.
        await self._network.record_uploads()

    async def release(self) -> None:
        for entry in self._registry.entries():
            await entry.machine.release()


def _is_disk_full(error: Exception) -> bool:
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@asynccontextmanager
async def open_local_host(home: Home, cache: Cache, config: Config) -> AsyncIterator[LocalHost]:
    """The caller must hold the home's lock. Machines outlive the block; the pool does not."""
    launcher = Launcher()
    async with open_store(home.store) as store:
        host = None
        try:
            await launcher.start()
            async with anyio.create_task_group() as tasks:
                backends = Backends(home, cache, config, launcher)
                host = LocalHost(Services(home, store, backends, tasks), cache, config)
                await host.start()
                yield host
                tasks.cancel_scope.cancel()
        finally:
            with anyio.CancelScope(shield=True):
                if host is not None:
                    await host.release()
                await launcher.aclose()
