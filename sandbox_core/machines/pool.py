"""The pool: restored guests that nobody has used. A used guest never comes back to it."""

import logging
import math
import time
from dataclasses import dataclass, field

import anyio

from sandbox_core.machines.guests import Guest
from sandbox_core.machines.templates import Template, warm_up

logger = logging.getLogger(__name__)

MAX_POOLED_TEMPLATES = 4
IDLE_S = 30 * 60
# A refill would otherwise compete with the first command of the machine just taken.
_REFILL_DELAY_S = 0.3


@dataclass
class _Shelf:
    template: Template
    taken_at: float
    guests: list[Guest] = field(default_factory=list)


class Pool:
    def __init__(self, size: int) -> None:
        self._size = size
        # Least lately used first.
        self._shelves: dict[str, _Shelf] = {}
        self._changed = anyio.Event()

    def __len__(self) -> int:
        return sum(len(shelf.guests) for shelf in self._shelves.values())

    def bundles(self) -> set[str]:
        return {guest.bundle.name for shelf in self._shelves.values() for guest in shelf.guests}

    def take(self, template: Template) -> Guest | None:
        """The caller owns the guest, and must refresh it before use."""
        shelf = self._shelves.get(template.key)
        return shelf.guests.pop(0) if shelf and shelf.guests else None

    def restock(self, template: Template) -> None:
        """Have guests of this template ready from now on, until it goes unused."""
        shelf = self._shelves.pop(template.key, None) or _Shelf(template, 0)
        shelf.template, shelf.taken_at = template, time.monotonic()
        self._shelves[template.key] = shelf
        self._changed.set()

    def replace_dead(self) -> None:
        if any(not guest.vmm.alive for shelf in self._shelves.values() for guest in shelf.guests):
            self._changed.set()

    def forget(self, tenant: str) -> None:
        for shelf in self._shelves.values():
            if shelf.template.tenant == tenant:
                shelf.taken_at = -math.inf
        self._changed.set()

    async def run(self) -> None:
        """Keep the pool filled, and empty it when cancelled."""
        try:
            while True:
                with anyio.move_on_after(IDLE_S):
                    await self._changed.wait()
                self._changed = anyio.Event()
                await anyio.sleep(_REFILL_DELAY_S)
                for position, (key, shelf) in enumerate(reversed(list(self._shelves.items()))):
                    idle_s = time.monotonic() - shelf.taken_at
                    if position >= MAX_POOLED_TEMPLATES or idle_s >= IDLE_S:
                        await self._clear(key)
                    else:
                        await self._fill(shelf)
        finally:
            for key in list(self._shelves):
                await self._clear(key)

    async def _fill(self, shelf: _Shelf) -> None:
        try:
            while dead := next((guest for guest in shelf.guests if not guest.vmm.alive), None):
                shelf.guests.remove(dead)
                await dead.destroy()
            while len(shelf.guests) < self._size:
                guest = await shelf.template.restore()
                try:
                    await warm_up(guest, shelf.template.setup)
                except BaseException:
                    await guest.destroy()
                    raise
                shelf.guests.append(guest)
        except Exception as error:
            # The next create restores for itself, and reports the cause if it lasts.
            logger.warning("Could not fill the pool: %r", error)

    async def _clear(self, key: str) -> None:
        for guest in self._shelves.pop(key).guests:
            await guest.destroy()
