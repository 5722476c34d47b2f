"""Which VMM this host uses. A device that opens proves nothing, so a guest is really booted."""

import json
import logging
import os
import time
from contextlib import suppress
from dataclasses import dataclass

import anyio
from anyio import to_thread

from sandbox_core.concurrency.progress import Progress
from sandbox_core.config import Config
from sandbox_core.engines.bundle import BackendName, Bundle, Size
from sandbox_core.engines.errors import VmmError
from sandbox_core.engines.firecracker import FirecrackerBackend
from sandbox_core.engines.guests import GUEST_FAULTS, Guest, Guests, describe_fault, remove_bundles
from sandbox_core.engines.launcher import Launcher
from sandbox_core.engines.qemu import QemuBackend
from sandbox_core.engines.vmm import Backend
from sandbox_core.errors import FirecellError
from sandbox_core.guest.client import Command
from sandbox_core.home import Home
from sandbox_core.images.cache import Cache
from sandbox_core.images.kit import Kit
from sandbox_core.install.checks import kvm_obstacle
from sandbox_core.install.firecracker_release import Binaries, fetch_release, find_release
from sandbox_core.system.files import tracks_single_pages
from sandbox_core.system.locks import try_lock
from sandbox_core.system.process import host_boot

logger = logging.getLogger(__name__)

_TRIAL_SIZE = Size(vcpus=1, memory_mib=256, disk_gib=1)
_TRIAL_BOOT_TIMEOUT_S: dict[BackendName, float] = {"firecracker": 20, "qemu": 120}
_TRIAL_COMMAND_S = 30
_FAILURE_STANDS_S = 3600
_TRIAL_LOCK_WAIT_S = 600
_TRIAL_LOCK_POLL_S = 0.2


@dataclass(frozen=True)
class Choice:
    backend: BackendName
    reason: str


