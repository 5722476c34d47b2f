"""What a machine did on the network while a job ran. Unlike other effects, the host saw it."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from policies.network.route import DeniedError
from sandbox_core.api.jobs import NO_TRAFFIC, Denial, Traffic

MAX_LISTED_HOSTS = 20
MAX_LISTED_DENIALS = 5
_MAX_COUNTED_HOSTS = 1000
# A guest chooses the names, and could otherwise fill a result with long ones.
_MAX_LIST_CHARS = 800


class Tally:
    def __init__(self) -> None:
        self._hosts: dict[str, dict[str, None]] = {"reached": {}, "denied": {}, "failed": {}}
        self._denials: dict[tuple[str, str], Denial] = {}

    def add(self, kind: str, text: str) -> None:
        if len(self._hosts[kind]) < _MAX_COUNTED_HOSTS:
            self._hosts[kind][text] = None

    def explain(self, host: str, error: DeniedError) -> None:
        if len(self._denials) < MAX_LISTED_DENIALS:
            self._denials[host, error.rule] = Denial(
                host=host, rule=error.rule, remedy=error.remedy
            )

    def traffic(self) -> Traffic:
        if not any(self._hosts.values()):
            return NO_TRAFFIC
        denials = list(self._denials.values())
        lengths = [len(each.host + each.rule + each.remedy) for each in denials]
        fields: dict[str, object] = {"denials": denials[: _fitting(lengths, 2 * _MAX_LIST_CHARS)]}
        for kind, hosts in self._hosts.items():
            first = list(hosts)[:MAX_LISTED_HOSTS]
            fields[f"hosts_{kind}"] = listed = first[: _fitting(map(len, first), _MAX_LIST_CHARS)]
            fields[f"more_hosts_{kind}"] = len(hosts) - len(listed)
        return Traffic.model_validate(fields)


def _fitting(lengths: Iterable[int], max_chars: int) -> int:
    """How many fit, from the start. The first always does."""
    return max(1, sum(total <= max_chars for total in itertools.accumulate(lengths)))


class Witness:
    """The host cannot tell which process opened a connection, so every running job is told."""

    def __init__(self) -> None:
        self._tallies: set[Tally] = set()

    @contextmanager
    def telling(self, tally: Tally) -> Iterator[None]:
        self._tallies.add(tally)
        try:
            yield
        finally:
            self._tallies.discard(tally)

    def reached(self, host: str) -> None:
        for tally in self._tallies:
            tally.add("reached", host)

    def denied(self, host: str, error: DeniedError) -> None:
        for tally in self._tallies:
            tally.add("denied", host)
            tally.explain(host, error)

    def failed(self, host: str, why: str) -> None:
        for tally in self._tallies:
            tally.add("failed", f"{host}: {why}")
