"""The `Host` that runs machines on this computer. Each request's `operation` names its method."""

import errno
import logging
import sqlite3
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
import anyio.lowlevel

from policies.limits import Limits, Refusal
from sandbox_core.api import Request
from sandbox_core.api import machines as defaults
from sandbox_core.api.base import ResultT, check_name
from sandbox_core.api.daemon import DaemonStatus, GetStatus
from sandbox_core.api.jobs import Exec, JobResult
from sandbox_core.api.machines import (
    CreateMachine,
    DestroyMachine,
    ListedMachine,
    ListMachines,
    MachineInfo,
    MachineList,
    MachineResult,
)
from sandbox_core.config import Config
from sandbox_core.errors import FirecellError
from sandbox_core.guest.client import Command
from sandbox_core.home import Home
from sandbox_core.images import base
from sandbox_core.images.cache import Cache
from sandbox_core.machines.backends import Backends
from sandbox_core.machines.guests import (
    GUEST_FAULTS,
    describe_fault,
    finish_in_thread,
    remove_bundles,
)
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.pool import Pool
from sandbox_core.machines.readiness import Readiness
from sandbox_core.machines.registry import Registry
from sandbox_core.machines.services import Services
from sandbox_core.machines.supply import Supply
from sandbox_core.machines.templates import Templates
from sandbox_core.machines.tenants import Policies
from sandbox_core.progress import Progress, ignore_progress
from sandbox_core.store.store import open_store
from sandbox_core.vmm.bundle import Size, remove_unused_imports
from sandbox_core.vmm.launcher import Launcher

logger = logging.getLogger(__name__)

_EXPIRY_CHECK_S = 1
_EVICTION_CHECK_S = 60
_HIBERNATING_AT_ONCE = 4


