"""gVisor: a kernel of its own for each guest, which runs as a process and needs no KVM."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from anyio import to_thread

from sandbox_core.config import Config
from sandbox_core.engines.bundle import Bundle, Manifest, Size, link_or_import
from sandbox_core.engines.engine import BOOT_TIMEOUT_S, Engine
from sandbox_core.engines.guests import SAVE_TIMEOUT_S, Guest, destroyed_on_failure
from sandbox_core.engines.gvisor import files, jail, limits, runsc
from sandbox_core.engines.gvisor.guest import GvisorGuest
from sandbox_core.engines.launch_plan import STAGE, Plan
from sandbox_core.engines.launcher import Launcher
from sandbox_core.engines.process import START_TIMEOUT_S, GuestProcess
from sandbox_core.home import Home
from sandbox_core.images import erofs
from sandbox_core.images.cache import Cache
from sandbox_core.images.kit import Kit
from sandbox_core.system.files import require_room

_ORIGINS = {
    "installed": "as installed on this host",
    "release": "from gVisor's own release",
    "module": "built from gVisor's Go module, though gVisor's makers support only their releases",
}
_WITH_FILES = f"--fs-restore-image-path={jail.JAIL / files.FILES_PREFIX}"
_RESTORE = ["restore", f"--image-path={jail.JAIL}", _WITH_FILES]


@dataclass
class Gvisor(Engine):
    name = "gvisor"

    runsc: runsc.Runsc
    converter: erofs.Converter

    @classmethod
    async def installed(
        cls, home: Home, launcher: Launcher, cache: Cache, config: Config
    ) -> "Gvisor":
        found = await runsc.find(cache, config)
        return cls(
            home, launcher, found.version, found, erofs.Converter(cache, config.debian_mirror)
        )

    @property
    def provenance(self) -> str:
        return f"{self.runsc.program}, {_ORIGINS[self.runsc.origin]}"

    async def shared_files(self, kit: Kit) -> Sequence[Path]:
        converted = [await self.converter.cached(disk) for disk in _disks(kit)]
        return [*kit.files, *filter(None, converted)]

    def fingerprint(self) -> str:
        size = Size(vcpus=1, memory_mib=1, disk_gib=1)
        return repr((self.version, jail.RUNSC, jail.spec(size, 0, 0)))

    def _new_guest(self, manifest: Manifest) -> GvisorGuest:
        return GvisorGuest(GuestProcess(self.unused_bundle()), manifest)

    async def boot(self, kit: Kit, size: Size, timeout_s: float = BOOT_TIMEOUT_S) -> Guest:
        guest = self._new_guest(await to_thread.run_sync(self.manifest, kit.image, size))
        async with destroyed_on_failure(guest):
            await to_thread.run_sync(guest.bundle.create, guest.manifest)
            for disk, name in zip(_disks(kit), files.BOOT_FILES, strict=True):
                if converted := await self.converter.cached(disk):
                    target = guest.bundle / name
                    await to_thread.run_sync(link_or_import, converted, target, self.home.imports)
                else:
                    await self.converter.convert(disk, guest.bundle / name)
            await self._start(guest, ["run"], timeout_s)
        return guest

    async def restore(
        self,
        saved: Bundle,
        manifest: Manifest,
        *,
        birth: Bundle | None = None,
        consume: bool = False,
    ) -> Guest:
        guest = self._new_guest(manifest)
        async with destroyed_on_failure(guest):
            await to_thread.run_sync(_fill, guest, saved, birth, files.SAVED)
            guest.stale = guest.moved = True
            await self._start(guest, _RESTORE, SAVE_TIMEOUT_S)
            await guest.wait_for_files()
        return guest

    async def boot_from_disk(
        self, old: Bundle, manifest: Manifest, *, birth: Bundle | None, consume: bool
    ) -> Guest:
        guest = self._new_guest(manifest)
        async with destroyed_on_failure(guest):
            await to_thread.run_sync(_fill, guest, old, birth, files.SAVED_FILES)
            await self._start(guest, ["run", _WITH_FILES], SAVE_TIMEOUT_S)
            await guest.wait_for_files()
        guest.stale = guest.lost_memory = True
        return guest

    async def _start(self, guest: GvisorGuest, command: list[str], timeout_s: float) -> None:
        """Only the agent's answer shows that runsc has succeeded."""
        size = guest.manifest.size
        prepare = partial(self._prepare, guest, command)
        with guest.process.step("start", START_TIMEOUT_S):
            await guest.process.launch(
                self.launcher, size, prepare, guest.slot_kind, limits.overhead(size)
            )
        await guest.process.listen()
        await guest.wait_for_agent(timeout_s)

    def _prepare(self, guest: GvisorGuest, command: list[str], uid: int) -> Plan:
        bundle = guest.bundle
        bundle.path.chmod(0o711)
        for name in (files.WORK, STAGE):
            (bundle / name).mkdir(mode=0o700)
        os.chown(bundle / files.WORK, uid, -1)
        for name in (files.TO_AGENT, files.FROM_AGENT):
            os.mkfifo(bundle / name, 0o600)
        return jail.plan(bundle, guest.manifest.size, uid, self.runsc, command)


def _disks(kit: Kit) -> tuple[Path, ...]:
    return kit.runtime_disk, kit.agent_disk, kit.image_disk


def _fill(guest: Guest, saved: Bundle, birth: Bundle | None, names: tuple[str, ...]) -> None:
    guest.bundle.create_like(saved, guest.manifest)
    guest.bundle.link_from(saved, *names)
    if birth is not None:
        birth.link_as(guest.bundle.birth)
    # It may be woken to rescue its files from a full disk.
    require_room(saved.path, saved.bytes_to_wake(), spared_bytes=0)
