"""A host's engines, and taking a guest back to the one that it ran on."""

import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager

from anyio import to_thread

from sandbox_core.concurrency.tasks import finish_in_thread
from sandbox_core.config import Config
from sandbox_core.engines import cgroups
from sandbox_core.engines.bundle import Bundle, Manifest
from sandbox_core.engines.catalog import EngineName
from sandbox_core.engines.engine import Engine
from sandbox_core.engines.errors import EngineError
from sandbox_core.engines.guests import GUEST_FAULTS, Guest, describe_fault, destroyed_on_failure
from sandbox_core.engines.gvisor.engine import Gvisor
from sandbox_core.engines.gvisor.guest import GvisorGuest
from sandbox_core.engines.launcher import Launcher
from sandbox_core.engines.process import GuestProcess
from sandbox_core.engines.vmm.firecracker import Firecracker, FirecrackerGuest
from sandbox_core.engines.vmm.qemu import Qemu, QemuGuest
from sandbox_core.errors import FirecellError, machine_failed
from sandbox_core.home import Home
from sandbox_core.images.cache import Cache

logger = logging.getLogger(__name__)

# One failure may be the host's, and giving up costs a machine its processes.
_RESTORE_TRIES = 2
_KINDS: dict[EngineName, type[Firecracker | Gvisor | Qemu]] = {
    "firecracker": Firecracker,
    "gvisor": Gvisor,
    "qemu": Qemu,
}
_GUESTS: dict[EngineName, type[Guest]] = {
    "firecracker": FirecrackerGuest,
    "gvisor": GvisorGuest,
    "qemu": QemuGuest,
}


class Engines:
    """A guest only ever goes back to the engine that saved it: a boundary never changes unasked."""

    def __init__(self, home: Home, cache: Cache, config: Config, launcher: Launcher) -> None:
        self.cache = cache
        self.config = config
        self._home = home
        self._launcher = launcher
        self._found: dict[EngineName, Engine] = {}

    async def get(self, name: EngineName) -> Engine:
        """Raises `not_ready` if it is not installed."""
        if name not in self._found:
            kind = _KINDS[name]
            found = await kind.installed(self._home, self._launcher, self.cache, self.config)
            self._found[name] = found
        return self._found[name]

    def bundle(self, name: str) -> Bundle:
        return Bundle(self._home.bundles / name)

    def unused_bundle(self) -> Bundle:
        return Bundle.unused(self._home.bundles)

    async def get_ready(self) -> None:
        """Have what starts guests running, again if it has been killed, so that none need wait."""
        await self._launcher.start()

    async def call_warden(self) -> None:
        """Before closing, if guests are to go on with no daemon."""
        await self._launcher.leave()

    async def adopt(self, bundle: Bundle, manifest: Manifest) -> Guest | None:
        """The guest that an earlier daemon left running in `bundle`, if there is one."""
        process = await finish_in_thread(GuestProcess.find, bundle)
        if not process.alive:
            await process.kill()  # For its cgroups.
            return None
        guest = _GUESTS[manifest.backend](process, manifest)
        guest.paused = guest.stale = True  # That daemon may have died during a save.
        try:
            await process.adopt(self._launcher, guest.slot_kind)
        except EngineError as error:
            logger.warning("%s has no network until it is next restored: %s", bundle.name, error)
        return guest

    async def revive(
        self, saved: Bundle, birth: Bundle | None, *, consume: bool = False, may_boot: bool
    ) -> Guest:
        """As `Engine.restore`, for a state that may be from before an upgrade or a new processor.

        If its memory cannot be loaded and `may_boot` is set, it boots from a copy of its disk.
        """
        async with self._starting_from(saved) as (engine, was, now):
            if not may_boot:
                return await engine.restore(saved, now, birth=birth, consume=consume)
            for _ in range(_RESTORE_TRIES if was.can_run_on(now) else 0):
                try:
                    if was.is_sure_to_load_on(now):
                        guest = await engine.restore(saved, now, birth=birth, consume=consume)
                        guest.disk_is_whole = True
                        return guest
                    return await _if_it_answers(await engine.restore(saved, now, birth=birth))
                except GUEST_FAULTS as error:
                    logger.warning("Could not restore %s: %s", saved.name, describe_fault(error))
            return await engine.boot_from_disk(saved, now, birth=birth, consume=False)

    async def boot_again(self, stopped: Bundle) -> Guest:
        """From the disk of a live bundle whose process has ended."""
        async with self._starting_from(stopped) as (engine, _, now):
            return await engine.boot_from_disk(stopped, now, birth=stopped.birth, consume=True)

    @asynccontextmanager
    async def _starting_from(self, old: Bundle) -> AsyncIterator[tuple[Engine, Manifest, Manifest]]:
        """Its engine, its manifest, and the one that a guest from it gets on this host today."""
        was = await to_thread.run_sync(old.manifest)
        engine = await self.get(was.backend)
        try:
            yield engine, was, await to_thread.run_sync(engine.manifest, was.image, was.size)
        except GUEST_FAULTS as error:
            raise could_not_start(error) from error


@asynccontextmanager
async def open_engines(
    home: Home, cache: Cache, config: Config, *, warden: Sequence[str] = ()
) -> AsyncIterator[Engines]:
    """A daemon names a `warden`, the command that looks after its guests once it has gone.

    Only a daemon's guests are put in cgroups.
    """
    limits = cgroups.Cgroups()
    if warden:
        limits = await to_thread.run_sync(cgroups.find, home.path, config.disk_mib_per_s)
        logger.info("Limits on guests: %s", ", ".join(limits.controllers) or "none; see `doctor`")
    async with aclosing(Launcher(limits, warden)) as launcher:
        yield Engines(home, cache, config, launcher)


async def _if_it_answers(guest: Guest) -> Guest:
    async with destroyed_on_failure(guest):
        await guest.resume()
        await guest.agent.ping()
    return guest


def could_not_start(error: Exception) -> FirecellError:
    """The fault's own message can quote the guest, so it goes only to the log."""
    logger.warning("A saved state did not start: %s", describe_fault(error))
    return machine_failed(
        "The saved machine could not be started. Nothing was changed. Try again, or run "
        "`firecell doctor`; the cause is in the daemon's log."
    )
