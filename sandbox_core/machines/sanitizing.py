"""Where the sanitizer runs. A guest chooses its input, and so how long it takes."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import anyio
from anyio import to_thread
from anyio.lowlevel import RunVar

# Threads of its own, and few: it holds the interpreter's lock, and must not use up the threads
# that every other call needs.
_THREADS = 2
_limiter = RunVar[anyio.CapacityLimiter]("sanitizing")

_Arguments = TypeVarTuple("_Arguments")
_T = TypeVar("_T")


async def sanitize_in_thread(work: Callable[[*_Arguments], _T], *arguments: *_Arguments) -> _T:
    if (limiter := _limiter.get(None)) is None:
        _limiter.set(limiter := anyio.CapacityLimiter(_THREADS))
    return await to_thread.run_sync(work, *arguments, limiter=limiter)
