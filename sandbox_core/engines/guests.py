"""A guest is a live bundle, its VMM and its agent. This module makes, saves and ends them."""

import logging
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
from anyio import to_thread

from policies.output import clean_line
from sandbox_core.concurrency.tasks import finish_in_thread
from sandbox_core.engines import bundle as files
from sandbox_core.engines import cgroups
from sandbox_core.engines.bundle import Bundle, Manifest, Size
from sandbox_core.engines.errors import VmmError
from sandbox_core.engines.firecracker import Firecracker
from sandbox_core.engines.launcher import Launcher
from sandbox_core.engines.qemu import Qemu
from sandbox_core.engines.vmm import Backend, Vmm, find_process, kill_process
from sandbox_core.guest.agent.codec import ProtocolError
from sandbox_core.guest.agent.protocol import RefusedError
from sandbox_core.guest.channel import UnresponsiveError
from sandbox_core.guest.client import Agent
from sandbox_core.guest.remounting import remount_root
from sandbox_core.home import Home
from sandbox_core.images.kit import Kit
from sandbox_core.system.cpu import cpu_model
from sandbox_core.system.programs import run_program

logger = logging.getLogger(__name__)

BOOT_TIMEOUT_S = 180
# One failure may be the host's, and giving up costs a machine its processes.
_RESTORE_TRIES = 2
_FORMAT_TIMEOUT_S = 60
_MAX_FAULT_CHARS = 1000
# The disk goes on filling meanwhile.
_HOLD_TIMEOUTS_S = 0.1
_HELD_MARK = "held"

GUEST_FAULTS = (VmmError, UnresponsiveError, ProtocolError, RefusedError)
"""Every way in which a guest can fail us. Their messages are hostile text."""


def describe_fault(error: Exception) -> str:
    return clean_line(str(error), _MAX_FAULT_CHARS)[0]


def _clone_memory(source: Bundle, target: Bundle) -> None:
    target.clone_from(source, files.MEMORY)


class Guest:
    """Its owner must end it with `destroy`, or with `release` to leave it for the next daemon."""

    def __init__(self, vmm: Vmm[Any], manifest: Manifest) -> None:
        self.vmm = vmm
        self.bundle = vmm.bundle
        self.manifest = manifest
        self.agent = Agent(vmm.connect_agent)
        # What `settle` has yet to do.
        self.paused = False
        self.stale = False
        self.new_name: str | None = None
        # Whether it is in a new network namespace, where no connection of its has another end.
        self.moved = False
        # Whether it was meant to be restored, and had to be booted from its disk instead.
        self.lost_memory = False
        # Whether its disk was synced when it was saved, and no process has run since.
        self.disk_is_whole = False
        # Whether setuid programs work in it, once that is known.
        self.allows_root: bool | None = None
        self._waits: set[anyio.CancelScope] = set()

    async def settle(self, *, allow_root: bool | None = None) -> None:
        """Have it run. No request may reach a guest before this, if it has stood still."""
        if self.paused:
            await self.vmm.resume()
            self.paused = False
        if self.stale or self.new_name or allow_root not in (None, self.allows_root):
            with self._unless_stalled():
                allows_root = await self.agent.refresh(
                    self.new_name, drop_connections=self.moved, allow_root=allow_root
                )
            self.stale, self.new_name, self.moved = False, None, False
            self.disk_is_whole = False
            if allows_root is not None:
                self.allows_root = allows_root
            elif allow_root not in (None, self.allows_root):
                await remount_root(self.agent, allow_root=bool(allow_root))
                self.allows_root = allow_root

    async def pause(self) -> None:
        if self.agent.requests_under_way:  # They would meet their deadlines meanwhile.
            await self.hang_up()
        self.paused = self.agent.clock_is_wrong = True
        await self.vmm.pause()

    async def hold(self) -> None:
        """Pause at once, and stop its jobs' timeouts if it is quick to answer."""
        self.stale = True  # So that `settle` lets them run again.
        with anyio.move_on_after(_HOLD_TIMEOUTS_S), suppress(*GUEST_FAULTS):
            await self.agent.hold_timeouts()
        await self.pause()

    async def run_agent_alone(self, keep_marks: Sequence[str]) -> None:
        """After `hold`. Its processes and their timeouts stand still until `settle`."""
        await self.vmm.resume()
        self.paused = False
        await self.freeze(_HELD_MARK, keep_marks, sync=False)
        with self._unless_stalled():
            await self.agent.hold_timeouts()

    async def is_stalled(self) -> bool:
        """As `Vmm.is_stalled`. If it is, a change of state that waits for the agent fails now."""
        with suppress(VmmError):
            if await self.vmm.is_stalled():
                for scope in self._waits:
                    scope.cancel()
                return True
        return False

    @contextmanager
    def _unless_stalled(self) -> Iterator[None]:
        with anyio.CancelScope() as scope:
            self._waits.add(scope)
            try:
                yield
            finally:
                self._waits.remove(scope)
        if scope.cancelled_caught:
            raise UnresponsiveError("its VMM waits for room on the host's disk")

    async def hang_up(self) -> None:
        """Fail the requests under way with ClosedError. Later ones open a new connection."""
        old, self.agent = self.agent, self.agent.successor()
        await old.aclose()

    async def begin_save(
        self, target: Bundle, copy_memory: Callable[[Bundle, Bundle], None] = _clone_memory
    ) -> None:
        """The slow part of saving into the unused bundle `target`. The guest runs meanwhile."""
        await to_thread.run_sync(target.create_like, self.bundle, self.manifest)
        await to_thread.run_sync(copy_memory, self.bundle, target)

    async def freeze(self, mark: str, keep_marks: Sequence[str], *, sync: bool) -> list[str]:
        """As `Agent.freeze`, until `settle`."""
        if self.agent.requests_under_way:  # The agent may now be too busy to answer them.
            await self.hang_up()
        self.stale = True
        with self._unless_stalled():
            return await self.agent.freeze(mark, keep_marks, sync=sync)

    async def capture(self, target: Bundle, *, share_disk: bool) -> None:
        """Leaves the guest paused. If the disk is shared, one of the two bundles must then go."""
        # A VMM cannot be stopped halfway through a save. Each step has a deadline of its own.
        with anyio.CancelScope(shield=True):
            self.stale = True
            await self.hang_up()
            await self.pause()
            await self.vmm.save(target)
            take = target.link_from if share_disk else target.clone_from
            await to_thread.run_sync(take, self.bundle, files.DISK)

    async def complete_save(self, target: Bundle) -> None:
        await to_thread.run_sync(self.vmm.complete_save, target)

    async def save_for_good(self, target: Bundle) -> None:
        """Save a guest that has run nobody's commands, and is about to be destroyed."""
        await self.begin_save(target)
        await self.capture(target, share_disk=True)
        await self.complete_save(target)

    async def stop(self) -> None:
        """End the VMM and keep the bundle."""
        await self.agent.aclose()
        await self.vmm.kill()

    async def destroy(self) -> None:
        await self.stop()
        await finish_in_thread(self.bundle.remove)

    async def release(self) -> None:
        await self.agent.aclose()
        self.vmm.release()


