"""Saving a machine, suspending it and taking it back. The caller holds `Machine.locked`.

Whatever fails here, the machine runs on as it was.
"""

import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from sqlite3 import Connection

import anyio
from anyio import to_thread

from sandbox_core.errors import FirecellError
from sandbox_core.guest.channel import UnresponsiveError
from sandbox_core.machines.guests import GUEST_FAULTS, Guest, remove_bundle
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.services import Services
from sandbox_core.store import tables
from sandbox_core.system.files import sync_directory
from sandbox_core.vmm.bundle import Bundle

NETWORK_NOTE = "What went out over the network cannot be undone."


@dataclass(frozen=True)
class Saved:
    """Its journal of changes has a mark with the name of its bundle."""

    bundle: Bundle
    jobs: list[str]


async def require_installed_vmm(services: Services, machine: Machine) -> None:
    """For a saved state that is of no use without its memory."""
    installed = (await services.backends.guests(machine.manifest.backend)).backend
    if installed.version != machine.manifest.vmm_version:
        raise FirecellError(
            "not_ready",
            f"Machine `{machine.name}` runs on an earlier release of its VMM. Call suspend_machine "
            "with `hibernate`, then call again.",
        )


async def save(
    services: Services,
    machine: Machine,
    keep_marks: Sequence[str],
    *,
    durable: bool,
    can_boot: bool = False,
) -> Saved:
    """Save the machine and let it run on. The caller owns the bundle.

    A `durable` state survives a power cut, and like one that `can_boot` has a disk that is whole
    without its memory.
    """
    guest = await machine.awake_guest()
    await services.capacity.disk.measure()
    services.capacity.disk.check()
    async with _new_bundle(services, machine, guest) as target:
        await guest.begin_save(target, services.spare_memory.copy)
        marks = [machine.row.birth_mark, *keep_marks]
        jobs = await guest.freeze(target.name, marks, sync=durable or can_boot)
        await guest.capture(target, share_disk=False)
        await machine.awake_guest()
        await guest.complete_save(target)
        if durable:
            await to_thread.run_sync(sync_directory, target.path)
    services.spare_memory.prepare_for(guest.bundle)
    return Saved(target, jobs)


@asynccontextmanager
async def _new_bundle(services: Services, machine: Machine, guest: Guest) -> AsyncIterator[Bundle]:
    """A bundle to save into. If the block fails it is removed, and then the guest runs on."""
    target = Bundle.unused(services.home.bundles)
    try:
        yield target
    except BaseException as error:
        with anyio.CancelScope(shield=True):
            if machine.bundle != target:
                await remove_bundle(target)  # First, in case it has filled the disk.
            await _run_on(machine, guest, error)
        raise


async def _run_on(machine: Machine, guest: Guest, error: BaseException) -> None:
    """After a failure. If it was the guest's or the VMM's, raises what the caller should hear."""
    if isinstance(error, GUEST_FAULTS):
        await machine.on_fault(guest, error)
    if guest is machine.guest and not machine.suspended:
        with suppress(FirecellError):  # The next use of the machine tries again.
            await machine.awake_guest()
    if isinstance(error, GUEST_FAULTS):
        if machine.finished or machine.unresponsive or machine.is_held:
            raise machine.error() from None
        raise FirecellError(
            "machine_failed",
            f"That failed, and `{machine.name}` runs on as before. Try again; the cause is in "
            "the daemon's log.",
        ) from None


async def pause(machine: Machine) -> None:
    if machine.is_held:  # So that it does not run on when there is room.
        await machine.hold()
        await machine.commit(state="paused")
    elif not machine.suspended:
        guest = await machine.awake_guest()
        with anyio.CancelScope(shield=True):
            try:
                await guest.agent.hold_timeouts()
                await guest.pause()
                await machine.commit(state="paused")
            except Exception as error:
                guest.stale = True  # Which lets its timeouts run again.
                await _run_on(machine, guest, error)
                raise


async def hibernate(services: Services, machine: Machine, keep_marks: Sequence[str]) -> None:
    if machine.row.state in ("hibernated", "stopped"):
        return
    await machine.end_hold_if_there_is_room()
    guest, was_paused = machine.guest, machine.row.state == "paused"
    if guest is None or machine.is_held:
        raise machine.error()
    marks = [machine.row.birth_mark, *keep_marks]
    with anyio.CancelScope(shield=True):
        try:
            async with _new_bundle(services, machine, guest) as target:
                await guest.begin_save(target)
                await to_thread.run_sync(guest.bundle.birth.link_as, target.birth)
                # One whose agent hangs can still be saved, and may be worth it.
                with suppress(UnresponsiveError):
                    if not machine.unresponsive:
                        await machine.awake_guest()
                        if was_paused:  # It must run to sync its disk. Its processes need not.
                            await guest.freeze(target.name, marks, sync=False)
                        await guest.freeze(target.name, marks, sync=True)
                await guest.capture(target, share_disk=True)
                await guest.complete_save(target)
                await to_thread.run_sync(target.sync)
                await machine.move_to(target, None)
        except Exception:
            if was_paused:
                with suppress(FirecellError):
                    await pause(machine)
            raise


async def go_back(
    services: Services,
    machine: Machine,
    saved: Bundle,
    *,
    consume: bool = False,
    also: Callable[[Connection], None],
) -> None:
    """Replace the machine's guest by one from `saved`. The machine can be in any state.

    With `consume`, the state's disk is taken over instead of copied, and it must not be used again.
    `also` goes into the same transaction as the change.
    """

    def with_the_move(db: Connection) -> None:
        tables.interrupt_jobs(db, machine.row.id)
        also(db)

    with machine.room_to_wake():
        guest = await services.revive(
            saved, machine.bundle.birth, share_disk=consume, may_boot=True
        )
        machine.generation = secrets.token_hex(8)
        await machine.move_to(guest.bundle, guest, with_the_move)
    if consume:  # One rollback is mostly followed by another.
        services.spare_memory.prepare_for(guest.bundle)
