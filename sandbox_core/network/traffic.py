"""What a machine did on the network. Unlike other effects, the host saw it."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from policies.network.route import DeniedError, RequestSummary
from sandbox_core.api.jobs import NO_TRAFFIC, Denial, Traffic
from sandbox_core.audit.trail import Trail
from sandbox_core.credentials.lease import Lease

MAX_LISTED_HOSTS = 20
MAX_LISTED_DENIALS = 5
_MAX_COUNTED_HOSTS = 1000
# A guest chooses the names, and could otherwise fill a result with long ones.
_MAX_LIST_CHARS = 800
_MAX_METHOD_CHARS = 20


class TrafficStats:
    def __init__(self) -> None:
        self._hosts: dict[str, dict[str, None]] = {"reached": {}, "denied": {}, "failed": {}}
        self._denials: dict[tuple[str, str], Denial] = {}
        self._suspected: dict[str, Denial] = {}

    def add(self, kind: str, text: str) -> None:
        if len(self._hosts[kind]) < _MAX_COUNTED_HOSTS:
            self._hosts[kind][text] = None

    def explain(self, host: str, error: DeniedError) -> None:
        if len(self._denials) < MAX_LISTED_DENIALS:
            denial = Denial(host=host, rule=error.rule, remedy=error.remedy)
            self._denials[host, error.rule] = denial

    def suspect(self, host: str, error: DeniedError) -> None:
        if len(self._suspected) < _MAX_COUNTED_HOSTS:
            self._suspected[host] = Denial(host=host, rule=error.rule, remedy=error.remedy)

    def traffic(self) -> Traffic:
        reached = self._hosts["reached"]
        suspected = {host: each for host, each in self._suspected.items() if host not in reached}
        by_kind = self._hosts | {"denied": self._hosts["denied"] | dict.fromkeys(suspected)}
        if not any(by_kind.values()):
            return NO_TRAFFIC
        denials = [*self._denials.values(), *suspected.values()][:MAX_LISTED_DENIALS]
        lengths = [len(each.host + each.rule + each.remedy) for each in denials]
        fields: dict[str, object] = {"denials": denials[: _fitting(lengths, 2 * _MAX_LIST_CHARS)]}
        for kind, hosts in by_kind.items():
            first = list(hosts)[:MAX_LISTED_HOSTS]
            fields[f"hosts_{kind}"] = listed = first[: _fitting(map(len, first), _MAX_LIST_CHARS)]
            fields[f"more_hosts_{kind}"] = len(hosts) - len(listed)
        return Traffic.model_validate(fields)


def _fitting(lengths: Iterable[int], max_chars: int) -> int:
    """How many fit, from the start. The first always does."""
    return max(1, sum(total <= max_chars for total in itertools.accumulate(lengths)))


class TrafficMonitor:
    """The host cannot tell which process opened a connection, so every running job is told.

    The audit trail is told whether or not a job runs.
    """

    def __init__(self, trail: Trail | None = None) -> None:
        self._trail = trail
        self._collecting: set[TrafficStats] = set()

    @contextmanager
    def collecting(self, stats: TrafficStats) -> Iterator[None]:
        self._collecting.add(stats)
        try:
            yield
        finally:
            self._collecting.discard(stats)

    async def wait_for_room(self) -> None:
        """Before each decision, so that none is made which could not be recorded."""
        if self._trail:
            await self._trail.wait_for_room()

    def allowed(self, host: str, method: str | None = None) -> None:
        """A request, or without a `method` a tunnel."""
        if self._trail:
            self._trail.egress(host, "allowed", method=method and method[:_MAX_METHOD_CHARS])

    def credential_used(self, lease: Lease, host: str, summary: RequestSummary) -> None:
        if self._trail:
            method = summary.method[:_MAX_METHOD_CHARS]
            self._trail.credential_used(lease.name, lease.job, host, method, summary.path)

    def reached(self, host: str) -> None:
        for stats in self._collecting:
            stats.add("reached", host)

    def denied(self, host: str, error: DeniedError) -> None:
        if self._trail:
            self._trail.egress(host, "denied", reason=error.rule)
        for stats in self._collecting:
            stats.add("denied", host)
            stats.explain(host, error)

    def suspected(self, host: str, error: DeniedError) -> None:
        """A denial only for a job that never reaches the host, since clients also open spares."""
        for stats in self._collecting:
            stats.suspect(host, error)

    def failed(self, host: str, why: str) -> None:
        if self._trail:
            self._trail.egress(host, "failed", reason=why)
        for stats in self._collecting:
            stats.add("failed", f"{host}: {why}")