class Guests:
    """Makes the guests of one home on one backend. What fails to start leaves nothing behind."""

    def __init__(self, home: Home, backend: Backend, launcher: Launcher) -> None:
        self.backend = backend
        self._home = home
        self._launcher = launcher

    def unused_bundle(self) -> Bundle:
        return Bundle.unused(self._home.bundles)

    def manifest(self, image: str, size: Size) -> Manifest:
        """Blocks the first time."""
        return Manifest(
            image=image,
            size=size,
            backend=self.backend.name,
            vmm_version=self.backend.version,
            cpu=cpu_model(),
        )

    def _guest(self, bundle: Bundle, manifest: Manifest) -> Guest:
        return Guest(self.backend.vmm(bundle, manifest.size, self._launcher), manifest)

    @asynccontextmanager
    async def _starting(self, manifest: Manifest) -> AsyncIterator[Guest]:
        guest = self._guest(self.unused_bundle(), manifest)
        try:
            yield guest
        except BaseException:
            await guest.destroy()
            raise

    async def boot(self, kit: Kit, size: Size, timeout_s: float = BOOT_TIMEOUT_S) -> Guest:
        """Boot with an empty disk, and wait until the agent answers."""
        manifest = await to_thread.run_sync(self.manifest, kit.image, size)
        async with self._starting(manifest) as guest:
            await to_thread.run_sync(
                guest.bundle.create_from_kit, kit, manifest, self._home.imports
            )
            await format_disk(guest.bundle / files.DISK)
            await _boot(guest, timeout_s)
            return guest

    async def restore(
        self,
        saved: Bundle,
        manifest: Manifest,
        *,
        birth: Bundle | None = None,
        share_disk: bool = False,
    ) -> Guest:
        """Restore a saved bundle into a new one. The guest has yet to be settled.

        With `share_disk`, `saved` is spoiled as soon as it runs.
        """
        async with self._starting(manifest) as guest:
            await to_thread.run_sync(_fill, guest, saved, birth, share_disk)
            await to_thread.run_sync(guest.bundle.link_from, saved, files.MEMORY, files.STATE)
            guest.paused = guest.stale = guest.moved = True
            await guest.vmm.restore()
            await guest.vmm.listen()
            return guest

    async def revive(
        self, saved: Bundle, birth: Bundle | None, *, share_disk: bool, may_boot: bool
    ) -> Guest:
        """As `restore`, for a state that may be from before an upgrade or a change of processor.

        If its memory cannot be loaded and `may_boot` is set, it boots from a copy of its disk.
        """
        was = await to_thread.run_sync(saved.manifest)
        now = await to_thread.run_sync(self.manifest, was.image, was.size)
        if not may_boot:
            return await self.restore(saved, now, birth=birth, share_disk=share_disk)
        # On another processor it might load, and then meet an instruction that is not there.
        for _ in range(_RESTORE_TRIES if was.cpu == now.cpu else 0):
            try:
                if was == now:
                    guest = await self.restore(saved, now, birth=birth, share_disk=share_disk)
                    guest.disk_is_whole = True
                    return guest
                return await _if_it_answers(await self.restore(saved, now, birth=birth))
            except GUEST_FAULTS as error:
                logger.warning("Could not restore %s: %s", saved.name, describe_fault(error))
        return await self.boot_from_disk(saved, birth, share_disk=False)

    async def boot_from_disk(self, old: Bundle, birth: Bundle | None, *, share_disk: bool) -> Guest:
        """With no processes. With `share_disk`, `old` must have no memory that is still of use."""
        was = await to_thread.run_sync(old.manifest)
        now = await to_thread.run_sync(self.manifest, was.image, was.size)
        async with self._starting(now) as guest:
            await to_thread.run_sync(_fill, guest, old, birth, share_disk)
            await to_thread.run_sync(guest.bundle.create_empty_memory, now.size)
            await _boot(guest, BOOT_TIMEOUT_S)
            guest.stale = guest.lost_memory = True
            return guest