class Backends:
    def __init__(self, home: Home, cache: Cache, config: Config, launcher: Launcher) -> None:
        self._home = home
        self._cache = cache
        self._config = config
        self.launcher = launcher
        self._guests: dict[BackendName, Guests] = {}

    async def guests(self, name: BackendName) -> Guests:
        """Raises `not_ready` if that VMM is not installed."""
        if name not in self._guests:
            backend = await (QemuBackend.installed() if name == "qemu" else self._firecracker())
            self._guests[name] = Guests(self._home, backend, self.launcher)
        return self._guests[name]

    def bundle(self, name: str) -> Bundle:
        return Bundle(self._home.bundles / name)

    def unused_bundle(self) -> Bundle:
        return Bundle.unused(self._home.bundles)

    async def revive(
        self, saved: Bundle, birth: Bundle | None, *, share_disk: bool = False, may_boot: bool
    ) -> Guest:
        """As `Guests.revive`, on the backend that saved it: a boundary never changes unasked."""
        guests = await self.guests((await to_thread.run_sync(saved.manifest)).backend)
        try:
            return await guests.revive(saved, birth, share_disk=share_disk, may_boot=may_boot)
        except GUEST_FAULTS as error:
            raise could_not_start(error) from error

    async def boot_again(self, stopped: Bundle) -> Guest:
        """From the disk of a live bundle whose VMM has ended."""
        guests = await self.guests((await to_thread.run_sync(stopped.manifest)).backend)
        try:
            return await guests.boot_from_disk(stopped, stopped.birth, share_disk=True)
        except GUEST_FAULTS as error:
            raise could_not_start(error) from error

    async def _firecracker(self) -> Backend:
        directory = self._config.firecracker_directory
        binaries = Binaries.in_directory(directory) if directory else find_release(self._cache)
        if binaries is None:
            raise FirecellError("not_ready", "Firecracker is not installed. Run `firecell setup`.")
        diffs = self._config.diff_snapshots
        return await FirecrackerBackend.installed(
            binaries,
            allow_old=self._config.unsafe_allow_old_firecracker,
            diff_snapshots=diffs and await to_thread.run_sync(tracks_single_pages, self._home.path),
        )

    async def choose(self, kit: Kit, progress: Progress, *, afresh: bool = False) -> Choice:
        """Firecracker if it works here. Only `auto` ever falls back to emulation."""
        wanted = self._config.backend
        if wanted == "qemu":
            return Choice("qemu", "The backend is set to qemu.")
        obstacle = await to_thread.run_sync(kvm_obstacle)
        if obstacle is None:
            if self._config.firecracker_directory is None:
                await fetch_release(self._cache, progress)
            if wanted == "firecracker" and not afresh:
                await self.guests("firecracker")
                return Choice("firecracker", "The backend is set to firecracker.")
            failure = await self._kvm_failure(kit, progress, afresh)
            if failure is None:
                return Choice("firecracker", "KVM booted and restored a trial guest.")
            obstacle = f"A trial on KVM failed: {failure}."
        if wanted == "firecracker":
            raise FirecellError("not_ready", f"The backend is set to firecracker. {obstacle}")
        return Choice("qemu", obstacle)

    async def _kvm_failure(self, kit: Kit, progress: Progress, afresh: bool) -> str | None:
        """A success stands until the host reboots or Firecracker changes.

        A failure stands for an hour, and takes two tries: the host may only have been busy.
        """
        backend = (await self.guests("firecracker")).backend
        memo = anyio.Path(self._home.path / "kvm-trial.json")
        key = f"{await to_thread.run_sync(host_boot)} {backend.version}"
        if not afresh:
            with suppress(OSError, ValueError, LookupError, TypeError):
                failure, tried_at = json.loads(await memo.read_bytes())[key]
                if failure is None or time.time() - tried_at < _FAILURE_STANDS_S:
                    return None if failure is None else str(failure)
        failure = await self.trial("firecracker", kit, progress)
        failure = failure and await self.trial("firecracker", kit, progress)
        await memo.write_text(json.dumps({key: (failure, time.time())}), encoding="utf-8")
        return failure

    async def trial(self, name: BackendName, kit: Kit, progress: Progress) -> str | None:
        """Boot, save and restore a guest, and run a command. Returns what failed, if any."""
        backend = (await self.guests(name)).backend
        await progress(f"Trying a boot and a restore on {name} {backend.version}")
        # Apart from the daemon's bundles, since `setup` and `doctor` run beside a daemon.
        scratch = Home(self._home.path / "trial")
        await to_thread.run_sync(scratch.create)
        with anyio.fail_after(_TRIAL_LOCK_WAIT_S):
            while True:
                with try_lock(scratch.lock) as taken:
                    if taken:
                        return await _trial(scratch, Guests(scratch, backend, self.launcher), kit)
                await anyio.sleep(_TRIAL_LOCK_POLL_S)


def could_not_start(error: Exception) -> FirecellError:
    """The fault's own message can quote the guest, so it goes only to the log."""
    logger.warning("A saved state did not start: %s", describe_fault(error))
    return FirecellError(
        "machine_failed",
        "The saved machine could not be started. Nothing was changed. Try again, or run "
        "`firecell doctor`; the cause is in the daemon's log.",
    )


async def _trial(scratch: Home, guests: Guests, kit: Kit) -> str | None:
    guest: Guest | None = None
    try:
        guest = await guests.boot(kit, _TRIAL_SIZE, _TRIAL_BOOT_TIMEOUT_S[guests.backend.name])
        saved = guests.unused_bundle()
        await guest.save_for_good(saved)
        await guest.destroy()
        guest = await guests.restore(saved, guest.manifest)
        word = guest.new_name = os.urandom(4).hex()
        await guest.settle()
        report = await guest.agent.start("trial", Command("echo $HOSTNAME"), _TRIAL_COMMAND_S)
        if report.stdout.head != f"{word}\n".encode():
            raise VmmError("a restored guest did not run its command")
    except GUEST_FAULTS as error:
        return describe_fault(error)
    finally:
        if guest is not None:
            await guest.destroy()
        # Also whatever a trial that was killed left here.
        await remove_bundles(scratch, keep=lambda _: False)
    return None
