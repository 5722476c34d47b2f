"""Stops guests from writing before the host's disk is full.

Their disks are sparse, so each is promised room that the host may not have. A write that failed for
want of it would be an I/O error in the guest, and lose data. A pause loses nothing.
"""

import logging
import shutil
from contextlib import suppress

import anyio
from anyio import to_thread

from sandbox_core.errors import FirecellError
from sandbox_core.machines import transitions
from sandbox_core.machines.machine import Machine
from sandbox_core.operations import Daemon
from sandbox_core.vmm.bundle import DISK, MIB

logger = logging.getLogger(__name__)

# It looks again before writing at this rate could have used up the room.
_FASTEST_MIB_PER_S = 2048
_MIN_GAP_S = 0.05
_MAX_GAP_S = 1


class DiskWatch:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._capacity = daemon.services.capacity
        self._written_at: dict[Machine, int] = {}

    async def look(self) -> None:
        """Returns when it is time to look again."""
        free_bytes = (
            await to_thread.run_sync(shutil.disk_usage, self._daemon.services.home.path)
        ).free
        spare_mib = free_bytes / MIB - self._capacity.min_free_disk_mib
        was_low, self._capacity.disk_is_low = self._capacity.disk_is_low, spare_mib < 0
        if spare_mib < 0:
            if not was_low:
                logger.warning("The home's disk is nearly full. Machines that write are paused")
            await self._pause_writers()
        elif was_low:
            self._written_at = {}
            for entry in self._daemon.registry.awake():
                if entry.machine.waits_for_room:
                    self._daemon.services.start_soon(entry.machine.wake)
        await anyio.sleep(min(_MAX_GAP_S, max(_MIN_GAP_S, spare_mib / _FASTEST_MIB_PER_S)))

    async def _pause_writers(self) -> None:
        machines = [entry.machine for entry in self._daemon.registry.awake()]
        before, self._written_at = (
            self._written_at,
            await to_thread.run_sync(_last_writes, machines),
        )
        for machine, written_at in self._written_at.items():
            if written_at != before.get(machine, written_at):
                self._daemon.services.start_soon(self._pause, machine)

    async def _pause(self, machine: Machine) -> None:
        with suppress(FirecellError):
            async with machine.locked():
                if self._capacity.disk_is_low:
                    await transitions.pause_for_room(machine)


def _last_writes(machines: list[Machine]) -> dict[Machine, int]:
    """Not sizes: writing over a block that is shared by reflink takes room, and adds to none."""
    times_ns = {}
    for machine in machines:
        with suppress(FileNotFoundError):  # It has just moved, or gone.
            times_ns[machine] = (machine.bundle / DISK).stat().st_mtime_ns
    return times_ns
