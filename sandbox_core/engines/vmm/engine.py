"""Starting a virtual machine: the files that it needs, and the steps that both VMMs take."""

import os
import sys
from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from anyio import to_thread

from sandbox_core.engines.bundle import GIB, MIB, SOCKETS, Bundle, Manifest, Size, link_or_import
from sandbox_core.engines.cgroups import Overhead
from sandbox_core.engines.engine import BOOT_TIMEOUT_S, Engine
from sandbox_core.engines.guests import Guest, destroyed_on_failure
from sandbox_core.engines.launch_plan import STAGE, Plan
from sandbox_core.engines.launcher import INHERITED_VARIABLES
from sandbox_core.engines.layers import forms, probe
from sandbox_core.engines.process import START_TIMEOUT_S, GuestProcess
from sandbox_core.engines.vmm import files, jail
from sandbox_core.engines.vmm.guest import VmmGuest
from sandbox_core.images.kit import Kit
from sandbox_core.system import architecture
from sandbox_core.system.files import create_sparse
from sandbox_core.system.programs import run_program

# What a guest has yet to write must fit in the reserve of a full host. The host caches it anyway.
_MAX_DIRTY_BYTES = 32 * MIB
KERNEL_ARGUMENTS = (
    f"console={architecture.CONSOLE} quiet panic=-1 pci=off "
    f"sysctl.vm.dirty_bytes={_MAX_DIRTY_BYTES}"
)
# QEMU's translated code is the most of it.
OVERHEAD = Overhead(memory_mib=512, tasks=256)
_FORMAT_TIMEOUT_S = 60

_Guest = TypeVar("_Guest", bound=VmmGuest)


