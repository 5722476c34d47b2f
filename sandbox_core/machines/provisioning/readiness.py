"""Getting a host ready for machines in the background, while calls are already being answered."""

import logging
from dataclasses import dataclass, replace
from functools import partial

from anyio import to_thread

from sandbox_core.concurrency.progress import Progress
from sandbox_core.concurrency.tasks import Background
from sandbox_core.config import Config
from sandbox_core.engines.backends import Backends
from sandbox_core.engines.guests import Guests
from sandbox_core.home import Home
from sandbox_core.images import base, custom, full
from sandbox_core.images.cache import Cache
from sandbox_core.images.kit import Kit, ensure_kit
from sandbox_core.machines.provisioning.preparation import Preparation

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ready:
    kit: Kit
    kit_identity: str
    guests: Guests


class Readiness:
    def __init__(
        self, home: Home, cache: Cache, config: Config, backends: Backends, background: Background
    ) -> None:
        self._home = home
        self._cache = cache
        self._config = config
        self._backends = backends
        self._host = Preparation(
            self._prepare,
            background,
            "firecell is still setting up, which happens once and takes a minute or two.",
            "firecell setup",
        )
        self._full = Preparation(
            partial(full.ensure, cache, config.debian_mirror),
            background,
            "The `full` image is being built, which happens once and takes a few minutes.",
            "firecell setup --image full",
        )

    @property
    def step(self) -> str:
        return self._host.step

    @property
    def ready(self) -> Ready | None:
        return self._host.result

    def start(self, image: str = base.NAME) -> None:
        """Also for when the cache has been cleared."""
        self._host.start()
        if image == full.NAME:
            self._full.start()

    async def wait(self, tenant: str, image: str, progress: Progress) -> Ready:
        if image == base.NAME:
            return await self._host.wait(progress)
        if image == full.NAME:
            disk = await self._full.wait(progress)
        else:
            disk = await to_thread.run_sync(custom.find, self._home, tenant, image)
        ready = await self._host.wait(progress)
        kit = replace(ready.kit, image=image, image_disk=disk)
        return Ready(kit, await to_thread.run_sync(kit.identity), ready.guests)

    async def _prepare(self, progress: Progress) -> Ready:
        kit = await ensure_kit(self._cache, self._config.debian_mirror, progress)
        choice = await self._backends.choose(kit, progress)
        guests = await self._backends.guests(choice.backend)
        logger.info("Using %s %s. %s", choice.backend, guests.backend.version, choice.reason)
        return Ready(kit, await to_thread.run_sync(kit.identity), guests)