async def _if_it_answers(guest: Guest) -> Guest:
    try:
        await guest.vmm.resume()
        await guest.agent.ping()
    except BaseException:
        await guest.destroy()
        raise
    return guest


async def adopt_guest(bundle: Bundle, manifest: Manifest, launcher: Launcher) -> Guest | None:
    """The guest that an earlier daemon left running in `bundle`, if there is one."""
    vmm = (Qemu if manifest.backend == "qemu" else Firecracker)(bundle, manifest.size)
    if not await vmm.adopt():
        return None
    guest = Guest(vmm, manifest)
    guest.paused = guest.stale = True  # That daemon may have died during a save.
    try:
        await vmm.listen_again(launcher)
    except VmmError as error:
        logger.warning("%s has no network until it is next restored: %s", bundle.name, error)
    return guest


def _fill(guest: Guest, saved: Bundle, birth: Bundle | None, share_disk: bool) -> None:
    guest.bundle.create_like(saved, guest.manifest)
    (guest.bundle.link_from if share_disk else guest.bundle.clone_from)(saved, files.DISK)
    if birth is not None:
        birth.link_as(guest.bundle.birth)


async def _boot(guest: Guest, timeout_s: float) -> None:
    await guest.vmm.boot()
    await guest.vmm.listen()
    try:
        await guest.agent.ping(timeout_s)
    except UnresponsiveError as error:
        console = guest.vmm.last_words() or "nothing"
        raise VmmError(f"the guest did not boot: {error}, and printed {console}") from error


async def format_disk(disk: Path, *options: str | Path) -> None:
    await run_program(
        [
            *("mke2fs", "-q", "-F", "-t", "ext4", "-b", "4096", "-m", "0", "-O", "^resize_inode"),
            # The file is all holes, which read as zeros. Writing zeros would only slow each copy.
            *("-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard,root_owner=0:0"),
            *options,
            disk,
        ],
        timeout_s=_FORMAT_TIMEOUT_S,
    )


async def remove_bundle(bundle: Bundle) -> None:
    """Remove a bundle that no `Guest` owns, and any VMM that an earlier daemon left in it."""
    await end_stray_vmm(bundle)
    await finish_in_thread(bundle.remove)


async def end_stray_vmm(bundle: Bundle) -> None:
    process = await finish_in_thread(find_process, bundle)
    if process is not None:
        await kill_process(process)
        process.close()
    await finish_in_thread(lambda: cgroups.remove(cgroups.of(bundle)))


async def remove_bundles(home: Home, *, keep: Callable[[Bundle], bool]) -> None:
    for path in await finish_in_thread(lambda: list(home.bundles.glob("*"))):
        if not keep(Bundle(path)):
            await remove_bundle(Bundle(path))
    await finish_in_thread(files.remove_unused_imports, home.imports)
