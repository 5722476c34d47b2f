"""The pool: restored guests that nobody has used. A used guest never comes back to it."""

import logging
import math
import time
from dataclasses import dataclass, field

import anyio

from sandbox_core.engines.guests import Guest, destroyed_on_failure
from sandbox_core.machines.provisioning.templates import Template, warm_up

logger = logging.getLogger(__name__)

MAX_POOLED_TEMPLATES = 4
IDLE_S = 30 * 60
# A refill would otherwise compete with the first command of the machine just taken.
_REFILL_DELAY_S = 0.3


@dataclass
class _Stock:
    template: Template
    taken_at: float
    guests: list[Guest] = field(default_factory=list)


class Pool:
    def __init__(self, size: int) -> None:
        self._size = size
        # Least lately used first.
        self._stocks: dict[str, _Stock] = {}
        self._changed = anyio.Event()

    def guests(self) -> list[Guest]:
        return [guest for stock in self._stocks.values() for guest in stock.guests]

    def take(self, template: Template) -> Guest | None:
        """The caller owns the guest, and must refresh it before use."""
        stock = self._stocks.get(template.key)
        return stock.guests.pop(0) if stock and stock.guests else None

    def restock(self, template: Template) -> None:
        """Have guests of this template ready from now on, until it goes unused."""
        stock = self._stocks.pop(template.key, None) or _Stock(template, 0)
        stock.template, stock.taken_at = template, time.monotonic()
        self._stocks[template.key] = stock
        self._changed.set()

    def replace_dead(self) -> None:
        if not all(guest.process.alive for guest in self.guests()):
            self._changed.set()

    def forget(self, tenant: str) -> None:
        for stock in self._stocks.values():
            if stock.template.tenant == tenant:
                stock.taken_at = -math.inf
        self._changed.set()

    async def run(self) -> None:
        """Keep the pool filled, and empty it when cancelled."""
        try:
            while True:
                with anyio.move_on_after(IDLE_S):
                    await self._changed.wait()
                self._changed = anyio.Event()
                await anyio.sleep(_REFILL_DELAY_S)
                for position, (key, stock) in enumerate(reversed(list(self._stocks.items()))):
                    idle_s = time.monotonic() - stock.taken_at
                    if position >= MAX_POOLED_TEMPLATES or idle_s >= IDLE_S:
                        await self._clear(key)
                    else:
                        await self._fill(stock)
        finally:
            for key in list(self._stocks):
                await self._clear(key)

    async def _fill(self, stock: _Stock) -> None:
        try:
            while dead := next((guest for guest in stock.guests if not guest.process.alive), None):
                stock.guests.remove(dead)
                await dead.destroy()
            while len(stock.guests) < self._size:
                guest = await stock.template.restore()
                async with destroyed_on_failure(guest):
                    await warm_up(guest, stock.template.setup)
                stock.guests.append(guest)
        except Exception as error:
            # The next create restores for itself, and reports the cause if it lasts.
            logger.warning("Could not fill the pool: %r", error)

    async def _clear(self, key: str) -> None:
        for guest in self._stocks.pop(key).guests:
            await guest.destroy()
