"""What the daemon does unasked: expiry, metering, hibernating, and removing what is unused."""

import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from sandbox_core.config import Config
from sandbox_core.disk_watch import DiskWatch
from sandbox_core.errors import FirecellError
from sandbox_core.machines import transitions
from sandbox_core.machines.guests import finish_in_thread
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.registry import Entry
from sandbox_core.operations import Daemon
from sandbox_core.reconciler import reconcile
from sandbox_core.store import tables
from sandbox_core.vmm.bundle import remove_unused_imports

logger = logging.getLogger(__name__)

_CHECK_S = 1
_SAVE_USAGE_S = 10
_TIDY_S = 60
_RECONCILE_S = 5
# It also waits by itself, for as long as is safe.
_DISK_WATCH_REST_S = 0.02
_HIBERNATING_AT_ONCE = 4


class Housekeeping:
    def __init__(self, daemon: Daemon, config: Config) -> None:
        self._daemon = daemon
        self._config = config
        self._being_stopped: set[Machine] = set()
        self._limiter = anyio.CapacityLimiter(_HIBERNATING_AT_ONCE)

    def start(self) -> None:
        for chore, interval_s in (
            (self._expire, _CHECK_S),
            (self._daemon.network.follow_policies, _CHECK_S),
            (self._daemon.network.record_uploads, _CHECK_S),
            (self._daemon.network.follow_host_settings, _TIDY_S),
            (self._daemon.issuer.settle, _CHECK_S),
            (self._find_idle, _CHECK_S),
            (self._meter, _CHECK_S),
            (self._stop_those_out_of_hours, _CHECK_S),
            (self._daemon.services.meter.save, _SAVE_USAGE_S),
            (self._count_repeats, _CHECK_S),
            (self._keep_room_in_logs, _CHECK_S),
            (self._prune_audit, _TIDY_S),
            (self._daemon.network.ingress.follow_certificate, _TIDY_S),
            (self._tidy, _TIDY_S),
            (lambda: reconcile(self._daemon), _RECONCILE_S),
            (DiskWatch(self._daemon).look, _DISK_WATCH_REST_S),
            (self._refresh_guests, _CHECK_S),
        ):
            self._daemon.services.start_soon(_repeat, chore, interval_s)

    async def _expire(self) -> None:
        # By the wall clock, which unlike a timer goes on while the host sleeps.
        for entry in self._daemon.registry.expired(time.time()):
            self._daemon.services.start_soon(self._daemon.registry.destroy, entry, "expired")

    async def _tidy(self) -> None:
        services = self._daemon.services
        await self._daemon.supply.templates.evict(time.time())
        await services.store.run(tables.prune_requests, time.time())
        await finish_in_thread(remove_unused_imports, services.home.imports)

    async def _count_repeats(self) -> None:
        for entry in self._daemon.registry.entries():
            entry.machine.trail.flush_repeats()

    async def _refresh_guests(self) -> None:
        """For machines that get no request after the host has slept or the policy has changed."""
        for entry in self._daemon.registry.awake():
            machine, allows_root = entry.machine, await entry.link.allows_root()
            if machine.state != "running" or (guest := machine.guest) is None:
                continue
            if guest.agent.notice_sleep() or guest.allows_root != allows_root:
                self._daemon.services.start_soon(_refresh, machine)

    async def _keep_room_in_logs(self) -> None:
        for entry in self._daemon.registry.entries():
            if entry.machine.guest is not None:
                entry.machine.guest.vmm.keep_room_in_log()

    async def _prune_audit(self) -> None:
        await self._daemon.services.auditor.prune(
            days=self._config.audit_retention_days, max_mib=self._config.audit_max_mib
        )

    async def _meter(self) -> None:
        awake = self._daemon.registry.awake()
        self._daemon.services.meter.sample((entry.link.tenant, entry.size) for entry in awake)

    async def _stop_those_out_of_hours(self) -> None:
        for entry in self._daemon.registry.awake():
            try:
                self._daemon.services.meter.check_hours(entry.link.tenant)
            except FirecellError:
                if entry.machine not in self._being_stopped:
                    self._being_stopped.add(entry.machine)
                    self._daemon.services.start_soon(self._stop, entry)

    async def _stop(self, entry: Entry) -> None:
        machine = entry.machine
        try:
            if await self._hibernate(entry):
                machine.trail.record("machine_hibernated", reason="out of machine-hours")
            else:
                async with machine.locked():
                    await transitions.pause(machine)
                await anyio.sleep(_TIDY_S)
        finally:
            self._being_stopped.remove(machine)

    async def _find_idle(self) -> None:
        for entry in self._daemon.registry.entries():
            machine, policy = entry.machine, entry.link.policy()
            after_s = policy.limits.idle_hibernate_s if policy else 0
            if machine.guest and 0 < after_s < time.monotonic() - machine.used_at:
                # Whatever comes of it, it is not looked at again for as long.
                machine.used_at = time.monotonic()
                self._daemon.services.start_soon(self._hibernate_if_idle, entry, machine.used_at)

    async def _hibernate_if_idle(self, entry: Entry, used_at: float) -> None:
        machine = entry.machine
        # A paused machine's processes lose nothing by it.
        if machine.state == "running" and (
            entry.jobs.running() or not await machine.ask(lambda agent: agent.is_idle(), wake=False)
        ):
            return
        async with self._limiter, machine.locked():
            in_use = machine.guest is None or machine.guest.agent.requests_under_way
            if machine.used_at == used_at and not in_use and machine.state != "failed":
                logger.info("Machine %s is idle", machine.name)
                await transitions.hibernate(self._daemon.services, machine, entry.marks())
                machine.trail.record("machine_hibernated", reason="idle")

    async def hibernate_all(self) -> None:
        """A machine that cannot be hibernated runs on, for the next daemon to adopt."""
        async with anyio.create_task_group() as tasks:
            for entry in self._daemon.registry.entries():
                tasks.start_soon(self._hibernate, entry)

    async def _hibernate(self, entry: Entry) -> bool:
        try:
            async with self._limiter, entry.machine.locked():
                if entry.machine.guest is not None:
                    await transitions.hibernate(self._daemon.services, entry.machine, entry.marks())
        except Exception:
            logger.exception("Could not hibernate %s", entry.machine.name)
            return False
        return True


async def _refresh(machine: Machine) -> None:
    with suppress(FirecellError):
        await machine.ask(lambda agent: agent.ping(), wake=False)


async def _repeat(chore: Callable[[], Awaitable[None]], interval_s: float) -> None:
    while True:
        await anyio.sleep(interval_s)
        try:
            await chore()
        except Exception:
            logger.exception("Housekeeping failed")
