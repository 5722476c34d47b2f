"""How much of the front each tenant may have at once."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from mcp_server.hosted.problems import try_later
from policies.limits import Limits
from policies.policy import shipped_policy
from policies.rates import Bucket
from sandbox_core.errors import FirecellError
from sandbox_core.machines.tenants import Policies

BURST_S = 5
# Each holds some megabytes, or the list of a whole tree.
MAX_STREAMS = 16
_POLICY_FRESH_S = 1

Kind = Literal["requests", "calls", "streams"]


class Allowances:
    def __init__(self, policies: Policies) -> None:
        self._policies = policies
        self._read_at: dict[str, float] = {}
        self._buckets: dict[str, Bucket] = {}
        self._held = Counter[tuple[str, Kind]]()

    async def spend_request(self, tenant: str) -> None:
        # Not for each request, so that refusing a flood costs little.
        if time.monotonic() - self._read_at.get(tenant, -math.inf) > _POLICY_FRESH_S:
            with suppress(FirecellError):  # The daemon says so, where it matters.
                await self._policies.current(tenant)
            self._read_at[tenant] = time.monotonic()
        per_s, now = self._limits(tenant).requests_per_s, time.monotonic()
        bucket = self._buckets.get(tenant)
        if bucket is None or bucket.per_s != per_s:
            bucket = self._buckets[tenant] = Bucket(per_s, per_s * BURST_S, now)
        if wait_s := bucket.wait_s(now):
            raise try_later(
                f"This request is refused by limits.requests_per_s = {per_s}. Slow down, or ask "
                "the operator to raise that limit.",
                wait_s,
            )
        bucket.spend(1, now)

    @contextmanager
    def hold(self, tenant: str, kind: Kind) -> Iterator[None]:
        calls = self._limits(tenant).concurrent_calls
        # A cancellation, or the answer to a question, must get in while every call is taken.
        most = {"calls": calls, "requests": 2 * calls + 1, "streams": MAX_STREAMS}[kind]
        if self._held[tenant, kind] >= most:
            rule = f"{most} copies" if kind == "streams" else f"limits.concurrent_calls = {calls}"
            raise try_later(f"You have as much under way as {rule} allows. Wait for some to end.")
        self._held[tenant, kind] += 1
        try:
            yield
        finally:
            self._held[tenant, kind] -= 1

    def _limits(self, tenant: str) -> Limits:
        return (self._policies.latest(tenant) or shipped_policy("standard", local=False)).limits
