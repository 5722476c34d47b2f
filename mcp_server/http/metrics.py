"""Prometheus metrics. The server counts its own requests, and asks the daemon for the rest."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from sandbox_core.api.daemon import DaemonStatus
from sandbox_core.api.reports import Usage
from sandbox_core.errors import FirecellError

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MIB = 2**20
_BUCKETS_S = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 600)

_Series = dict[str, tuple[str, Callable[[Usage], float]]]
_TENANT_GAUGES: _Series = {
    "machines": ("Machines.", lambda u: u.now.machines),
    "awake_machines": ("Machines that are running or paused.", lambda u: u.now.awake_machines),
    "vcpus": ("vCPUs of all machines.", lambda u: u.now.vcpus),
    "memory_bytes": ("Memory of all machines.", lambda u: u.now.memory_mib * _MIB),
    "saved_bytes": ("Checkpoints and snapshots.", lambda u: u.now.saved_bytes),
}
_TENANT_COUNTERS: _Series = {
    "machine_seconds": (
        "Time that machines were awake this month.",
        lambda u: u.machine_hours * 3600,
    ),
    "machines_created": ("Machines made this month, forks too.", lambda u: u.machines_created),
    "commands": ("Commands started this month.", lambda u: u.commands),
    "uploaded_bytes": ("What machines sent out this month.", lambda u: u.uploaded_bytes),
}


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "firecell_http_requests", "HTTP requests.", ["route", "status"], registry=registry
        )
        self._calls = Counter(
            "firecell_calls",
            "Calls on HTTP.",
            ["tenant", "operation", "outcome"],
            registry=registry,
        )
        self._durations = Histogram(
            "firecell_call_seconds",
            "How long calls on HTTP took.",
            ["operation"],
            registry=registry,
            buckets=_BUCKETS_S,
        )

    def count_request(self, route: str, status: int) -> None:
        self._requests.labels(route, int(status)).inc()

    @contextmanager
    def timing(self, tenant: str, operation: str) -> Iterator[None]:
        started, outcome = time.monotonic(), "cancelled"
        try:
            yield
            outcome = "ok"
        except FirecellError as error:
            outcome = error.code
            raise
        finally:
            self._calls.labels(tenant, operation, outcome).inc()
            self._durations.labels(operation).observe(time.monotonic() - started)

    def of_host(self, status: DaemonStatus, usages: Sequence[Usage]) -> bytes:
        gauges = {
            "pooled_machines": ("Unused machines kept ready.", status.pooled),
            "awake_memory_bytes": ("Memory of awake machines.", status.awake_memory_mib * _MIB),
            "max_awake_memory_bytes": ("Its limit.", status.max_awake_memory_mib * _MIB),
            "audit_is_failing": (
                "1 while the audit log cannot be written.",
                status.audit_is_failing,
            ),
        }
        families = [GaugeMetricFamily(f"firecell_host_{n}", *each) for n, each in gauges.items()]
        return _text(families) + of_tenants(usages) + generate_latest(self._registry)


def of_tenants(usages: Sequence[Usage]) -> bytes:
    families: list[Metric] = []
    for kind, series in (
        (GaugeMetricFamily, _TENANT_GAUGES),
        (CounterMetricFamily, _TENANT_COUNTERS),
    ):
        for name, (meaning, value_of) in series.items():
            families.append(family := kind(f"firecell_{name}", meaning, labels=["tenant"]))
            for usage in usages:
                family.add_metric([usage.tenant], value_of(usage))
    return _text(families)


class _Fixed(NamedTuple):
    families: Sequence[Metric]

    def collect(self) -> Sequence[Metric]:
        return self.families


def _text(families: Sequence[Metric]) -> bytes:
    return generate_latest(_Fixed(families))
