"""Where new machines come from: the pool, else a template, else a boot that makes the template."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import anyio

from policies.limits import Limits, Refusal
from sandbox_core.concurrency.progress import Progress
from sandbox_core.concurrency.tasks import all_of
from sandbox_core.engines.bundle import Bundle
from sandbox_core.engines.choosing import FALLBACK
from sandbox_core.engines.engine import Engine
from sandbox_core.engines.engines import Engines, could_not_start
from sandbox_core.engines.guests import GUEST_FAULTS, Guest, describe_fault, destroyed_on_failure
from sandbox_core.errors import FirecellError
from sandbox_core.images import base
from sandbox_core.machines.provisioning.pool import Pool
from sandbox_core.machines.provisioning.readiness import Readiness
from sandbox_core.machines.provisioning.templates import GuestSpec, Template, Templates

logger = logging.getLogger(__name__)

_TEMPLATE_FAULTS = (*GUEST_FAULTS, FileNotFoundError, PermissionError)


@dataclass(eq=False)
class Provisioner:
    _readiness: Readiness
    _templates: Templates
    _pool: Pool
    _engines: Engines

    def __post_init__(self) -> None:
        # More at once would only make each slower, and so nearer to its deadlines.
        self._restoring = anyio.CapacityLimiter(2 * (os.cpu_count() or 1))

    async def engine_for(
        self, tenant: str, image: str, limits: Limits, progress: Progress, *, persistent: bool
    ) -> tuple[Engine, list[str]]:
        """The host's engine or, with a note, the slow one for what that cannot honour."""
        host = await self._readiness.wait(tenant, base.NAME, progress)
        able = host.engine.capabilities
        if not limits.allows(able.boundary) and not (host.fallback and limits.allow_emulated):
            limits.check_boundary(able.boundary)
        if not limits.allows(able.boundary):
            reason = f"limits.allow_{able.boundary} is false"
        elif persistent and not able.keeps_disk:
            reason = f"on {host.engine.name} its files would not survive a crash"
        elif not able.runs_linux and await self._readiness.runs_systemd(tenant, image):
            reason = f"{host.engine.name} cannot run the systemd of its image"
        else:
            return host.engine, []
        engine = host.fallback or await self._engines.get(FALLBACK)
        try:
            limits.check_boundary(engine.capabilities.boundary)
        except Refusal as refusal:
            raise Refusal(f"This machine must be emulated, since {reason}. {refusal}") from None
        return engine, [f"This machine is emulated, and so much slower, since {reason}."]

    async def new_guest(self, spec: GuestSpec, hostname: str, progress: Progress) -> Guest:
        """A running guest with its own clock, randomness and identity. The caller owns it."""
        template = await self._template(spec, progress)
        try:
            return await self._guest_from(template, hostname)
        except _TEMPLATE_FAULTS as error:
            # A guest can crash by itself, and a template can be discarded by another call.
            logger.warning("A guest from a template failed: %s", describe_fault(error))
        template = await self._template(spec, progress)
        try:
            return await self._guest_from(template, hostname)
        except _TEMPLATE_FAULTS:
            # In case the template is at fault, the next call makes another.
            await self._templates.discard_if_current(template)
            raise

    async def _template(self, spec: GuestSpec, progress: Progress) -> Template:
        async def get() -> Template:
            ready = await self._readiness.wait(spec.tenant, spec.image, progress)
            return await self._templates.get(spec, ready, progress)

        try:
            return await get()
        except FileNotFoundError:
            # The cache has been cleared since.
            self._readiness.start(spec.image)
            return await get()

    async def _guest_from(self, template: Template, hostname: str) -> Guest:
        guest = None
        while guest is None and (pooled := self._pool.take(template)) is not None:
            try:
                guest = await _named(pooled, hostname)
            except GUEST_FAULTS as error:
                logger.warning("A pooled guest had failed: %r", error)
        if guest is None:
            async with self._restoring:
                guest = await _named(await template.restore(), hostname)
        self._pool.restock(template)
        return guest

    async def guests_from(
        self,
        saved: Bundle,
        names: Sequence[str],
        progress: Progress,
        *,
        may_boot: bool = False,
        allow_root: bool | None = None,
    ) -> dict[str, Guest]:
        """For each name a guest as `new_guest` gives, from a fork's or a snapshot's state; or none.

        `allow_root` is for a state that may have been saved under another policy.
        """
        guests: dict[str, Guest] = {}
        limiter = anyio.CapacityLimiter(os.cpu_count() or 1)

        async def attempt(name: str) -> Guest:
            guest = await self._engines.revive(saved, saved, may_boot=may_boot)
            try:
                return await _named(guest, name, allow_root)
            except GUEST_FAULTS as error:
                raise could_not_start(error) from error

        async def start(name: str) -> None:
            async with limiter:
                try:
                    guests[name] = await attempt(name)
                except FirecellError as error:
                    if error.code != "machine_failed":
                        raise
                    # The state is unchanged, and the guest that failed never had a network.
                    guests[name] = await attempt(name)
            if len(names) > 1:
                await progress(f"Started {name}")

        try:
            await all_of(*(partial(start, name) for name in names))
        except BaseException:
            for guest in guests.values():
                await guest.destroy()
            raise
        return {name: guests[name] for name in names}

    async def forget(self, tenant: str) -> None:
        self._pool.forget(tenant)
        await self._templates.forget(tenant)


async def _named(guest: Guest, hostname: str, allow_root: bool | None = None) -> Guest:
    async with destroyed_on_failure(guest):
        guest.new_name = hostname
        await guest.settle(allow_root=allow_root)
    return guest
