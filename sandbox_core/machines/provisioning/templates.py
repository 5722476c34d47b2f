"""Templates: guests that were booted once and saved, for machines to be restored from.

Machines from one template share its pages until they write to them. Shared pages are a side
channel, so each tenant has templates of its own.
"""

import hashlib
import logging
import os
import time
from collections import Counter
from dataclasses import dataclass, field

import anyio
from anyio import to_thread

from sandbox_core.concurrency.keyed_lock import KeyedLock
from sandbox_core.concurrency.progress import Progress
from sandbox_core.concurrency.tasks import Background
from sandbox_core.engines.bundle import Bundle, Manifest, Size
from sandbox_core.engines.engine import Engine
from sandbox_core.engines.errors import EngineError
from sandbox_core.engines.guests import Guest, remove_bundle
from sandbox_core.errors import FirecellError
from sandbox_core.guest.client import Command, GuestSetup
from sandbox_core.home import Home
from sandbox_core.machines.provisioning.readiness import Ready
from sandbox_core.store import tables
from sandbox_core.store.store import Store
from sandbox_core.system.process import host_boot

logger = logging.getLogger(__name__)

MAX_TEMPLATES_PER_TENANT = 8
UNUSED_FOR_S = 7 * 24 * 3600
# One used this lately may be in the middle of a restore.
_IN_USE_FOR_S = 120
_WARM_UP_WAIT_S = 60
_PROGRESS_INTERVAL_S = 5
_BOOTING = "Booting the first machine of this image and size; later ones start at once"
# In the journal of changes, so that setting a guest up is not counted as a change to it.
TEMPLATE_MARK = "template"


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


@dataclass
class _Build:
    """It goes on if its caller gives up, or a slow boot might never be seen to its end."""

    tenant: str
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    ended: anyio.Event = field(default_factory=anyio.Event)
    failure: Exception | None = None


class Templates:
    def __init__(self, home: Home, store: Store, background: Background) -> None:
        self._background = background
        self._home = home
        self._store = store
        self._rows: dict[str, tables.TemplateRow] = {}
        self._templates: dict[str, Template] = {}
        self._builds: dict[str, _Build] = {}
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

    async def get(
        self, tenant: str, ready: Ready, size: Size, setup: GuestSetup, progress: Progress
    ) -> Template:
        inputs = (tenant, ready.kit_identity, size.model_dump_json(), ready.engine.fingerprint())
        key = hashlib.sha256(repr(inputs).encode()).hexdigest()
        while key not in self._rows:
            build = self._builds.get(key) or self._begin(key, tenant, ready, size, setup)
            while not build.ended.is_set():
                await progress(_BOOTING)
                with anyio.move_on_after(_PROGRESS_INTERVAL_S):
                    await build.ended.wait()
            if build.failure is not None:
                raise build.failure
        if key not in self._templates:
            bundle = Bundle(self._home.bundles / self._rows[key].bundle)
            manifest = await to_thread.run_sync(ready.engine.manifest, ready.kit.image, size)
            self._templates.setdefault(key, Template(key, tenant, bundle, manifest, ready.engine))
        self._templates[key].used_at = time.time()
        self._templates[key].setup = setup
        return self._templates[key]

    def _begin(self, key: str, tenant: str, ready: Ready, size: Size, setup: GuestSetup) -> _Build:
        if sum(each.tenant == tenant for each in self._builds.values()) >= MAX_TEMPLATES_PER_TENANT:
            raise FirecellError(
                "not_ready", "Machines of too many new sizes are booting at once. Call again."
            )
        build = self._builds[key] = _Build(tenant)

        async def run() -> None:
            try:
                with build.scope:
                    async with self._tenant_booting.hold(tenant), self._booting:
                        await self._build(key, tenant, ready, size, setup)
            except Exception as error:
                build.failure = error
            finally:
                del self._builds[key]
                build.ended.set()

        self._background.start_soon(run)
        return build

    async def _build(
        self, key: str, tenant: str, ready: Ready, size: Size, setup: GuestSetup
    ) -> None:
        guest = await ready.engine.boot(ready.kit, size)
        bundle = ready.engine.unused_bundle()
        try:
            await warm_up(guest, setup, "sync")
            await guest.freeze(TEMPLATE_MARK, [], sync=False)
            await guest.settle()
            await guest.save_as_template(bundle)
            row = tables.TemplateRow(key, tenant, bundle.name, self._host_boot, time.time())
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
        for build in [each for each in self._builds.values() if each.tenant == tenant]:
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
