"""`/healthz` and `/metrics`."""

import math
from contextlib import suppress
from http import HTTPStatus

import anyio
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Send

from mcp_server.http import metrics
from mcp_server.http.auth.principal import Principal
from policies.names import LOCAL_TENANT
from sandbox_core.api import Caller, Host
from sandbox_core.api.daemon import GetStatus
from sandbox_core.api.hosted import METRICS
from sandbox_core.api.reports import GetUsage, ListUsage
from sandbox_core.audit.auditor import Auditor
from sandbox_core.errors import FirecellError

_HEALTH_FRESH_S = 1
_HEALTH_TIMEOUT_S = 5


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


async def scrape(
    host: Host, counts: metrics.Metrics, http: Request, send: Send, principal: Principal
) -> None:
    """The operator's own tenant sees the whole host, and any other only itself."""
    principal.caller.check_whole_tenant("see metrics")
    principal.caller.check_tool(METRICS)
    if principal.tenant == LOCAL_TENANT:
        status = await host.call(LOCAL_TENANT, GetStatus())
        listed = await host.call(LOCAL_TENANT, ListUsage(), caller=Caller(operator=True))
        text = counts.of_host(status, listed.tenants)
    else:
        text = metrics.of_tenants([await host.call(principal.tenant, GetUsage())])
    await Response(text, media_type=metrics.MEDIA_TYPE)(http.scope, http.receive, send)
