"""The `Host` of one caller on HTTP. It has no workspace, and never opens a file for them."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, cast

import anyio

from mcp_server.http.admission import Admission
from mcp_server.http.auth.principal import Principal
from mcp_server.http.copies import Copies
from mcp_server.http.monitoring import Metrics
from mcp_server.http.problems import for_tenant
from sandbox_core.api import Host, hosted
from sandbox_core.api.base import MODEL, Caller, Request, Result, ResultT
from sandbox_core.api.daemon import IdentifyMachine
from sandbox_core.audit.auditor import Auditor
from sandbox_core.concurrency.progress import Progress, ignore_progress
from sandbox_core.errors import FirecellError, HostFaultError, not_found, policy_denied


@dataclass(frozen=True)
class TenantHost:
    host: Host
    copies: Copies
    auditor: Auditor
    admission: Admission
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
                    return await self._manage_tokens(request)
            return await self.host.call(tenant, request, progress, caller)

        try:
            with (
                self.metrics.timing(tenant, request.operation),
                self.admission.allowances.hold(self.principal, "calls"),
            ):
                # Here too, since on the older protocol a call outlives the request that made it.
                return cast(ResultT, await self.admission.until_revoked(self.principal, work))
        except HostFaultError as fault:
            raise for_tenant(fault) from None

    async def _manage_tokens(self, request: hosted.CreateToken | hosted.RevokeToken) -> Result:
        """Those that are limited to one machine."""
        try:
            self.principal.caller.check_whole_tenant("manage tokens")
            self.principal.caller.check_tool(request.operation)
            with anyio.CancelScope(shield=True):  # So that none is made without its record.
                if isinstance(request, hosted.CreateToken):
                    result = await self._create_token(request)
                else:
                    result = await self._revoke_token(request.id)
        except FirecellError as error:
            if self.auditor.has_room(self.principal.tenant):
                self._record("call", operation=request.operation, outcome=error.code)
            raise
        return result

    async def _create_token(self, request: hosted.CreateToken) -> Result:
        principal, asked = self.principal, IdentifyMachine(machine=request.machine)
        self.auditor.check_room(principal.tenant)
        identity = await self.host.call(principal.tenant, asked, caller=principal.caller)
        if self.admission.settings.no_auth:
            raise policy_denied("With --no-auth a token would limit nobody. Serve without it.")
        secret, token = await self.admission.accounts.create_token(
            principal.tenant,
            min(time.time() + request.lifetime_s, principal.expires_at or math.inf),
            machine=request.machine,
            machine_id=identity.machine_id,
            tools=request.tools,
            parent_id=principal.token_id,
        )
        self._record("token_created", **token.for_the_record())
        expires_at = datetime.fromtimestamp(int(token.expires_at), UTC)
        return hosted.NewToken(id=token.id, token=secret, expires_at=expires_at)

    async def _revoke_token(self, token_id: str) -> Result:
        token = await self.admission.accounts.by_id(token_id)
        if token is None or token.tenant != self.principal.tenant or token.machine_id is None:
            raise not_found(f"You have no token `{token_id}` for a machine; it may have expired.")
        await self.admission.accounts.revoke(token.id)
        self._record("token_revoked", token=token.id)
        return Result()

    def _record(self, event: str, **fields: Any) -> None:
        whose = {"tenant": self.principal.tenant, "who": self.principal.caller.who}
        self.auditor.record(event, whose | fields)


HostFor = Callable[[Principal], TenantHost]
