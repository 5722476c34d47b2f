"""The clock of the event loop, from which every deadline and sleep in firecell comes.

It is chosen once, where a process starts its loop, so no other code knows how fast it runs.
Firecracker nested inside an emulator needs a slow one, and tests of long waits use a fast one.
"""

import asyncio
import os
import selectors
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

import anyio

_Arguments = TypeVarTuple("_Arguments")
_T = TypeVar("_T")


class _ScaledSelector(selectors.DefaultSelector):
    scale = 1.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        return super().select(timeout and timeout * self.scale)


class _ScaledLoop(asyncio.SelectorEventLoop):
    def __init__(self, scale: float) -> None:
        selector = _ScaledSelector()
        selector.scale = self.scale = scale
        super().__init__(selector)

    def time(self) -> float:
        return time.monotonic() / self.scale


def default_scale() -> float:
    return float(os.environ.get("FIRECELL_DEADLINE_SCALE", "1"))


def loop_options(scale: float) -> dict[str, Any]:
    """For anyio, so that each of the loop's seconds lasts `scale` real ones."""
    return {} if scale == 1 else {"loop_factory": partial(_ScaledLoop, scale)}


def run(main: Callable[[*_Arguments], Awaitable[_T]], *arguments: *_Arguments) -> _T:
    return anyio.run(main, *arguments, backend_options=loop_options(default_scale()))


def real_seconds(duration_s: float) -> float:
    """For a wait that a guest measures by its own clock."""
    loop = asyncio.get_running_loop()
    return duration_s * loop.scale if isinstance(loop, _ScaledLoop) else duration_s
