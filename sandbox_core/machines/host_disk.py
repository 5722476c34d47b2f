"""How much room the home's disk has, and what may use the last of it."""

import errno
import sqlite3
from collections import Counter
from contextlib import suppress

from anyio import to_thread

from sandbox_core.engines.bundle import MIB, Bundle
from sandbox_core.errors import HostFullError
from sandbox_core.home import Home
from sandbox_core.system.reserve import WORKING_BYTES, Reserve

# The part of the reserve that only reading a held machine can have. Its kernel writes out its cache
# as soon as it runs.
_FOR_READING_BYTES = 96 * MIB

MAKE_ROOM = "To make room, destroy a machine, delete a saved state, or ask the operator."


class HostDisk:
    def __init__(self, home: Home, min_free_mib: int) -> None:
        self._reserve = Reserve(home.reserve)
        self._margin_bytes = max(min_free_mib * MIB, WORKING_BYTES)
        # These two are as last measured. The first is what is free beyond the margin.
        self.spare_bytes = 0
        self.free_bytes = 0
        # What each tenant's held machines have written since the disk last had room.
        self.written_while_held_bytes = Counter[str]()

    @property
    def is_low(self) -> bool:
        return self.spare_bytes < 0

    async def measure(self) -> None:
        self.spare_bytes, self.free_bytes = await to_thread.run_sync(self._measure)
        if not self.is_low:
            self.written_while_held_bytes.clear()

    def _measure(self) -> tuple[int, int]:
        spare_bytes = self._reserve.spare_bytes() - self._margin_bytes
        if spare_bytes >= 0:
            self._reserve.refill()
        return spare_bytes, self._reserve.make_room(keep_bytes=_FOR_READING_BYTES)

    def check(self) -> None:
        if self.is_low:
            raise too_full()

    async def make_room_to_wake(self, saved: Bundle) -> None:
        if self.is_low:
            with suppress(OSError):  # Waking is about to say what is wrong with it.
                wanted_bytes = WORKING_BYTES + await to_thread.run_sync(saved.bytes_to_wake)
                await to_thread.run_sync(self._reserve.make_room, wanted_bytes)

    async def make_room_to_read(self) -> None:
        self.free_bytes = await to_thread.run_sync(self._reserve.make_room, _FOR_READING_BYTES)

    def lets_held_kernels_run(self, tenant: str) -> bool:
        """Until they have taken half of what there was. The other half is for other tenants."""
        return self.written_while_held_bytes[tenant] + WORKING_BYTES < self.free_bytes


def too_full() -> HostFullError:
    return HostFullError("limit_reached", f"The host's disk is too full for this. {MAKE_ROOM}")


def is_for_want_of_room(error: Exception) -> bool:
    if isinstance(error, sqlite3.Error):
        # SQLite has a code of its own for failing to grow the index of its log.
        codes = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
        return getattr(error, "sqlite_errorcode", None) in codes
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
