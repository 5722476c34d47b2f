"""A guest in a virtual machine: how its memory and disk are saved, and how its VMM is reached."""

import socket
from abc import abstractmethod
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import anyio
from anyio import to_thread
from anyio.abc import UNIXSocketStream

from sandbox_core.concurrency.tasks import finish_in_thread, first_of
from sandbox_core.engines.bundle import SOCKETS, Bundle, Manifest
from sandbox_core.engines.errors import EngineError
from sandbox_core.engines.guests import SAVE_TIMEOUT_S, DiskUse, Guest
from sandbox_core.engines.launch_plan import TAP_SLOT
from sandbox_core.engines.layers import client, forms
from sandbox_core.engines.process import GuestProcess
from sandbox_core.engines.vmm import files
from sandbox_core.engines.vmm.jail import JAIL
from sandbox_core.system import unix

_SOCKET_POLL_S = 0.001
_MAX_SOCKET_POLL_S = 0.1
_MAX_STATE_BYTES = 16 * 1024 * 1024


class VmmGuest(Guest):
    """It needs no `Engine`, so a machine outlives the removal of its VMM's program."""

    slot_kind = TAP_SLOT
    # Where the VMM sees its bundle.
    inside = JAIL

    def __init__(self, process: GuestProcess, manifest: Manifest) -> None:
        super().__init__(process, manifest)
        # The VMM's own, within its jail. Known once it has been spoken to.
        self._pid: int | None = None

    @abstractmethod
    async def _save(self, target: Bundle, final: bool) -> None:
        """Capture the state and the memory, which `target` has once the save is complete."""

    async def begin_save(self, target: Bundle, *, final: bool) -> None:
        def prepare() -> None:
            target.create_like(self.bundle, self.manifest)
            for path in filter(forms.is_layered, (self.bundle / name for name in files.LAYERED)):
                with client.open_layered(path) as file:
                    file.merge()

        with self.process.step("merge its layers", SAVE_TIMEOUT_S):
            await to_thread.run_sync(prepare)

    async def _capture(self, target: Bundle, final: bool) -> None:
        await self.pause()
        with self.process.step("save", SAVE_TIMEOUT_S):
            await self._save(target, final)
            await to_thread.run_sync(self._save_disk, target, final)

    def _save_disk(self, target: Bundle, final: bool) -> None:
        disk = self.bundle / files.DISK
        if client.is_served(disk):
            with client.open_layered(disk) as file:
                file.save_to(target.path)
        elif final:
            target.link_from(self.bundle, files.DISK)
        else:
            forms.copy_as_plain(disk, target / files.DISK)

    async def complete_save(self, target: Bundle) -> None:
        with self.process.step("complete a save", SAVE_TIMEOUT_S):
            await to_thread.run_sync(self._complete_save, target)

    def _complete_save(self, target: Bundle) -> None:
        with (self.bundle / files.NEW_STATE).open("rb") as file:
            state = file.read(_MAX_STATE_BYTES + 1)
        if len(state) > _MAX_STATE_BYTES:
            raise EngineError("the VMM saved a state that is too large")
        (target / files.STATE).write_bytes(state)
        target.seal(files.STATE)
        if not client.is_served(self.bundle / files.DISK):
            # Once now, rather than for each guest from it, and perhaps on a disk that is full.
            forms.make_plain(target / files.MEMORY)

    async def attend(self) -> None:
        """It cannot go on without its layer servers."""
        with ExitStack() as stack:

            def connect() -> list[socket.socket]:
                served = filter(client.is_served, (self.bundle / name for name in files.LAYERED))
                return [stack.enter_context(client.connect(path)) for path in served]

            with suppress(ConnectionError):
                connections = await finish_in_thread(connect)
                ends = (partial(anyio.wait_readable, each) for each in connections)
                await first_of(anyio.sleep_forever, *ends)

    def disk_use(self) -> DiskUse:
        disk, written_bytes = self.bundle / files.DISK, 0
        if forms.is_layered(disk):
            found = [path.stat() for path in (forms.map_of(disk), *forms.layers_of(disk).values())]
        else:
            found = [disk.stat()]
            with suppress(OSError):  # Not every kernel keeps this count.
                counts = Path(f"/proc/{self._pid}/io").read_text("ascii").split()
                written_bytes = int(counts[counts.index("write_bytes:") + 1])
        size_bytes = sum(each.st_blocks * 512 for each in found)
        touched_at_ns = max(each.st_mtime_ns for each in found)
        return DiskUse(found[0].st_ino, size_bytes, touched_at_ns, written_bytes)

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
