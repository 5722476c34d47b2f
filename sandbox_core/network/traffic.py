"""What a machine did on the network while a job ran. Unlike other effects, the host saw it."""

from collections.abc import Iterator
from contextlib import contextmanager

from policies.network.route import DeniedError
from sandbox_core.api.jobs import Denial, Traffic

MAX_LISTED_HOSTS = 20
MAX_LISTED_DENIALS = 5
_MAX_COUNTED_HOSTS = 1000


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
        fields: dict[str, object] = {"denials": list(self._denials.values())}
        for kind, hosts in self._hosts.items():
            fields[f"hosts_{kind}"] = list(hosts)[:MAX_LISTED_HOSTS]
            fields[f"more_hosts_{kind}"] = max(0, len(hosts) - MAX_LISTED_HOSTS)
        return Traffic.model_validate(fields)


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
