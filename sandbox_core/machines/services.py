"""What every machine of a daemon uses."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVarTuple

from anyio.abc import TaskGroup

from sandbox_core.home import Home
from sandbox_core.machines.backends import Backends
from sandbox_core.store.store import Store

logger = logging.getLogger(__name__)

_Arguments = TypeVarTuple("_Arguments")


@dataclass(frozen=True)
class Services:
    home: Home
    store: Store
    backends: Backends
    tasks: TaskGroup

    def start_soon(
        self, work: Callable[[*_Arguments], Awaitable[object]], *arguments: *_Arguments
    ) -> None:
        """Work in the background, until the daemon stops. A fault in it does not end the daemon."""

        async def guarded() -> None:
            try:
                await work(*arguments)
            except Exception:
                logger.exception("Work in the background failed")

        self.tasks.start_soon(guarded)
