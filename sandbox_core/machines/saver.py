"""Saving one machine and taking it back. Whatever fails here, the machine runs on as it was."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import anyio
from anyio import to_thread

from sandbox_core.engines.bundle import Bundle
from sandbox_core.engines.engines import Engines
from sandbox_core.engines.guests import Guest, remove_bundle
from sandbox_core.errors import FirecellError, not_ready
from sandbox_core.guest.channel import UnresponsiveError
from sandbox_core.machines.host_disk import HostDisk
from sandbox_core.machines.lifecycle import Lifecycle, Transaction
from sandbox_core.machines.state import Event, State
from sandbox_core.machines.supervisor import Supervisor
from sandbox_core.system.files import sync_directory

NETWORK_NOTE = "What went out over the network cannot be undone."


@dataclass(eq=False)
class Saver:
    """A method that says "locked" must be called within `Supervisor.locked`."""

    _life: Lifecycle
    _supervisor: Supervisor
    _engines: Engines
    _disk: HostDisk

    async def require_installed_engine(self) -> None:
        """For a saved state that is of no use without its memory."""
        manifest = self._supervisor.manifest
        if (await self._engines.get(manifest.backend)).version != manifest.vmm_version:
            raise not_ready(
                f"Machine `{self._life.row.name}` runs on an earlier release of its engine. Call "
                "suspend_machine with `hibernate`, then call again."
            )

    async def save(self, *, durable: bool, can_boot: bool = False) -> tuple[Bundle, list[str]]:
        """Locked. Save the machine and let it run on. Returns a bundle, and the jobs in it.

        The caller owns the bundle, whose name is a mark in the guest's journal of changes. A
        `durable` state survives a power cut, and like one that `can_boot` has a disk that is whole
        without its memory.
        """
        guest = await self._supervisor.awake_guest()
        await self._disk.measure()
        self._disk.check()
        async with self._new_bundle(guest) as target:
            await guest.begin_save(target, final=False)
            marks = self._supervisor.marks()
            jobs = await guest.freeze(target.name, marks, sync=durable or can_boot)
            await guest.capture(target, final=False)
            await self._supervisor.awake_guest()
            await guest.complete_save(target)
            if durable:
                await to_thread.run_sync(sync_directory, target.path)
        return target, jobs

    @asynccontextmanager
    async def _new_bundle(self, guest: Guest) -> AsyncIterator[Bundle]:
        """A bundle to save into. If the block fails it is removed, and then the guest runs on."""
        target = self._engines.unused_bundle()
        try:
            yield target
        except BaseException as error:
            with anyio.CancelScope(shield=True):
                if self._supervisor.bundle != target:
                    await remove_bundle(target)  # First, in case it has filled the disk.
                await self._supervisor.recover(guest, error)
            raise

    async def hibernate(self) -> None:
        """Locked."""
        life, supervisor = self._life, self._supervisor
        if life.state in (State.HIBERNATED, State.STOPPED):
            return
        await supervisor.release_if_there_is_room()
        guest, was_paused = supervisor.guest, life.state is State.PAUSED
        if guest is None or not life.can(Event.HIBERNATE):
            raise life.error()
        marks = supervisor.marks()
        with anyio.CancelScope(shield=True):
            try:
                async with self._new_bundle(guest) as target:
                    await guest.begin_save(target, final=True)
                    await to_thread.run_sync(guest.bundle.birth.link_as, target.birth)
                    # One whose agent hangs can still be saved, and may be worth it.
                    with suppress(UnresponsiveError):
                        if life.state is not State.UNRESPONSIVE:
                            await supervisor.awake_guest(to_suspend=True)
                            if was_paused:  # It must run to sync its disk. Its processes need not.
                                await guest.freeze(target.name, marks, sync=False)
                            await guest.freeze(target.name, marks, sync=True)
                    await guest.capture(target, final=True)
                    await guest.complete_save(target)
                    await to_thread.run_sync(target.sync)
                    await supervisor.move_to(target, None)
            except Exception:
                with suppress(FirecellError):
                    if life.row.pause_rank:  # Or a guest could end the pause by failing the save.
                        await supervisor.pause_until_resumed(life.row.pause_rank)
                    elif was_paused:
                        await supervisor.pause()
                raise

    async def go_back(self, saved: Bundle, also: Transaction, *, consume: bool = False) -> None:
        """Locked. Replace the machine's guest by one from `saved`. `also` is committed with that.

        With `consume`, the state's disk is taken over instead of copied, and it must not be used
        again.
        """
        self._life.check_not_paused()
        with self._supervisor.room_to_wake():
            guest = await self._engines.revive(
                saved, self._supervisor.bundle.birth, consume=consume, may_boot=True
            )
            self._life.begin_generation()
            await self._supervisor.move_to(guest.bundle, guest, also)

    async def save_for_rollback(self) -> str:
        """Returns the name of a bundle, which the caller must `discard`."""
        async with self._supervisor.locked():
            await self.require_installed_engine()
            saved, _ = await self.save(durable=self._life.is_persistent, can_boot=True)
        return saved.name

    async def roll_back(self, name: str, also: Transaction) -> bool:
        """False if that bundle has been removed, so that there is nothing to go back to."""
        saved = self._engines.bundle(name)
        async with self._supervisor.locked():
            if not await to_thread.run_sync(saved.path.exists):
                return False
            await self.go_back(saved, also, consume=True)
        return True

    async def discard(self, name: str) -> None:
        await remove_bundle(self._engines.bundle(name))
