"""Holds the machines that are filling the host's disk, before it is full, and no others.

Their disks are sparse, so each is promised room that the host may not have. A write that failed for
want of it would be an I/O error in the guest, and lose data. A hold loses nothing.

Once the disk is low, a tenant may go on until it has lately written half as much as is still free.
So the one that has filled the disk stops at once, and always leaves room for the others.
"""

import logging
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import anyio
from anyio import to_thread

from sandbox_core.concurrency.tasks import Background
from sandbox_core.engines.bundle import MIB
from sandbox_core.engines.guests import DiskUse, Guest
from sandbox_core.errors import FirecellError
from sandbox_core.machines.host_disk import HostDisk
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.registry import Registry
from sandbox_core.machines.state import GONE, HELD

logger = logging.getLogger(__name__)

# It looks again before writing at this rate could have used up the room.
_FASTEST_BYTES_PER_S = 2048 * MIB
_MIN_GAP_S = 0.05
_MAX_GAP_S = 1
# Of what a machine has written, while the disk has room. Nothing is forgotten while it is low.
_HALF_LIFE_S = 60
# A machine that has written less is not held for what its tenant's others have.
_NEGLIGIBLE_BYTES = 4 * MIB


@dataclass
class _Account:
    guest: Guest
    use: DiskUse
    written_bytes: float = 0
    was_writing: bool = True


class DiskWatch:
    def __init__(self, registry: Registry, disk: HostDisk, background: Background) -> None:
        self._registry = registry
        self._disk = disk
        self._background = background
        self._accounts: dict[Machine, _Account] = {}
        self._looked_at = time.monotonic()
        self._was_low = False
        self._being_tended: set[Machine] = set()

    async def look(self) -> None:
        """Returns when it is time to look again."""
        await self._disk.measure()
        if self._disk.is_low and not self._was_low:
            logger.warning("The home's disk is nearly full. Machines that fill it are held")
        self._was_low = self._disk.is_low
        self._forget_old_writes()
        guests = {each: g for each in self._registry.awake() if (g := each.supervisor.guest)}
        uses = await to_thread.run_sync(_disk_uses, guests)
        written = {each: self._charge(each, guests[each], uses[each]) for each in uses}
        totals = Counter[str]()
        for machine, account in self._accounts.items():
            totals[machine.row.tenant] += round(account.written_bytes)
        for machine, size_bytes in written.items():
            if size_bytes and self._must_stop(machine, totals[machine.row.tenant]):
                self._tend_soon(machine, hold=True)
            elif machine.lifecycle.state in HELD and not self._disk.is_low:
                self._tend_soon(machine, hold=False)
        gap_s = self._disk.spare_bytes / _FASTEST_BYTES_PER_S
        await anyio.sleep(min(_MAX_GAP_S, max(_MIN_GAP_S, gap_s)))

    def _forget_old_writes(self) -> None:
        before, self._looked_at = self._looked_at, time.monotonic()
        self._accounts = {m: a for m, a in self._accounts.items() if m.lifecycle.state not in GONE}
        if not self._disk.is_low:
            for account in self._accounts.values():
                account.written_bytes *= 0.5 ** ((self._looked_at - before) / _HALF_LIFE_S)

    def _charge(self, machine: Machine, guest: Guest, use: DiskUse) -> int:
        """Returns what it has written since the last look."""
        account = self._accounts.get(machine)
        if account is None or account.use.inode != use.inode:  # An earlier disk has been freed.
            self._accounts[machine] = _Account(guest, use)
            return 0
        before = account.use if account.guest is guest else account.use._replace(written_bytes=0)
        # Neither is enough. Writing over a block that is shared by reflink takes room and adds to
        # no size, and some filesystems do not count a process's writes.
        size_bytes = max(
            0, use.written_bytes - before.written_bytes, use.size_bytes - before.size_bytes
        )
        is_writing = use.touched_at_ns != before.touched_at_ns
        if account.was_writing and not is_writing:  # Its last write may have found no room.
            self._background.start_soon(machine.supervisor.hold_if_stalled, guest)
        account.guest, account.use, account.was_writing = guest, use, is_writing
        account.written_bytes += size_bytes
        if machine.lifecycle.state in HELD:
            self._disk.written_while_held_bytes[machine.row.tenant] += size_bytes
        return size_bytes

    def _must_stop(self, machine: Machine, tenants_bytes: int) -> bool:
        if not self._disk.is_low:
            return False
        if machine.lifecycle.state in HELD:
            return not self._disk.lets_held_kernels_run(machine.row.tenant)
        if self._disk.free_bytes < _NEGLIGIBLE_BYTES:  # The reserve has given what it can.
            return True
        own_bytes = self._accounts[machine].written_bytes
        return own_bytes > _NEGLIGIBLE_BYTES and tenants_bytes > self._disk.free_bytes / 2

    def _tend_soon(self, machine: Machine, *, hold: bool) -> None:
        if machine not in self._being_tended:
            self._being_tended.add(machine)
            self._background.start_soon(self._tend, machine, hold)

    async def _tend(self, machine: Machine, hold: bool) -> None:
        supervisor = machine.supervisor
        try:
            with suppress(FirecellError):
                async with supervisor.locked():
                    await (supervisor.hold() if hold else supervisor.release_if_there_is_room())
        finally:
            self._being_tended.remove(machine)


def _disk_uses(guests: dict[Machine, Guest]) -> dict[Machine, DiskUse]:
    uses = {}
    for machine, guest in guests.items():
        with suppress(OSError):  # It has just moved, or gone.
            uses[machine] = guest.disk_use()
    return uses
