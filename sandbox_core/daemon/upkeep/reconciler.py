"""Compares what the store names with what is on the disk and what runs, and puts that right.

Everything of a guest's can be found from its bundle: its process, which holds its namespaces, and
its cgroups. So what is not in this home's bundles is never touched.
"""

import logging
import time
from dataclasses import dataclass

from anyio import to_thread

from sandbox_core.concurrency.tasks import Background, finish_in_thread
from sandbox_core.engines.bundle import remove_unused_imports
from sandbox_core.engines.engines import Engines
from sandbox_core.engines.guests import remove_bundle
from sandbox_core.home import Home
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.provisioning.pool import Pool
from sandbox_core.machines.registry import Registry
from sandbox_core.machines.state import FINISHED, Event, State
from sandbox_core.store import Store, tables

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reconciler:
    home: Home
    store: Store
    registry: Registry
    pool: Pool
    engines: Engines
    background: Background

    async def reconcile(self) -> None:
        """A guest that ends is noticed at once, by its machine. This is for what gives no sign."""
        await self.engines.get_ready()
        self.pool.replace_dead()
        named = await self.store.run(tables.named_bundles)
        named |= {guest.bundle.name for guest in self.pool.guests()}
        found = await to_thread.run_sync(lambda: {p.name for p in self.home.bundles.glob("*")})
        for bundle in map(self.engines.bundle, found):
            if bundle.name in named:
                bundle.claim()  # It may be on its way from one owner to another.
            elif not bundle.is_claimed and await to_thread.run_sync(bundle.path.is_dir):
                logger.info("Removing %s, which nothing accounts for", bundle.name)
                await remove_bundle(bundle)
        for machine in self.registry.machines():
            if machine.row.bundle not in found:
                self.background.start_soon(_check_files, machine)

    async def remove_leftovers(self) -> None:
        await self.store.run(tables.prune_requests, time.time())
        await finish_in_thread(remove_unused_imports, self.home.imports)


async def _check_files(machine: Machine) -> None:
    supervisor = machine.supervisor
    if machine.lifecycle.state not in FINISHED | {State.MIGRATING}:
        async with supervisor.locked():
            if not await to_thread.run_sync(supervisor.bundle.path.exists):
                await supervisor.end(Event.FAIL, "its files have been removed from the home")
