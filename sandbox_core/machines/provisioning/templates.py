"""Templates: guests that were booted once and saved, for machines to be restored from.

Machines from one template share its pages until they write to them. Shared pages are a side
channel, so each tenant has templates of its own.
"""

import hashlib
import logging
import os
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import anyio
from anyio import to_thread

from sandbox_core.concurrency.keyed_lock import KeyedLock
from sandbox_core.concurrency.progress import Progress
from sandbox_core.concurrency.tasks import Background
from sandbox_core.engines.bundle import Bundle, Manifest, Size
from sandbox_core.engines.engine import Engine
from sandbox_core.engines.errors import EngineError
from sandbox_core.engines.guests import Guest, remove_bundle
from sandbox_core.errors import not_ready
from sandbox_core.guest.client import Command, GuestSetup
from sandbox_core.home import Home
from sandbox_core.machines.provisioning.readiness import Ready
from sandbox_core.machines.provisioning.shared_work import SharedWork
from sandbox_core.store import Store, tables
from sandbox_core.system.process import host_boot

logger = logging.getLogger(__name__)

MAX_TEMPLATES_PER_TENANT = 8
UNUSED_FOR_S = 7 * 24 * 3600
# One used this lately may be in the middle of a restore.
_IN_USE_FOR_S = 120
_WARM_UP_WAIT_S = 60
_BOOTING = "Booting the first machine of this image and size; later ones start at once"
# In the journal of changes, so that setting a guest up is not counted as a change to it.
TEMPLATE_MARK = "template"


class GuestSpec(NamedTuple):
    tenant: str
    image: str
    size: Size
    setup: GuestSetup
    # None for the one that this host uses wherever it can.
    engine: Engine | None = None


@dataclass
class Template:
    key: str
    tenant: str
    bundle: Bundle
    manifest: Manifest
    engine: Engine
    used_at: float = 0
    setup: GuestSetup | None = None

    async def restore(self) -> Guest:
        guest = await self.engine.restore(self.bundle, self.manifest, birth=self.bundle)
        guest.moved = False  # It never had a connection, and looking for one takes time.
        return guest


async def warm_up(guest: Guest, setup: GuestSetup | None = None, command: str = "true") -> None:
    """Take the path of a command once, so that the first real one finds all of it in memory."""
    guest.new_name = "unnamed"
    await guest.settle()
    # A name that no real job has, and that a guest from a template has forgotten.
    job = f"warm-up-{guest.bundle.name}"
    report = await guest.agent.start(job, Command(command, setup=setup), _WARM_UP_WAIT_S)
    if report.end is None or report.end.exit_code != 0:
        raise EngineError(f"the guest cannot run `{command}`")


class Templates:
    def __init__(self, home: Home, store: Store, background: Background) -> None:
        self._home = home
        self._store = store
        self._rows: dict[str, tables.TemplateRow] = {}
        # Those of the rows that have been used since the daemon started.
        self._templates: dict[str, Template] = {}
        self._builds = SharedWork[tuple[str, str]](background, _BOOTING)
        # Boots take turns, and each tenant has one place in the queue, however much it asks for.
        self._tenant_booting = KeyedLock[str]()
        self._booting = anyio.CapacityLimiter(os.cpu_count() or 1)
        self._host_boot = ""

    async def load(self) -> set[str]:
        """Return the bundles to keep.

        Templates from before the host last started are dropped. They are never synced to disk,
        and the processor or the kernel may have changed.
        """
        self._host_boot = await to_thread.run_sync(host_boot)
        for row in await self._store.run(tables.templates):
            if row.host_boot == self._host_boot:
                self._rows[row.key] = row
            else:
                await self._store.run(tables.remove_template, row.key)
        return {row.bundle for row in self._rows.values()}

    async def get(self, spec: GuestSpec, ready: Ready, progress: Progress) -> Template:
        tenant, size, engine = spec.tenant, spec.size, spec.engine or ready.engine
        inputs = (tenant, ready.kit_identity, size.model_dump_json(), engine.fingerprint())
        key = hashlib.sha256(repr(inputs).encode()).hexdigest()
        while key not in self._templates:
            if key not in self._rows:
                self._check_room(tenant, key)
                build = partial(self._build_in_turn, key, spec, ready)
                await self._builds.do((tenant, key), build, progress)
            manifest = await to_thread.run_sync(engine.manifest, ready.kit.image, size)
            if (row := self._rows.get(key)) is not None:  # It may have been evicted meanwhile.
                bundle = Bundle(self._home.bundles / row.bundle)
                self._templates.setdefault(key, Template(key, tenant, bundle, manifest, engine))
        template = self._templates[key]
        template.used_at, template.setup = time.time(), spec.setup
        return template

    def _check_room(self, tenant: str, key: str) -> None:
        booting = {each for whose, each in self._builds.under_way if whose == tenant}
        if len(booting | {key}) > MAX_TEMPLATES_PER_TENANT:
            raise not_ready("Machines of too many new sizes are booting at once. Call again.")

    async def _build_in_turn(self, key: str, spec: GuestSpec, ready: Ready) -> None:
        async with self._tenant_booting.hold(spec.tenant), self._booting:
            await self._build(key, spec, ready)

    async def _build(self, key: str, spec: GuestSpec, ready: Ready) -> None:
        engine = spec.engine or ready.engine
        guest = await engine.boot(ready.kit, spec.size)
        bundle = engine.unused_bundle()
        try:
            await warm_up(guest, spec.setup, "sync")
            await guest.freeze(TEMPLATE_MARK, [], sync=False)
            await guest.settle()
            await guest.save_as_template(bundle)
            row = tables.TemplateRow(key, spec.tenant, bundle.name, self._host_boot, time.time())
            await self._store.run(tables.put_template, row)
            self._rows[key] = row
        except BaseException:
            await remove_bundle(bundle)
            raise
        finally:
            await guest.destroy()

    async def discard(self, key: str) -> None:
        """Machines that were restored from it are not affected."""
        self._templates.pop(key, None)
        if (row := self._rows.pop(key, None)) is not None:
            with anyio.CancelScope(shield=True):
                await self._store.run(tables.remove_template, key)
                await remove_bundle(Bundle(self._home.bundles / row.bundle))

    async def discard_if_current(self, template: Template) -> None:
        """Another call may have replaced it already."""
        if self._templates.get(template.key) is template:
            await self.discard(template.key)

    async def forget(self, tenant: str) -> None:
        for (whose, _), build in list(self._builds.under_way.items()):
            if whose == tenant:
                build.scope.cancel()
                await build.ended.wait()
        for row in list(self._rows.values()):
            if row.tenant == tenant:
                await self.discard(row.key)

    async def evict(self, now: float) -> None:
        """Record when each was last used, and discard the old ones and those over the limit."""
        for key, template in list(self._templates.items()):
            if key in self._rows and self._rows[key].used_at != template.used_at:
                self._rows[key] = self._rows[key]._replace(used_at=template.used_at)
                await self._store.run(tables.put_template, self._rows[key])
        kept = Counter[str]()
        for row in sorted(self._rows.values(), key=lambda row: -row.used_at):
            kept[row.tenant] += 1
            idle_s = now - self._templates.get(row.key, row).used_at
            too_many = kept[row.tenant] > MAX_TEMPLATES_PER_TENANT
            if idle_s > (_IN_USE_FOR_S if too_many else UNUSED_FOR_S):
                logger.info("Evicting template %s", row.bundle)
                await self.discard(row.key)