@dataclass
class VmmEngine(Engine, Generic[_Guest]):
    guest_class: ClassVar[type[_Guest]]

    # Whether a plain `memory` is better mapped as it is, with its pages shared between guests.
    maps_plain_memory: ClassVar[bool]

    # Without FUSE a VMM needs plain files, so each start and each save makes copies.
    has_fuse: bool

    @abstractmethod
    def _plan(self, guest: _Guest, uid: int, restoring: bool) -> Plan:
        """Runs in a worker thread."""

    @abstractmethod
    async def _load(self, guest: _Guest, restoring: bool) -> None:
        """Have a VMM that has just been launched boot, or load its bundle and stay paused."""

    def new_guest(self, manifest: Manifest) -> _Guest:
        """With no files and no process yet."""
        return self.guest_class(GuestProcess(self.unused_bundle()), manifest)

    async def start(self, guest: _Guest, *, restoring: bool) -> None:
        """Run its VMM on the files in its bundle. The agent answers some time later."""
        prepare = partial(self._prepare, guest, restoring)
        with guest.process.step("restore" if restoring else "start", START_TIMEOUT_S):
            await guest.process.launch(
                self.launcher, guest.manifest.size, prepare, guest.slot_kind, OVERHEAD
            )
            await self._load(guest, restoring)
        await guest.process.listen()

    def _prepare(self, guest: _Guest, restoring: bool, uid: int) -> Plan:
        for name in (SOCKETS, STAGE):
            (guest.bundle / name).mkdir(mode=0o700)
        for name in (files.NEW_MEMORY, files.NEW_STATE):
            (guest.bundle / name).touch(mode=0o600)
        for name in jail.WRITABLE:
            if not forms.is_layered(guest.bundle / name):
                os.chown(guest.bundle / name, uid, -1)
        return self._plan(guest, uid, restoring)

    async def boot(self, kit: Kit, size: Size, timeout_s: float = BOOT_TIMEOUT_S) -> Guest:
        guest = self.new_guest(await to_thread.run_sync(self.manifest, kit.image, size))
        async with destroyed_on_failure(guest):
            await self.create_bundle(guest, kit)
            await self._boot(guest, timeout_s)
        return guest

    async def create_bundle(self, guest: _Guest, kit: Kit, *mke2fs_options: str | Path) -> None:
        """Give a new guest what it boots from, and an empty disk."""
        bundle, size = guest.bundle, guest.manifest.size

        def create_files() -> None:
            bundle.create(guest.manifest)
            for source, name in zip(kit.files, files.BOOT_FILES, strict=True):
                link_or_import(source, bundle / name, self.home.imports)
            create_sparse(bundle / files.DISK, size.disk_gib * GIB)
            self._create_empty_memory(guest)

        await to_thread.run_sync(create_files)
        await _format_disk(bundle / files.DISK, *mke2fs_options)
        if self.has_fuse:
            await to_thread.run_sync(forms.make_layered, bundle / files.DISK)

    def _create_empty_memory(self, guest: _Guest) -> None:
        create_empty_memory(guest.bundle, guest.manifest.size)
        if self.has_fuse and not self.maps_plain_memory:
            forms.make_layered(guest.bundle / files.MEMORY)

    async def restore(
        self,
        saved: Bundle,
        manifest: Manifest,
        *,
        birth: Bundle | None = None,
        consume: bool = False,
    ) -> Guest:
        guest = self.new_guest(manifest)
        async with destroyed_on_failure(guest):
            await to_thread.run_sync(self._take_files, guest, saved, birth, consume)
            await to_thread.run_sync(self._take_processes, guest.bundle, saved)
            guest.paused = guest.stale = guest.moved = True
            await self.start(guest, restoring=True)
        return guest

    async def boot_from_disk(
        self, old: Bundle, manifest: Manifest, *, birth: Bundle | None, consume: bool
    ) -> Guest:
        guest = self.new_guest(manifest)
        async with destroyed_on_failure(guest):
            await to_thread.run_sync(self._take_files, guest, old, birth, consume)
            await to_thread.run_sync(self._create_empty_memory, guest)
            await self._boot(guest, BOOT_TIMEOUT_S)
        guest.stale = guest.lost_memory = True
        return guest

    async def _boot(self, guest: _Guest, timeout_s: float) -> None:
        await self.start(guest, restoring=False)
        await guest.wait_for_agent(timeout_s)

    def _take_files(self, guest: _Guest, old: Bundle, birth: Bundle | None, consume: bool) -> None:
        guest.bundle.create_like(old, guest.manifest)
        if birth is not None:
            birth.link_as(guest.bundle.birth)
        source, target = old / files.DISK, guest.bundle / files.DISK
        if self.has_fuse:
            forms.link_as_layered(source, target)
        elif consume and not forms.is_layered(source):
            os.link(source, target)
        else:
            forms.copy_as_plain(source, target)

    def _take_processes(self, bundle: Bundle, saved: Bundle) -> None:
        bundle.link_from(saved, files.STATE)
        source, target = saved / files.MEMORY, bundle / files.MEMORY
        if not forms.is_layered(source) and (self.maps_plain_memory or not self.has_fuse):
            os.link(source, target)
        elif self.has_fuse:
            forms.link_as_layered(source, target)
        else:
            forms.copy_as_plain(source, target)
            bundle.seal(files.MEMORY)


async def fuse_obstacle() -> str | None:
    command = [sys.executable, "-P", "-m", probe.__name__]
    inherited = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
    printed = await run_program(command, timeout_s=START_TIMEOUT_S, environment=inherited)
    return printed.strip() or None


def create_empty_memory(bundle: Bundle, size: Size) -> None:
    create_sparse(bundle / files.MEMORY, size.memory_mib * MIB)
    bundle.seal(files.MEMORY)


async def _format_disk(disk: Path, *options: str | Path) -> None:
    await run_program(
        [
            *("mke2fs", "-q", "-F", "-t", "ext4", "-b", "4096", "-m", "0", "-O", "^resize_inode"),
            # The file is all holes, which read as zeros. Writing zeros would only take room.
            *("-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard,root_owner=0:0"),
            *options,
            disk,
        ],
        timeout_s=_FORMAT_TIMEOUT_S,
    )
