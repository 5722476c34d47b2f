"""What each tenant has used, by calendar month in UTC."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal

from policies.limits import Refusal
from sandbox_core.engines.bundle import Size
from sandbox_core.errors import FirecellError
from sandbox_core.store import Store, tables
from sandbox_core.tenants.policies import Policies

# These names are stored.
Counter = Literal[
    "machine_s", "vcpu_s", "memory_mib_s", "machines_created", "commands", "uploaded_bytes"
]


def this_month() -> str:
    return time.strftime("%Y-%m", time.gmtime())


class Meter:
    def __init__(self, store: Store, policies: Policies) -> None:
        self._store = store
        self._policies = policies
        self._amounts = defaultdict[tuple[str, str, str], float](float)
        self._unsaved: set[tuple[str, str, str]] = set()
        # Each tenant's seconds this month on the other nodes of a cluster.
        self.machine_s_elsewhere: Mapping[str, float] = {}
        # By a clock that stands still while the host sleeps, as its machines do.
        self._sampled_at = time.monotonic()

    async def load(self) -> None:
        for tenant, month, counter, amount in await self._store.run(tables.usage):
            self._amounts[tenant, month, counter] = amount

    async def save(self) -> None:
        keys, self._unsaved = self._unsaved, set()
        rows = [tables.UsageRow(*key, self._amounts[key]) for key in keys]
        try:
            if rows:
                await self._store.run(tables.put_usage, rows)
        except BaseException:
            self._unsaved |= keys
            raise

    def add(self, tenant: str, counter: Counter, amount: float = 1) -> None:
        key = (tenant, this_month(), counter)
        self._amounts[key] += amount
        self._unsaved.add(key)

    def sample(self, awake: Iterable[tuple[str, Size]]) -> None:
        """Charge each awake machine's tenant for the time since the last sample."""
        now = time.monotonic()
        elapsed_s, self._sampled_at = now - self._sampled_at, now
        for tenant, size in awake:
            self.add(tenant, "machine_s", elapsed_s)
            self.add(tenant, "vcpu_s", elapsed_s * size.vcpus)
            self.add(tenant, "memory_mib_s", elapsed_s * size.memory_mib)

    def amount(self, tenant: str, month: str, counter: Counter) -> float:
        return self._amounts.get((tenant, month, counter), 0)

    def rows(self) -> set[tables.UsageRow]:
        return {tables.UsageRow(*key, amount) for key, amount in self._amounts.items()}

    def tenants(self, month: str) -> set[str]:
        return {tenant for tenant, each, _ in self._amounts if each == month}

    def check_hours(self, tenant: str) -> None:
        if (policy := self._policies.latest(tenant)) is not None:
            here_s = self.amount(tenant, this_month(), "machine_s")
            try:
                policy.limits.check_hours((here_s + self.machine_s_elsewhere.get(tenant, 0)) / 3600)
            except Refusal as refusal:
                raise FirecellError(refusal.code, str(refusal)) from None

    def forget(self, tenant: str) -> None:
        for key in [key for key in self._amounts if key[0] == tenant]:
            del self._amounts[key]
            self._unsaved.discard(key)
