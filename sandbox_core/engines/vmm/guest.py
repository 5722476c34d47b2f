"""A guest in a virtual machine: how its memory and disk are saved, and how its VMM is reached."""

import os
from abc import abstractmethod
from contextlib import suppress
from pathlib import Path

import anyio
from anyio import to_thread
from anyio.abc import UNIXSocketStream

from sandbox_core.engines.bundle import MIB, SOCKETS, Bundle, Manifest
from sandbox_core.engines.errors import EngineError
from sandbox_core.engines.guests import SAVE_TIMEOUT_S, DiskUse, Guest
from sandbox_core.engines.launch_plan import TAP_SLOT
from sandbox_core.engines.process import GuestProcess
from sandbox_core.engines.vmm import files
from sandbox_core.engines.vmm.jail import JAIL
from sandbox_core.engines.vmm.spare_memory import SpareMemory
from sandbox_core.system import unix
from sandbox_core.system.files import drop_zero_pages

_SOCKET_POLL_S = 0.001
_MAX_SOCKET_POLL_S = 0.1
_MAX_STATE_BYTES = 16 * 1024 * 1024


class VmmGuest(Guest):
    """It needs no `Engine`, so a machine outlives the removal of its VMM's program."""

    slot_kind = TAP_SLOT
    # Where the VMM sees its bundle.
    inside = JAIL

    def __init__(self, process: GuestProcess, manifest: Manifest, spares: SpareMemory) -> None:
        super().__init__(process, manifest)
        self._spares = spares
        # The VMM's own, within its jail. Known once it has been spoken to.
        self._pid: int | None = None

    @abstractmethod
    async def _save(self, target: Bundle) -> None:
        """Capture the state and the changed memory. `target`'s memory is a copy of our base."""

    def expect_save(self) -> None:
        self._spares.prepare_for(self.bundle)

    async def begin_save(self, target: Bundle, *, final: bool) -> None:
        def copy_base_memory() -> None:
            target.create_like(self.bundle, self.manifest)
            if final:  # The spare is left for a fork, for which somebody waits.
                target.clone_from(self.bundle, files.MEMORY)
            else:
                self._spares.copy(self.bundle, target)

        await to_thread.run_sync(copy_base_memory)

    async def _capture(self, target: Bundle, final: bool) -> None:
        await self.pause()
        with self.process.step("save", SAVE_TIMEOUT_S):
            await self._save(target)
        take = target.link_from if final else target.clone_from
        await to_thread.run_sync(take, self.bundle, files.DISK)

    async def complete_save(self, target: Bundle) -> None:
        await to_thread.run_sync(self._complete_save, target)

    def _complete_save(self, target: Bundle) -> None:
        with (self.bundle / files.NEW_STATE).open("rb") as file:
            state = file.read(_MAX_STATE_BYTES + 1)
        if len(state) > _MAX_STATE_BYTES:
            raise EngineError("the VMM saved a state that is too large")
        (target / files.STATE).write_bytes(state)
        os.truncate(target / files.MEMORY, self.manifest.size.memory_mib * MIB)
        target.seal(files.STATE, files.MEMORY)

    async def save_as_template(self, target: Bundle) -> None:
        await super().save_as_template(target)
        # Without reflink, every fork of every machine from here copies this file.
        await to_thread.run_sync(drop_zero_pages, target / files.MEMORY)

    def disk_use(self) -> DiskUse:
        status, written_bytes = (self.bundle / files.DISK).stat(), 0
        with suppress(OSError):  # Not every kernel keeps this count.
            counts = Path(f"/proc/{self._pid}/io").read_text("ascii").split()
            written_bytes = int(counts[counts.index("write_bytes:") + 1])
        return DiskUse(status.st_ino, status.st_blocks * 512, status.st_mtime_ns, written_bytes)

    async def connect(self, name: str) -> UNIXSocketStream:
        delay_s = _SOCKET_POLL_S
        while self.process.alive:
            try:
                stream = await unix.connect(self.bundle / SOCKETS / name)
            except OSError:
                # No event marks the moment when a starting VMM begins to listen. One that has
                # spoiled its socket meets the caller's deadline, like any other that hangs.
                await anyio.sleep(delay_s)
                delay_s = min(1.1 * delay_s, _MAX_SOCKET_POLL_S)
            else:
                self._pid = unix.peer_pid(stream)
                return stream
        raise EngineError(f"the VMM has ended: {self.process.last_words() or 'it gave no reason'}")
