"""Compares what the store names with what is on the disk and what runs, and puts that right.

Everything of a guest's can be found from its bundle: its VMM, which holds its namespaces, and its
cgroups. So what is not in this home's bundles is never touched.
"""

import logging

from anyio import to_thread

from sandbox_core.machines.guests import remove_bundle
from sandbox_core.machines.machine import Machine
from sandbox_core.operations import Daemon
from sandbox_core.store import tables
from sandbox_core.vmm.bundle import Bundle

logger = logging.getLogger(__name__)


async def reconcile(daemon: Daemon) -> None:
    """A VMM that ends is noticed at once, by its machine. This is for what gives no sign."""
    services = daemon.services
    await services.backends.launcher.start()
    daemon.supply.pool.replace_dead()
    named = await services.store.run(tables.named_bundles) | daemon.supply.pool.bundles()
    found = await to_thread.run_sync(lambda: {p.name for p in services.home.bundles.glob("*")})
    for name in found:
        bundle = services.bundle(name)
        if name in named:
            bundle.claim()  # It may be on its way from one owner to another.
        elif not bundle.is_claimed:
            await _remove_stray(bundle)
    for entry in daemon.registry.entries():
        if entry.machine.row.bundle not in found and not entry.machine.finished:
            services.start_soon(_check_files, entry.machine)


async def _remove_stray(bundle: Bundle) -> None:
    if await to_thread.run_sync(bundle.path.is_dir):
        logger.info("Removing %s, which nothing accounts for", bundle.name)
        await remove_bundle(bundle)


async def _check_files(machine: Machine) -> None:
    if not machine.destroyed:
        async with machine.locked():
            if not await to_thread.run_sync(machine.bundle.path.exists):
                await machine.fail("its files have been removed from the home")
