"""Saving a machine, suspending it and taking it back. The caller holds `Machine.locked`.

Whatever fails here, the machine runs on as it was.
"""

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
    services: Services, machine: Machine, keep_marks: Sequence[str], *, durable: bool
) -> Saved:
    """Save the machine and let it run on. The caller owns the bundle.

    A `durable` state survives a power cut, and its disk is whole without its memory.
    """
    guest = await machine.awake_guest()
    target = Bundle.unused(services.home.bundles)
    try:
        async with _running_on(machine, guest):
            await guest.begin_save(target)
            jobs = await guest.freeze(
                target.name, [machine.row.birth_mark, *keep_marks], sync=durable
            )
            await guest.finish_save(target, share_disk=False)
        if durable:
            await to_thread.run_sync(sync_directory, target.path)
    except BaseException:
        await remove_bundle(target)
        raise
    return Saved(target, jobs)


@asynccontextmanager
async def _running_on(machine: Machine, guest: Guest) -> AsyncIterator[None]:
    """Whatever happens in the block, the guest then runs, unless the machine has left it."""
    try:
        yield
    except GUEST_FAULTS as error:
        await machine.on_fault(guest, error)
        raise machine.error() from None
    finally:
        if guest is machine.guest:
            # Should this fail too, the next use of the machine tries again.
            with anyio.CancelScope(shield=True), suppress(FirecellError):
                await machine.awake_guest()


async def pause(machine: Machine) -> None:
    if machine.row.state not in ("paused", "hibernated"):
        guest = await machine.awake_guest()
        with anyio.CancelScope(shield=True):
            try:
                await guest.pause()
                await machine.commit(state="paused")
            except BaseException:
                async with _running_on(machine, guest):
                    raise


async def hibernate(services: Services, machine: Machine, keep_marks: Sequence[str]) -> None:
    if machine.row.state == "hibernated":
        return
    # One whose agent hangs can still be saved, and may be worth it.
    guest = machine.guest if machine.unresponsive and machine.guest else await machine.awake_guest()
    target = Bundle.unused(services.home.bundles)
    with anyio.CancelScope(shield=True):
        try:
            async with _running_on(machine, guest):
                await guest.begin_save(target)
                await to_thread.run_sync(guest.bundle.birth.link_as, target.birth)
                if not machine.unresponsive:
                    with suppress(UnresponsiveError):
                        await guest.freeze(
                            target.name, [machine.row.birth_mark, *keep_marks], sync=True
                        )
                await guest.finish_save(target, share_disk=True)
                for bundle in (target.birth, target):
                    await to_thread.run_sync(sync_directory, bundle.path)
                await machine.move_to(target, None)
        except BaseException:
            if machine.bundle != target:
                await remove_bundle(target)
            raise


async def go_back(
    services: Services,
    machine: Machine,
    saved: Bundle,
    *,
    consume: bool = False,
    also: Callable[[Connection], None] | None = None,
) -> None:
    """Replace the machine's guest by one from `saved`. The machine can be in any state.

    With `consume`, the state's disk is taken over instead of copied, and it must not be used again.
    `also` goes into the same transaction as the change.
    """
    guest = await services.revive(
        saved, machine.bundle.birth, share_disk=consume, may_boot=not consume
    )
    await machine.move_to(guest.bundle, guest, also)
