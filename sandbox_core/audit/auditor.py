"""Writing the audit log in the background. Recording never waits for the disk.

All tenants share the log and its retention. So each has its own backlog and its own budget of
bytes, and one that is over either is slowed down alone. Within a tenant, so is each *source*: a
narrowed token, or a machine's traffic.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import anyio
from anyio import to_thread

from policies.output import Mask
from policies.rates import SHARE, Bucket, Buckets
from sandbox_core.audit.log import AuditLog
from sandbox_core.audit.redaction import redacted
from sandbox_core.errors import HostFaultError, limit_reached
from sandbox_core.system.logs import timestamp

logger = logging.getLogger(__name__)

# With this much of a tenant's unwritten, it can start nothing. What it has under way may add more,
# up to the second limit. An event counts as 1 KiB, and its command besides.
BACKLOG_KIB = 2048
MAX_BACKLOG_KIB = 32 * 1024
_BATCH_EVENTS = 256
# So that writing does not compete with the call that it is about.
_GATHER_S = 0.05
_RETRY_S = 1
_SYNC_EVERY_S = 1
_DAY_S = 24 * 3600
_MIB = 1024 * 1024


class _Event(NamedTuple):
    time: float
    name: str
    fields: dict[str, Any]
    secrets: tuple[str, ...]

    @property
    def tenant(self) -> str | None:
        return self.fields.get("tenant")

    @property
    def source(self) -> str | None:
        return self.fields.get("who") or self.fields.get("machine_id")

    @property
    def size_kib(self) -> int:
        return 1 + len(self.fields.get("command", "")) // 1024


class Auditor:
    def __init__(self, log: AuditLog, mib_per_day: Callable[[str], int]) -> None:
        self.log = log
        self.is_failing = False
        self._mib_per_day = mib_per_day
        self._budgets = Buckets(_DAY_S)
        self._waiting: list[_Event] = []
        self._backlog_kib = Counter[str | None]()
        self._lost = Counter[str | None]()
        self._news = anyio.Event()
        self._writing = anyio.Lock()
        self._thread = anyio.CapacityLimiter(1)
        self._unsynced = False

    def has_room(self, tenant: str, source: str | None = None) -> bool:
        return self._backlog_kib[tenant] < BACKLOG_KIB and not self._is_in_debt(tenant, source)

    def can_keep_until_written(self, tenant: str, source: str | None = None) -> bool:
        """Whether only a log that cannot be written is in the way, and a record can wait for it."""
        can_wait = self.is_failing and self._backlog_kib[tenant] < MAX_BACKLOG_KIB
        return can_wait and not self._is_in_debt(tenant, source)

    def _is_in_debt(self, tenant: str, source: str | None) -> bool:
        return any(each.wait_s(time.monotonic()) for each in self._budgets_of(tenant, source))

    def check_room(self, tenant: str, source: str | None = None) -> None:
        if self.has_room(tenant, source):
            return
        if self.is_failing:
            raise HostFaultError(
                "not_ready",
                "The audit log cannot be written, so nothing was done. Make room on the home's "
                "disk; the daemon's log has the cause.",
            )
        raise limit_reached(
            "Your calls and traffic fill the audit log faster than it is written, or than "
            f"limits.audit_mib_per_day = {self._mib_per_day(tenant)} allows"
            f"{' (a narrowed token has a quarter of it)' if source else ''}. Slow down, put long "
            "scripts in files, or ask the operator to raise that limit."
        )

    def record(self, event: str, fields: dict[str, Any], secrets: Sequence[str] = ()) -> None:
        new = _Event(time.time(), event, fields, tuple(secrets))
        if self._backlog_kib[new.tenant] >= MAX_BACKLOG_KIB:
            self._lost[new.tenant] += 1
        else:
            self._waiting.append(new)
            self._backlog_kib[new.tenant] += new.size_kib
            self._news.set()

    async def run(self) -> None:
        sync_at = -math.inf
        while True:
            with anyio.move_on_at(sync_at if self._unsynced else math.inf):
                await self._news.wait()
            await anyio.sleep(_GATHER_S)
            self._news = anyio.Event()
            while not await self.flush():  # noqa: ASYNC110 (nothing tells when the disk has room)
                await anyio.sleep(_RETRY_S)
            if anyio.current_time() >= sync_at:
                await self._sync()
                sync_at = anyio.current_time() + _SYNC_EVERY_S

    async def flush(self) -> bool:
        """Whether all that was waiting has been written."""
        async with self._writing:
            while batch := self._waiting[:_BATCH_EVENTS]:
                try:
                    # Once begun it is not cancelled, or what was written could be written again.
                    sizes = await to_thread.run_sync(self._write, batch, limiter=self._thread)
                except OSError as error:
                    logger.error("Could not write the audit log: %s", error)
                    self.is_failing = True
                    return False
                del self._waiting[: len(batch)]
                self.is_failing, self._unsynced = False, True
                self._account_for(batch, sizes)
        return True

    async def _sync(self) -> None:
        if self._unsynced:
            try:
                await to_thread.run_sync(self.log.sync, limiter=self._thread)
            except OSError as error:
                logger.error("Could not sync the audit log: %s", error)
            self._unsynced = False

    async def finish(self) -> None:
        if await self.flush():
            await self._sync()

    async def prune(self, *, days: int, max_mib: int) -> None:
        before = time.time() - days * _DAY_S
        prune = partial(self.log.prune, before=before, max_bytes=max_mib * _MIB)
        await to_thread.run_sync(prune, limiter=self._thread)

    def _budgets_of(self, tenant: str, source: str | None) -> list[Bucket]:
        per_s, now = self._mib_per_day(tenant) * _MIB / _DAY_S, time.monotonic()
        own = [self._budgets.of((tenant, source), per_s * SHARE, now)] if source else []
        return [*own, self._budgets.of(tenant, per_s, now)]

    def _account_for(self, written: list[_Event], sizes: list[int]) -> None:
        for event, size_bytes in zip(written, sizes, strict=True):
            self._backlog_kib[event.tenant] -= event.size_kib
            if event.tenant is not None:
                for budget in self._budgets_of(event.tenant, event.source):
                    budget.spend(size_bytes, time.monotonic())
        for tenant in [each for each in self._lost if self._backlog_kib[each] < MAX_BACKLOG_KIB]:
            self.record("records_lost", {"tenant": tenant, "count": self._lost.pop(tenant)})

    def _write(self, batch: list[_Event]) -> list[int]:
        masks = {secrets: Mask(secrets) for secrets in {e.secrets for e in batch} if secrets}
        return self.log.append(
            [
                {"time": timestamp(moment), "event": name, **redacted(fields, masks.get(secrets))}
                for moment, name, fields, secrets in batch
            ]
        )
