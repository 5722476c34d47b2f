"""Getting a host ready for machines in the background, while calls are already being answered."""

import logging
from dataclasses import dataclass

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup

from sandbox_core.config import Config
from sandbox_core.errors import FirecellError, HostFaultError
from sandbox_core.images.cache import Cache
from sandbox_core.images.kit import Kit, ensure_kit
from sandbox_core.machines.backends import Backends
from sandbox_core.machines.guests import Guests
from sandbox_core.progress import Progress

logger = logging.getLogger(__name__)

# Under the minute after which some MCP clients give up on a call.
WAIT_S = 40
_PROGRESS_INTERVAL_S = 1


@dataclass(frozen=True)
class Ready:
    kit: Kit
    kit_identity: str
    guests: Guests


class Readiness:
    def __init__(self, cache: Cache, config: Config, backends: Backends, tasks: TaskGroup) -> None:
        self._cache = cache
        self._config = config
        self._backends = backends
        self._tasks = tasks
        self._attempt: anyio.Event | None = None
        self._outcome: Ready | FirecellError | None = None
        self.step = "Starting"

    def start(self) -> anyio.Event:
        """Begin an attempt unless one is under way. A failed one is not final: `setup` may run."""
        if self._attempt is None or self._attempt.is_set():
            self._attempt, self._outcome = anyio.Event(), None
            self._tasks.start_soon(self._prepare, self._attempt)
        return self._attempt

    async def wait(self, progress: Progress) -> Ready:
        if isinstance(self._outcome, Ready):
            return self._outcome
        attempt = self.start()
        with anyio.move_on_after(WAIT_S):
            while not attempt.is_set():
                await progress(self.step)
                with anyio.move_on_after(_PROGRESS_INTERVAL_S):
                    await attempt.wait()
        if isinstance(self._outcome, Ready):
            return self._outcome
        if self._outcome is not None:
            raise HostFaultError(self._outcome.code, self._outcome.message)
        raise HostFaultError(
            "not_ready",
            f"firecell is still setting up, which happens once and takes a minute or two. "
            f"{self.step}. Call again, or run `firecell setup` to watch.",
        )

    async def _prepare(self, attempt: anyio.Event) -> None:
        try:
            kit = await ensure_kit(self._cache, self._config.debian_mirror, self._note)
            choice = await self._backends.choose(kit, self._note)
            guests = await self._backends.guests(choice.backend)
            logger.info("Using %s %s. %s", choice.backend, guests.backend.version, choice.reason)
            self._outcome = Ready(kit, await to_thread.run_sync(kit.identity), guests)
            self.step = "Ready"
        except Exception as error:
            logger.warning("Not ready: %s", error, exc_info=not isinstance(error, FirecellError))
            message = error.message if isinstance(error, FirecellError) else repr(error)
            if "firecell setup" not in message:
                message += "\nRun `firecell setup`, then call again."
            self._outcome = FirecellError("not_ready", message)
            self.step = message
        finally:
            attempt.set()

    async def _note(self, step: str) -> None:
        logger.info("%s", step)
        self.step = step
