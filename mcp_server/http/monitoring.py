"""`/healthz` and `/metrics`."""

import math
import time
from contextlib import suppress
from http import HTTPStatus

import anyio
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mcp_server.http import metrics
from mcp_server.http.auth.principal import Principal
from mcp_server.http.front import Front
from policies.names import LOCAL_TENANT
from sandbox_core.api import Caller
from sandbox_core.api.daemon import GetStatus
from sandbox_core.api.hosted import METRICS
from sandbox_core.api.reports import GetUsage, ListUsage
from sandbox_core.errors import FirecellError

_HEALTH_FRESH_S = 1
_HEALTH_TIMEOUT_S = 5


class Health:
    """Anybody may ask, so the daemon is asked at most once a second."""

    def __init__(self, front: Front) -> None:
        self._front = front
        self._asking = anyio.Lock()
        self._asked_at = -math.inf
        self._is_well = False

    async def answer(self, http: Request) -> Response:
        async with self._asking:
            if time.monotonic() - self._asked_at > _HEALTH_FRESH_S:
                self._is_well = False
                with anyio.move_on_after(_HEALTH_TIMEOUT_S), suppress(FirecellError):
                    status = await self._front.host.call(LOCAL_TENANT, GetStatus())
                    self._is_well = not status.audit_is_failing
                self._asked_at = time.monotonic()
        if self._is_well and not self._front.auditor.is_failing:
            return JSONResponse({"status": "ok"})
        return JSONResponse({"status": "unavailable"}, HTTPStatus.SERVICE_UNAVAILABLE)


async def scrape(front: Front, principal: Principal) -> Response:
    """The operator's own tenant sees the whole host, and any other only itself."""
    principal.caller.check_whole_tenant("see metrics")
    principal.caller.check_tool(METRICS)
    if principal.tenant == LOCAL_TENANT:
        status = await front.host.call(LOCAL_TENANT, GetStatus())
        listed = await front.host.call(LOCAL_TENANT, ListUsage(), caller=Caller(operator=True))
        text = front.metrics.of_host(status, listed.tenants)
    else:
        text = metrics.of_tenants([await front.host.call(principal.tenant, GetUsage())])
    return Response(text, media_type=metrics.MEDIA_TYPE)
