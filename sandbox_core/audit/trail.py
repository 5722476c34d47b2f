"""One machine's part of the audit log."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import anyio

from policies.rates import Bucket
from sandbox_core.audit.auditor import Auditor
from sandbox_core.store.tables import MachineRow

# A guest decides how many egress decisions there are. None is dropped, so one that causes more
# distinct records than this has its network slowed instead.
RECORDS_PER_S = 200
BURST_RECORDS = 10_000
# Nothing is lost by refusing more slowly.
_DENIAL_COST = 20
_MAX_PATH_CHARS = 200
_POLL_S = 0.02

_Repeat = tuple[str, tuple[tuple[str, str | None], ...]]


class Trail:
    def __init__(
        self, auditor: Auditor, row: MachineRow, secrets: Callable[[], Sequence[str]]
    ) -> None:
        self._auditor = auditor
        self._whose = {"tenant": row.tenant, "machine": row.name, "machine_id": row.id}
        self._secrets = secrets
        self._budget = Bucket(RECORDS_PER_S, BURST_RECORDS, time.monotonic())
        self._repeats: dict[_Repeat, int] = {}

    def rename(self, name: str) -> None:
        self._whose["machine"] = name

    def record(self, event: str, **fields: Any) -> None:
        self._auditor.record(event, self._whose | fields, self._secrets())

    def egress(self, host: str, decision: str, **details: str | None) -> None:
        cost = _DENIAL_COST if decision == "denied" else 1
        self._count("egress", cost, host=host, decision=decision, **details)

    def credential_used(self, name: str, job: str, host: str, method: str, path: str) -> None:
        request = {"host": host, "method": method, "path": path[:_MAX_PATH_CHARS]}
        self._count("credential_used", 1, credential=name, job=job, **request)

    def _count(self, event: str, cost: int, /, **fields: str | None) -> None:
        key = (event, tuple(fields.items()))
        if key in self._repeats:
            self._repeats[key] += 1
        else:
            self._repeats[key] = 0
            self._budget.spend(cost, time.monotonic())
            self.record(event, **fields)

    def flush_repeats(self) -> None:
        """Give what has been repeated since the last call one record, with a count."""
        repeats, self._repeats = self._repeats, {}
        for (event, fields), count in repeats.items():
            if count:
                self.record(event, **dict(fields), count=count)

    async def wait_for_room(self) -> None:
        whose = self._whose["tenant"], self._whose["machine_id"]
        while self._budget.wait_s(time.monotonic()) or not self._auditor.has_room(*whose):  # noqa: ASYNC110
            await anyio.sleep(_POLL_S)  # Room comes with time, so there is nothing else to wait on.
