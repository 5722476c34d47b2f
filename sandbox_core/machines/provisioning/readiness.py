"""Getting a host ready for machines in the background, while calls are already being answered."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import anyio
from anyio import to_thread

from sandbox_core.concurrency.progress import Progress
from sandbox_core.concurrency.tasks import Background
from sandbox_core.config import Config
from sandbox_core.engines.choosing import FALLBACK, choose
from sandbox_core.engines.engine import Engine
from sandbox_core.engines.engines import Engines
from sandbox_core.errors import FirecellError, HostFaultError
from sandbox_core.home import Home
from sandbox_core.images import base, custom, extra, full
from sandbox_core.images.cache import Cache
from sandbox_core.images.kit import Kit, ensure_kit, file_identity

logger = logging.getLogger(__name__)

# Under the minute after which some MCP clients give up on a call.
WAIT_S = 40
_PROGRESS_INTERVAL_S = 1

_T = TypeVar("_T")


@dataclass
class Preparation(Generic[_T]):
    """Slow work that goes on in the background, however soon those who wait for it give up."""

    _work: Callable[[Progress], Awaitable[_T]]
    _background: Background
    # What is going on, and the command with which the operator can do the same.
    _what: str
    _command: str
    step: str = "Starting"
    result: _T | None = None
    _attempt: anyio.Event | None = None
    _failure: str | None = None

    def start(self) -> anyio.Event:
        """Begin an attempt unless one is under way. A failed one is not final: `setup` may run."""
        if self._attempt is None or self._attempt.is_set():
            self._attempt, self.result, self._failure = anyio.Event(), None, None
            self._background.start_soon(self._run, self._attempt)
        return self._attempt

    async def wait(self, progress: Progress) -> _T:
        if self.result is not None:
            return self.result
        attempt = self.start()
        with anyio.move_on_after(WAIT_S):
            while not attempt.is_set():
                await progress(self.step)
                with anyio.move_on_after(_PROGRESS_INTERVAL_S):
                    await attempt.wait()
        if self.result is not None:
            return self.result
        raise HostFaultError(
            "not_ready",
            self._failure
            or f"{self._what} {self.step}. Call again, or run `{self._command}` to watch.",
        )

    async def _run(self, attempt: anyio.Event) -> None:
        try:
            self.result = await self._work(self._note)
            self.step = "Ready"
        except Exception as error:
            logger.warning("Not ready: %s", error, exc_info=not isinstance(error, FirecellError))
            message = error.message if isinstance(error, FirecellError) else repr(error)
            if self._command not in message:
                message += f"\nRun `{self._command}`, then call again."
            self._failure = self.step = message
        finally:
            attempt.set()

    async def _note(self, step: str) -> None:
        logger.info("%s", step)
        self.step = step


@dataclass(frozen=True)
class Ready:
    kit: Kit
    kit_identity: str
    engine: Engine
    # For what that engine cannot honour, if there is such a thing and this is installed.
    fallback: Engine | None = None


class Readiness:
    def __init__(
        self, home: Home, cache: Cache, config: Config, engines: Engines, background: Background
    ) -> None:
        self._home = home
        self._cache = cache
        self._config = config
        self._engines = engines
        # For each of the operator's images, as it was when it was last looked at.
        self._systemd: dict[Path, tuple[str, bool]] = {}
        self.host = Preparation(
            self._prepare,
            background,
            "firecell is still setting up, which happens once and takes a minute or two.",
            "firecell setup",
        )
        self._extras = {
            name: Preparation(
                partial(extra.ensure, name, cache, config.debian_mirror),
                background,
                f"The `{name}` image is being built, which happens once and takes a few minutes.",
                f"firecell setup --image {name}",
            )
            for name in extra.RECIPES
        }

    def start(self, image: str = base.NAME) -> None:
        """Also for when the cache has been cleared."""
        self.host.start()
        if image in self._extras:
            self._extras[image].start()

    async def wait(self, tenant: str, image: str, progress: Progress) -> Ready:
        if image == base.NAME:
            return await self.host.wait(progress)
        if await to_thread.run_sync(custom.is_built_in, self._home, tenant, image):
            disk = await self._extras[image].wait(progress)
        else:
            disk = await to_thread.run_sync(custom.find, self._home, tenant, image)
        ready = await self.host.wait(progress)
        kit = replace(ready.kit, image=image, image_disk=disk)
        return replace(ready, kit=kit, kit_identity=await to_thread.run_sync(kit.identity))

    async def runs_systemd(self, tenant: str, image: str) -> bool:
        if image == base.NAME or await to_thread.run_sync(
            custom.is_built_in, self._home, tenant, image
        ):
            return image == full.NAME
        disk = await to_thread.run_sync(custom.find, self._home, tenant, image)
        identity = await to_thread.run_sync(file_identity, disk)
        if self._systemd.get(disk, ("", False))[0] != identity:
            self._systemd[disk] = identity, await custom.runs_systemd(disk)
        return self._systemd[disk][1]

    async def _prepare(self, progress: Progress) -> Ready:
        kit = await ensure_kit(self._cache, self._config.debian_mirror, progress)
        choice = await choose(self._engines, kit, progress)
        engine = await self._engines.get(choice.engine)
        logger.info("Using %s %s. %s", engine.name, engine.version, choice.reason)
        fallback = None
        if choice.has_fallback:
            with suppress(FirecellError):  # A machine that needs it is told what to install.
                fallback = await self._engines.get(FALLBACK)
        return Ready(kit, await to_thread.run_sync(kit.identity), engine, fallback)
