"""`/healthz`, and `/metrics`: the server counts its requests, and asks the daemon for the rest."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

import anyio
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Send

from mcp_server.http.auth.principal import Principal
from policies.names import LOCAL_TENANT
from sandbox_core.api import Caller, Host
from sandbox_core.api.daemon import DaemonStatus, GetStatus
from sandbox_core.api.hosted import METRICS
from sandbox_core.api.reports import GetUsage, ListUsage, Usage
from sandbox_core.audit.auditor import Auditor
from sandbox_core.errors import FirecellError

_HEALTH_FRESH_S = 1
_HEALTH_TIMEOUT_S = 5
_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MIB = 2**20
_BUCKETS_S = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 600)

_Series = dict[str, tuple[str, Callable[[Usage], float]]]
_GAUGES: _Series = {
    "machines": ("Machines.", lambda u: u.now.machines),
    "awake_machines": ("Machines that are running or paused.", lambda u: u.now.awake_machines),
    "vcpus": ("vCPUs of all machines.", lambda u: u.now.vcpus),
    "memory_bytes": ("Memory of all machines.", lambda u: u.now.memory_mib * _MIB),
    "saved_bytes": ("Checkpoints and snapshots.", lambda u: u.now.saved_bytes),
}
_COUNTERS: _Series = {
    "machine_seconds": (
        "Time that machines were awake this month.",
        lambda u: u.machine_hours * 3600,
    ),
    "machines_created": ("Machines made this month, forks too.", lambda u: u.machines_created),
    "commands": ("Commands started this month.", lambda u: u.commands),
    "uploaded_bytes": ("What machines sent out this month.", lambda u: u.uploaded_bytes),
}


class Health:
    """Anybody may ask, so the daemon is asked at most once a second."""

    def __init__(self, host: Host, auditor: Auditor) -> None:
        self._host = host
        self._auditor = auditor
        self._asking = anyio.Lock()
        self._asked_at = -math.inf
        self._is_well = False

    async def answer(self, http: Request) -> Response:
        async with self._asking:
            if anyio.current_time() - self._asked_at > _HEALTH_FRESH_S:
                self._is_well = False
                with anyio.move_on_after(_HEALTH_TIMEOUT_S), suppress(FirecellError):
                    status = await self._host.call(LOCAL_TENANT, GetStatus())
                    self._is_well = not status.audit_is_failing
                self._asked_at = anyio.current_time()
        if self._is_well and not self._auditor.is_failing:
            return JSONResponse({"status": "ok"})
        return JSONResponse({"status": "unavailable"}, HTTPStatus.SERVICE_UNAVAILABLE)


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        counter = partial(Counter, registry=self._registry)
        histogram = partial(Histogram, registry=self._registry, buckets=_BUCKETS_S)
        self._requests = counter("firecell_http_requests", "HTTP requests.", ["route", "status"])
        self._calls = counter(
            "firecell_calls", "Calls on HTTP.", ["tenant", "operation", "outcome"]
        )
        self._times = histogram(
            "firecell_call_seconds", "How long calls on HTTP took.", ["operation"]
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
            self._times.labels(operation).observe(time.monotonic() - started)

    async def scrape(self, host: Host, http: Request, send: Send, principal: Principal) -> None:
        """The operator's own tenant sees the whole host, and any other only itself."""
        principal.caller.check_whole_tenant("see metrics")
        principal.caller.check_tool(METRICS)
        if principal.tenant == LOCAL_TENANT:
            status = await host.call(LOCAL_TENANT, GetStatus())
            listed = await host.call(LOCAL_TENANT, ListUsage(), caller=Caller(operator=True))
            families = [*_of_host(status), *_of_tenants(listed.tenants), *self._registry.collect()]
        else:
            families = list(_of_tenants([await host.call(principal.tenant, GetUsage())]))
        text = generate_latest(_Fixed(families))
        await Response(text, media_type=_MEDIA_TYPE)(http.scope, http.receive, send)


def _of_host(status: DaemonStatus) -> list[Metric]:
    gauges = {
        "pooled_machines": ("Unused machines kept ready.", status.pooled),
        "awake_memory_bytes": ("Memory of awake machines.", status.awake_memory_mib * _MIB),
        "max_awake_memory_bytes": ("Its limit.", status.max_awake_memory_mib * _MIB),
        "audit_is_failing": ("1 while the audit log cannot be written.", status.audit_is_failing),
    }
    return [GaugeMetricFamily(f"firecell_host_{name}", *each) for name, each in gauges.items()]


def _of_tenants(usages: Sequence[Usage]) -> Iterator[Metric]:
    for kind, series in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
        for name, (meaning, value_of) in series.items():
            family = kind(f"firecell_{name}", meaning, labels=["tenant"])
            for usage in usages:
                family.add_metric([usage.tenant], value_of(usage))
            yield family


class _Fixed(NamedTuple):
    families: Sequence[Metric]

    def collect(self) -> Sequence[Metric]:
        return self.families
