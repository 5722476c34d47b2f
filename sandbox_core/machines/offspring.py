"""New machines from a saved state: the children of a fork, or one from a snapshot."""

import os
from collections.abc import Sequence

import anyio

from sandbox_core.errors import FirecellError
from sandbox_core.machines.guests import GUEST_FAULTS, Guest
from sandbox_core.machines.services import Services
from sandbox_core.progress import Progress
from sandbox_core.vmm.bundle import Bundle


async def start_guests(
    services: Services,
    saved: Bundle,
    names: Sequence[str],
    progress: Progress,
    *,
    may_boot: bool,
    allow_root: bool | None = None,
) -> dict[str, Guest]:
    """A running guest for each name, with its own clock, randomness and identity; or none.

    `allow_root` is for a state that may have been saved under another policy.
    """
    guests: dict[str, Guest] = {}
    failures: list[Exception] = []
    # More at once would only make each slower, and so nearer to its deadlines.
    limiter = anyio.CapacityLimiter(os.cpu_count() or 1)

    async def start(name: str) -> None:
        try:
            async with limiter:
                try:
                    guests[name] = await _start(services, saved, name, may_boot, allow_root)
                except FirecellError as error:
                    if error.code != "machine_failed":
                        raise
                    # The state is unchanged, and the guest that failed never had a network.
                    guests[name] = await _start(services, saved, name, may_boot, allow_root)
            if len(names) > 1:
                await progress(f"Started {name}")
        except Exception as error:
            failures.append(error)
            tasks.cancel_scope.cancel()

    try:
        async with anyio.create_task_group() as tasks:
            for name in names:
                tasks.start_soon(start, name)
        if failures:
            raise failures[0]
    except BaseException:
        for guest in guests.values():
            await guest.destroy()
        raise
    return {name: guests[name] for name in names}


async def _start(
    services: Services, saved: Bundle, name: str, may_boot: bool, allow_root: bool | None
) -> Guest:
    guest = await services.revive(saved, saved, may_boot=may_boot)
    try:
        guest.new_name = name
        await guest.settle(allow_root=allow_root)
    except BaseException as error:
        await guest.destroy()
        if isinstance(error, GUEST_FAULTS):
            raise services.could_not_start(error) from error
        raise
    return guest
