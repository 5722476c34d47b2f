"""The `Host` of one caller on HTTP. It has no workspace, and never opens a file for them."""

from dataclasses import dataclass
from typing import Any, cast

from mcp_server.http.admission import Admission
from mcp_server.http.allowances import Allowances
from mcp_server.http.auth.principal import Principal
from mcp_server.http.copies import Copies
from mcp_server.http.monitoring import Metrics
from mcp_server.http.problems import for_tenant
from mcp_server.http.tokens import Tokens
from sandbox_core.api import Host, hosted
from sandbox_core.api.base import MODEL, Caller, Request, ResultT
from sandbox_core.concurrency.progress import Progress, ignore_progress
from sandbox_core.errors import HostFaultError


@dataclass(frozen=True)
class TenantHost:
    host: Host
    copies: Copies
    tokens: Tokens
    admission: Admission
    allowances: Allowances
    metrics: Metrics
    principal: Principal

    async def call(
        self,
        tenant: str,
        request: Request[ResultT],
        progress: Progress = ignore_progress,
        caller: Caller = MODEL,
    ) -> ResultT:
        async def work() -> Any:
            match request:
                case hosted.OfferUpload() | hosted.OfferDownload():
                    return await self.copies.offer(self.principal, request, progress)
                case hosted.CreateToken() | hosted.RevokeToken():
                    return await self.tokens.manage(self.principal, request)
            return await self.host.call(tenant, request, progress, caller)

        try:
            with (
                self.metrics.timing(tenant, request.operation),
                self.allowances.hold(self.principal, "calls"),
            ):
                # Here too, since on the older protocol a call outlives the request that made it.
                return cast(ResultT, await self.admission.until_revoked(self.principal, work))
        except HostFaultError as fault:
            raise for_tenant(fault) from None
