"""A limit on how often something happens. The caller brings the clock."""


class Bucket:
    """Fills at a steady rate up to `burst`, and can go into debt."""

    def __init__(self, per_s: float, burst: float, now_s: float) -> None:
        self.per_s = per_s
        self._burst = burst
        self._level = burst
        self._filled_at_s = now_s

    def wait_s(self, now_s: float) -> float:
        """How long until there is one to spend."""
        self._fill(now_s)
        return max(0, 1 - self._level) / self.per_s

    def is_full(self, now_s: float) -> bool:
        self._fill(now_s)
        return self._level == self._burst

    def spend(self, amount: float, now_s: float) -> None:
        self._fill(now_s)
        self._level -= amount

    def _fill(self, now_s: float) -> None:
        self._level = min(self._burst, self._level + (now_s - self._filled_at_s) * self.per_s)
        self._filled_at_s = now_s
