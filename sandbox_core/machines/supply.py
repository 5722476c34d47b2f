"""Where new machines come from: the pool, else a template, else a boot that makes the template."""

import logging
import os
from typing import NamedTuple

import anyio

from sandbox_core.guest.client import GuestSetup
from sandbox_core.images import base
from sandbox_core.machines.guests import GUEST_FAULTS, Guest, describe_fault
from sandbox_core.machines.pool import Pool
from sandbox_core.machines.readiness import Readiness
from sandbox_core.machines.templates import Template, Templates
from sandbox_core.progress import Progress
from sandbox_core.vmm.bundle import Size
from sandbox_core.vmm.vmm import Boundary

logger = logging.getLogger(__name__)

_TEMPLATE_FAULTS = (*GUEST_FAULTS, FileNotFoundError, PermissionError)


class Order(NamedTuple):
    tenant: str
    image: str
    size: Size
    setup: GuestSetup


class Supply:
    def __init__(self, readiness: Readiness, templates: Templates, pool: Pool) -> None:
        self.readiness = readiness
        self.templates = templates
        self.pool = pool
        # More at once would only make each slower, and so nearer to its deadlines.
        self._restoring = anyio.CapacityLimiter(2 * (os.cpu_count() or 1))

    async def boundary(self, tenant: str, progress: Progress) -> Boundary:
        return (await self.readiness.wait(tenant, base.NAME, progress)).guests.backend.boundary

    async def new_guest(self, order: Order, hostname: str, progress: Progress) -> Guest:
        """A running guest with its own clock, randomness and identity. The caller owns it."""
        template = await self._template(order, progress)
        try:
            return await self._guest_from(template, hostname)
        except _TEMPLATE_FAULTS as error:
            # A guest can crash by itself, and a template can be discarded by another call.
            logger.warning("A guest from a template failed: %s", describe_fault(error))
        template = await self._template(order, progress)
        try:
            return await self._guest_from(template, hostname)
        except _TEMPLATE_FAULTS:
            # In case the template is at fault, the next call makes another.
            await self.templates.discard_if_current(template)
            raise

    async def _template(self, order: Order, progress: Progress) -> Template:
        async def get() -> Template:
            ready = await self.readiness.wait(order.tenant, order.image, progress)
            return await self.templates.get(order.tenant, ready, order.size, order.setup, progress)

        try:
            return await get()
        except FileNotFoundError:
            # The cache has been cleared since.
            self.readiness.start(order.image)
            return await get()

    async def _guest_from(self, template: Template, hostname: str) -> Guest:
        guest = None
        while guest is None and (pooled := self.pool.take(template)) is not None:
            try:
                guest = await _named(pooled, hostname)
            except GUEST_FAULTS as error:
                logger.warning("A pooled guest had failed: %r", error)
        if guest is None:
            async with self._restoring:
                guest = await _named(await template.restore(), hostname)
        self.pool.restock(template)
        return guest


async def _named(guest: Guest, hostname: str) -> Guest:
    try:
        guest.new_name = hostname
        await guest.settle()
    except BaseException:
        await guest.destroy()
        raise
    return guest