class LocalHost:
    def __init__(self, services: Services, cache: Cache, config: Config) -> None:
        self._services = services
        self._policies = Policies(services.home)
        self._registry = Registry(services)
        self._readiness = Readiness(cache, config, services.backends, services.tasks)
        self._templates = Templates(services.home, services.store)
        self._pool = Pool(config.pool_size)
        self._supply = Supply(self._readiness, self._templates, self._pool)
        self.stopping = False

    async def call(
        self, tenant: str, request: Request[ResultT], progress: Progress = ignore_progress
    ) -> ResultT:
        try:
            check_name(tenant)
        except ValueError as error:
            raise FirecellError("invalid_argument", f"Bad tenant name: {error}.") from None
        try:
            result: ResultT = await getattr(self, request.operation)(tenant, request, progress)
        except FirecellError:
            raise
        except Exception as error:
            raise self._translate(error) from error
        return result

    def _translate(self, error: Exception) -> FirecellError:
        if isinstance(error, Refusal):
            return FirecellError(error.code, str(error))
        logger.error("A call failed", exc_info=error)
        if _is_disk_full(error):
            return FirecellError(
                "limit_reached", "The host's disk is full. Destroy a machine, or free some room."
            )
        if isinstance(error, GUEST_FAULTS):
            what = (
                f"The machine failed: {describe_fault(error)}. Try again, or run `firecell doctor`."
            )
        else:
            what = f"firecell met a fault of its own. The details are in {self._services.home.log}."
        return FirecellError("machine_failed", what)

    async def create_isolated_machine(
        self, tenant: str, request: CreateMachine, progress: Progress
    ) -> MachineInfo:
        limits = (await self._policies.current(tenant)).limits
        size = _size(request, limits)
        lifetime_s = limits.lifetime_s(request.lifetime_s)
        if request.image != base.NAME:
            raise FirecellError(
                "not_found", f"There is no image `{request.image}`. Use `{base.NAME}`."
            )
        with self._registry.reserve(tenant, request.name, limits) as name:
            if (await self._readiness.wait(progress)).guests.backend.boundary == "emulated":
                limits.check_emulated()
            guest = await self._supply.new_guest(tenant, size, name, progress)
            entry = await self._registry.add(tenant, name, guest, lifetime_s)
        try:
            await anyio.lowlevel.checkpoint_if_cancelled()
        except BaseException:
            await self._registry.destroy(entry)  # Nobody would ever learn its name.
            raise
        return entry.machine.info().model_copy(update={"notes": self._policies.notes(tenant)})

    async def exec(self, tenant: str, request: Exec, progress: Progress) -> JobResult:
        entry = self._registry.get(tenant, request.machine)
        await self._check_use(entry.machine, request.user)
        job = await entry.jobs.start(
            Command(
                request.command, request.user, request.cwd, request.env, timeout_s=request.timeout_s
            )
        )
        try:
            outcome = await entry.jobs.wait(job)
        except BaseException:
            if not self.stopping:
                entry.jobs.kill_soon(job)
            raise
        return await outcome.result(job.name)

    async def _check_use(self, machine: Machine, user: str) -> None:
        """A policy that has been tightened also binds the machines that were made before."""
        limits = (await self._policies.current(machine.row.tenant)).limits
        if machine.manifest.backend == "qemu":
            limits.check_emulated()
        if user == "root":
            limits.check_root()

    async def list_machines(
        self, tenant: str, request: ListMachines, progress: Progress
    ) -> MachineList:
        # Machines can be listed and destroyed whatever state the policy is in.
        try:
            limits = (await self._policies.current(tenant)).limits.model_dump()
            notes = self._policies.notes(tenant)
        except FirecellError as error:
            limits, notes = {}, [error.message]
        machines = [
            ListedMachine(**dict(entry.machine.info()), jobs=entry.jobs.listing())
            for entry in self._registry.entries(tenant)
        ]
        return MachineList(machines=machines, images=[base.NAME], limits=limits, notes=notes)

    async def destroy_machine(
        self, tenant: str, request: DestroyMachine, progress: Progress
    ) -> MachineResult:
        await self._registry.destroy(self._registry.get(tenant, request.machine))
        return MachineResult(machine=request.machine)

    async def get_status(self, tenant: str, request: GetStatus, progress: Progress) -> DaemonStatus:
        return DaemonStatus(
            machines=len(self._registry.entries()),
            pooled=len(self._pool),
            readiness=self._readiness.step,
        )

    async def start(self) -> None:
        """Adopt what the store names, remove all else, and begin the work in the background."""
        keep = await self._registry.load() | await self._templates.load()
        await remove_bundles(self._services.home, keep=keep)
        await self._registry.destroy_expired(time.time())
        self._readiness.start()
        self._services.start_soon(self._pool.run)
        self._services.start_soon(self._keep_house)

    async def _keep_house(self) -> None:
        next_eviction = 0.0
        while True:
            # By the wall clock, which unlike a timer goes on while the host sleeps.
            await anyio.sleep(_EXPIRY_CHECK_S)
            try:
                await self._registry.destroy_expired(time.time())
                if anyio.current_time() >= next_eviction:
                    next_eviction = anyio.current_time() + _EVICTION_CHECK_S
                    await self._templates.evict(time.time())
                    await finish_in_thread(remove_unused_imports, self._services.home.imports)
            except Exception:
                logger.exception("Housekeeping failed")

    async def hibernate_all(self) -> None:
        """A machine that cannot be hibernated runs on, for the next daemon to adopt."""
        limiter = anyio.CapacityLimiter(_HIBERNATING_AT_ONCE)

        async def hibernate(machine: Machine) -> None:
            async with limiter:
                try:
                    await machine.hibernate()
                except Exception:
                    logger.exception("Could not hibernate %s", machine.name)

        async with anyio.create_task_group() as tasks:
            for entry in self._registry.entries():
                tasks.start_soon(hibernate, entry.machine)

    async def release(self) -> None:
        for entry in self._registry.entries():
            await entry.machine.release()


def _size(request: CreateMachine, limits: Limits) -> Size:
    size = Size(
        vcpus=request.vcpus or min(defaults.DEFAULT_VCPUS, limits.max_vcpus),
        memory_mib=request.memory_mib or min(defaults.DEFAULT_MEMORY_MIB, limits.max_memory_mib),
        disk_gib=request.disk_gib or min(defaults.DEFAULT_DISK_GIB, limits.max_disk_gib),
    )
    limits.check_size(**size.model_dump())
    return size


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
