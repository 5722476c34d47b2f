"""The daemon's writer of the audit log. Recording never waits for the disk."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import anyio
from anyio import to_thread

from sandbox_core.audit.log import AuditLog, timestamp
from sandbox_core.audit.redaction import redacted

logger = logging.getLogger(__name__)

# With this many unwritten, new work is refused. Twice as many are kept, for work under way.
MAX_WAITING_EVENTS = 4096
_BATCH_EVENTS = 256
# So that writing does not compete with the call that it is about.
_GATHER_S = 0.05
_RETRY_S = 1

_T = TypeVar("_T")


class _Event(NamedTuple):
    time: float
    name: str
    fields: dict[str, Any]
    secrets: Sequence[str]


class Auditor:
    def __init__(self, log: AuditLog) -> None:
        self.log = log
        self._waiting: list[_Event] = []
        self._lost = 0
        self._news = anyio.Event()
        self._writing = anyio.Lock()
        self._thread = anyio.CapacityLimiter(1)
        self._unsynced = False

    @property
    def is_behind(self) -> bool:
        return len(self._waiting) >= MAX_WAITING_EVENTS

    def record(self, event: str, fields: dict[str, Any], secrets: Sequence[str] = ()) -> None:
        if len(self._waiting) >= 2 * MAX_WAITING_EVENTS:
            self._lost += 1
        else:
            self._waiting.append(_Event(time.time(), event, fields, secrets))
            self._news.set()

    async def run(self) -> None:
        while True:
            await self._news.wait()
            await anyio.sleep(_GATHER_S)
            self._news = anyio.Event()
            while not await self.flush():  # noqa: ASYNC110 (nothing tells when the disk has room)
                await anyio.sleep(_RETRY_S)

    async def flush(self) -> bool:
        """Whether all that was waiting has been written."""
        async with self._writing:
            while batch := self._waiting[:_BATCH_EVENTS]:
                try:
                    await self._in_thread(self._write, batch)
                except OSError as error:
                    logger.error("Could not write the audit log: %s", error)
                    return False
                del self._waiting[: len(batch)]
                self._unsynced = True
                if lost := self._lost:
                    self._lost = 0
                    self.record("records_lost", {"count": lost})
        return True

    async def sync(self) -> None:
        if self._unsynced:
            self._unsynced = False
            await self._in_thread(self.log.sync)

    async def finish(self) -> None:
        if await self.flush():
            await self.sync()

    async def prune(self, *, days: int, max_mib: int) -> None:
        before = time.time() - days * 24 * 3600
        await self._in_thread(lambda: self.log.prune(before=before, max_bytes=max_mib * 2**20))

    async def _in_thread(self, work: Callable[..., _T], *arguments: Any) -> _T:
        with anyio.CancelScope(shield=True):  # Or what was written could be written again.
            result = await to_thread.run_sync(work, *arguments, limiter=self._thread)
        return result

    def _write(self, batch: list[_Event]) -> None:
        self.log.append(
            [
                {"time": timestamp(moment), "event": name, **redacted(fields, secrets)}
                for moment, name, fields, secrets in batch
            ]
        )
