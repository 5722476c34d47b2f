"""A limit on how often something happens. The caller brings the clock."""

import math
from collections.abc import Hashable

# Of a tenant's allowance, what one narrowed token or one machine may have.
SHARE = 1 / 4
_PRUNE_EVERY_S = 60


class Bucket:
    """Fills at a steady rate up to `burst`, and can go into debt."""

    def __init__(self, per_s: float, burst: float, now_s: float) -> None:
        self.per_s = per_s
        self._burst = burst
        self._level = burst
        self._spent_at_s = now_s

    def wait_s(self, now_s: float) -> float:
        """How long until there is one to spend."""
        return max(0, 1 - self._level_at(now_s)) / self.per_s

    def is_full(self, now_s: float) -> bool:
        return self._level_at(now_s) == self._burst

    def spend(self, amount: float, now_s: float) -> None:
        self._level, self._spent_at_s = self._level_at(now_s) - amount, now_s

    def _level_at(self, now_s: float) -> float:
        return min(self._burst, self._level + (now_s - self._spent_at_s) * self.per_s)


class Buckets:
    """One for each key, which takes no room once it has filled up again."""

    def __init__(self, burst_s: float) -> None:
        self._burst_s = burst_s
        self._buckets: dict[Hashable, Bucket] = {}
        self._pruned_at_s = -math.inf

    def of(self, key: Hashable, per_s: float, now_s: float) -> Bucket:
        """A new rate starts afresh."""
        if now_s - self._pruned_at_s > _PRUNE_EVERY_S:
            self._buckets = {
                k: each for k, each in self._buckets.items() if not each.is_full(now_s)
            }
            self._pruned_at_s = now_s
        if key not in self._buckets or self._buckets[key].per_s != per_s:
            self._buckets[key] = Bucket(per_s, per_s * self._burst_s, now_s)
        return self._buckets[key]
