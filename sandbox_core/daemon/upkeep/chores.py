"""What is done for each machine about once a second: expiry, metering and hibernating."""

import logging
import time
from contextlib import suppress
from weakref import WeakSet

import anyio

from sandbox_core.concurrency.tasks import Background, Work
from sandbox_core.errors import FirecellError
from sandbox_core.machines.host_disk import is_for_want_of_room
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.registry import Registry
from sandbox_core.machines.state import State
from sandbox_core.tenants.meter import Meter

logger = logging.getLogger(__name__)

_HIBERNATING_AT_ONCE = 4
_HIBERNATE_AGAIN_S = 60
# A machine that is kept past its expiry runs only while somebody takes its work out.
_EXPIRED_IDLE_S = 10


class MachineChores:
    def __init__(self, registry: Registry, meter: Meter, background: Background) -> None:
        self._registry = registry
        self._meter = meter
        self._background = background
        self._being_stopped: set[Machine] = set()
        self._lacked_room = WeakSet[Machine]()
        self._limiter = anyio.CapacityLimiter(_HIBERNATING_AT_ONCE)

    def all(self) -> list[Work]:
        return [self._expire, self._charge, self._find_idle, self._tend_logs, self._refresh_guests]

    async def _expire(self) -> None:
        for machine in self._registry.expired():
            self._background.start_soon(self._registry.expire, machine)
            if machine.holds_work and _runs_unused(machine):
                self._stop_soon(machine, "expired")
        for machine in self._registry.machines():
            if machine.network.has_lost_its_run:
                self._background.start_soon(self._registry.destroy, machine, "its run has ended")

    async def _tend_logs(self) -> None:
        for machine in self._registry.machines():
            machine.lifecycle.trail.flush_repeats()
            if (guest := machine.supervisor.guest) is not None:
                guest.process.keep_room_in_log()

    async def _refresh_guests(self) -> None:
        """For machines that get no request after the host has slept or the policy has changed."""
        for machine in self._registry.awake():
            allows_root, guest = await machine.supervisor.allows_root(), machine.supervisor.guest
            if machine.lifecycle.state is not State.RUNNING or guest is None:
                continue
            if guest.agent.notice_sleep() or guest.allows_root != allows_root:
                self._background.start_soon(_refresh, machine)

    async def _charge(self) -> None:
        awake = self._registry.awake()
        self._meter.sample((machine.row.tenant, machine.size) for machine in awake)
        for machine in awake:
            try:
                self._meter.check_hours(machine.row.tenant)
            except FirecellError:
                self._stop_soon(machine, "out of machine-hours")

    def _stop_soon(self, machine: Machine, reason: str) -> None:
        if machine not in self._being_stopped:
            self._being_stopped.add(machine)
            self._background.start_soon(self._stop, machine, reason)

    async def _stop(self, machine: Machine, reason: str) -> None:
        try:
            if await self._hibernate(machine):
                machine.lifecycle.trail.record("machine_hibernated", reason=reason)
            else:
                async with machine.supervisor.locked():
                    await machine.supervisor.pause()
                await anyio.sleep(_HIBERNATE_AGAIN_S)
        finally:
            self._being_stopped.remove(machine)

    async def _find_idle(self) -> None:
        for machine in self._registry.awake():
            life, policy = machine.lifecycle, machine.network.policy()
            if policy and 0 < policy.limits.idle_hibernate_s < time.monotonic() - life.used_at:
                life.touch()  # Whatever comes of it, it is not looked at again for as long.
                self._background.start_soon(self._hibernate_if_idle, machine, life.used_at)

    async def _hibernate_if_idle(self, machine: Machine, used_at: float) -> None:
        life, supervisor = machine.lifecycle, machine.supervisor
        # A paused machine's processes lose nothing by it.
        if life.state is State.RUNNING and (
            machine.jobs.running() or not await supervisor.ask(lambda a: a.is_idle(), wake=False)
        ):
            return
        async with self._limiter, supervisor.locked():
            in_use = supervisor.guest is None or supervisor.guest.agent.requests_under_way
            is_sound = life.state in (State.RUNNING, State.PAUSED)
            # A save lets the guest run, which only a person may decide once they have paused it.
            if life.used_at == used_at and not in_use and is_sound and not life.row.pause_rank:
                logger.info("Machine %s is idle", machine.row.name)
                await machine.saver.hibernate()
                life.trail.record("machine_hibernated", reason="idle")

    async def hibernate_all(self) -> None:
        """A machine that cannot be hibernated runs on, for the next daemon to adopt."""
        async with anyio.create_task_group() as tasks:
            for machine in self._registry.machines():
                tasks.start_soon(self._hibernate, machine)
        # A disk that had no room for several saves at once may have room for one after another.
        for machine in list(self._lacked_room):
            await self._hibernate(machine)

    async def _hibernate(self, machine: Machine) -> bool:
        try:
            async with self._limiter, machine.supervisor.locked():
                if machine.supervisor.guest is not None:
                    await machine.saver.hibernate()
        except Exception as error:
            logger.exception("Could not hibernate %s", machine.row.name)
            if is_for_want_of_room(error):
                self._lacked_room.add(machine)
            return False
        return True


def _runs_unused(machine: Machine) -> bool:
    """Its jobs do not count as a use. A save would let one run that a person has paused."""
    if machine.supervisor.guest is None or machine.open_calls or machine.row.pause_rank:
        return False
    return time.monotonic() - machine.lifecycle.used_at > _EXPIRED_IDLE_S


async def _refresh(machine: Machine) -> None:
    with suppress(FirecellError):
        await machine.supervisor.ask(lambda agent: agent.ping(), wake=False)
