"""Getting a host ready for machines in the background, while calls are already being answered."""

import logging
from dataclasses import dataclass, replace
from functools import partial

from anyio import to_thread

from sandbox_core.concurrency.progress import Progress
from sandbox_core.concurrency.tasks import Background
from sandbox_core.config import Config
from sandbox_core.engines.choosing import choose
from sandbox_core.engines.engine import Engine
from sandbox_core.engines.engines import Engines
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
    engine: Engine


class Readiness:
    def __init__(
        self, home: Home, cache: Cache, config: Config, engines: Engines, background: Background
    ) -> None:
        self._home = home
        self._cache = cache
        self._config = config
        self._engines = engines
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
        return Ready(kit, await to_thread.run_sync(kit.identity), ready.engine)

    async def _prepare(self, progress: Progress) -> Ready:
        kit = await ensure_kit(self._cache, self._config.debian_mirror, progress)
        choice = await choose(self._engines, kit, progress)
        engine = await self._engines.get(choice.engine)
        logger.info("Using %s %s. %s", engine.name, engine.version, choice.reason)
        return Ready(kit, await to_thread.run_sync(kit.identity), engine)
