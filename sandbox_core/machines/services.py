"""What every machine of a daemon uses."""

import logging
import sqlite3
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVarTuple

from anyio import to_thread
from anyio.abc import TaskGroup

from sandbox_core.audit.auditor import Auditor
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home
from sandbox_core.machines.backends import Backends
from sandbox_core.machines.capacity import Capacity
from sandbox_core.machines.guests import GUEST_FAULTS, Guest, describe_fault
from sandbox_core.machines.meter import Meter
from sandbox_core.machines.spare_memory import SpareMemory
from sandbox_core.store.store import Store
from sandbox_core.vmm.bundle import Bundle

logger = logging.getLogger(__name__)

_Arguments = TypeVarTuple("_Arguments")


@dataclass(frozen=True)
class Services:
    home: Home
    store: Store
    backends: Backends
    auditor: Auditor
    meter: Meter
    capacity: Capacity
    spare_memory: SpareMemory
    tasks: TaskGroup

    def bundle(self, name: str) -> Bundle:
        return Bundle(self.home.bundles / name)

    async def revive(
        self, saved: Bundle, birth: Bundle | None, *, share_disk: bool = False, may_boot: bool
    ) -> Guest:
        """As `Guests.revive`, on the backend that saved it: a boundary never changes unasked."""
        guests = await self.backends.guests((await to_thread.run_sync(saved.manifest)).backend)
        try:
            return await guests.revive(saved, birth, share_disk=share_disk, may_boot=may_boot)
        except GUEST_FAULTS as error:
            raise self.could_not_start(error) from error

    async def boot_again(self, stopped: Bundle) -> Guest:
        """From the disk of a live bundle whose VMM has ended."""
        guests = await self.backends.guests((await to_thread.run_sync(stopped.manifest)).backend)
        try:
            return await guests.boot_from_disk(stopped, stopped.birth, share_disk=True)
        except GUEST_FAULTS as error:
            raise self.could_not_start(error) from error

    def could_not_start(self, error: Exception) -> FirecellError:
        """The fault's own message can quote the guest, so it goes only to the log."""
        logger.warning("A saved state did not start: %s", describe_fault(error))
        return FirecellError(
            "machine_failed",
            "The saved machine could not be started. Nothing was changed. Try again, or run "
            "`firecell doctor`; the cause is in the daemon's log.",
        )

    async def forget_then_free(
        self, forget: Callable[[sqlite3.Connection], None], free: Callable[[], Awaitable[None]]
    ) -> None:
        """In that order, unless the disk is so full that the store first needs the room."""
        try:
            await self.store.run(forget)
        except sqlite3.OperationalError:
            await free()
            await self.store.run(forget)
        else:
            await free()

    def start_soon(
        self, work: Callable[[*_Arguments], Awaitable[object]], *arguments: *_Arguments
    ) -> None:
        """Work in the background, until the daemon stops. A fault in it does not end the daemon."""

        async def guarded() -> None:
            try:
                await work(*arguments)
            except Exception:
                logger.exception("Work in the background failed")

        self.tasks.start_soon(guarded)
