"""How much of the server each tenant may have, and each narrowed token within that."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from mcp_server.http.auth.principal import Principal
from mcp_server.http.problems import try_later
from policies.rates import SHARE, Bucket, Buckets
from sandbox_core.errors import FirecellError
from sandbox_core.tenants.policies import Policies

BURST_S = 5
# Of JSON. Each request has this much for nothing, and a tenant as much again for larger bodies.
BYTES_PER_REQUEST = 16 * 1024
# Each holds some megabytes, or the list of a whole tree.
MAX_STREAMS = 16
# Each holds tens of megabytes for as long as its sender takes.
MAX_LARGE_BODIES = 4
_POLICY_FRESH_S = 1

Kind = Literal["requests", "calls", "streams", "large_bodies"]


def shares(principal: Principal, most: int) -> dict[str, int]:
    """Each account that `principal` draws on, with its part of the tenant's `most`."""
    own = {principal.caller.who: math.ceil(most * SHARE)} if principal.is_narrowed else {}
    return own | {principal.tenant: most}


def _of_which(principal: Principal) -> str:
    return ", of which a narrowed token has a quarter" if principal.is_narrowed else ""


class Allowances:
    def __init__(self, policies: Policies) -> None:
        self._policies = policies
        self._read_at: dict[str, float] = {}
        self._buckets = Buckets(BURST_S)
        self._held = Counter[tuple[str, Kind]]()

    async def spend_request(self, principal: Principal) -> None:
        tenant = principal.tenant
        # Not for each request, so that refusing a flood costs little.
        if time.monotonic() - self._read_at.get(tenant, -math.inf) > _POLICY_FRESH_S:
            with suppress(FirecellError):  # The daemon says so, where it matters.
                await self._policies.current(tenant)
            self._read_at[tenant] = time.monotonic()
        buckets = self._buckets_of(principal, "requests", now := time.monotonic())
        if wait_s := max(bucket.wait_s(now) for bucket in buckets):
            raise try_later(
                f"This request is refused by limits.requests_per_s = {buckets[-1].per_s}"
                f"{_of_which(principal)}. Slow down, or ask the operator to raise that limit.",
                wait_s,
            )
        for bucket in buckets:
            bucket.spend(1, now)

    def spend_bytes(self, principal: Principal, size_bytes: int, most_debt_bytes: int) -> None:
        """Apart from the rate of requests, so that large bodies never keep out small ones."""
        buckets = self._buckets_of(principal, "bytes", now := time.monotonic())
        for bucket in buckets:
            if (wait_s := bucket.wait_s(now)) * bucket.per_s * BYTES_PER_REQUEST > most_debt_bytes:
                raise try_later(
                    "Too many large bodies have come at once. Send files by copy_in, or wait.",
                    wait_s,
                )
        for bucket in buckets:
            bucket.spend(size_bytes / BYTES_PER_REQUEST, now)

    @contextmanager
    def hold(self, principal: Principal, kind: Kind) -> Iterator[None]:
        calls = self._policies.limits(principal.tenant).concurrent_calls
        most, rule = {
            "calls": (calls, f"limits.concurrent_calls = {calls}"),
            # A cancellation, or the answer to a question, must get in while every call is taken.
            "requests": (2 * calls + 4, f"limits.concurrent_calls = {calls}"),
            "streams": (MAX_STREAMS, f"{MAX_STREAMS} copies"),
            "large_bodies": (MAX_LARGE_BODIES, f"{MAX_LARGE_BODIES} large bodies"),
        }[kind]
        accounts = shares(principal, most)
        if any(self._held[account, kind] >= share for account, share in accounts.items()):
            raise try_later(
                f"Too much is under way: the limit is {rule}{_of_which(principal)}. Wait for some "
                "to end."
            )
        keys = Counter((account, kind) for account in accounts)
        self._held.update(keys)
        try:
            yield
        finally:
            self._held -= keys

    def _buckets_of(self, principal: Principal, kind: str, now: float) -> list[Bucket]:
        rates = shares(principal, self._policies.limits(principal.tenant).requests_per_s)
        return [self._buckets.of((key, kind), rate, now) for key, rate in rates.items()]
