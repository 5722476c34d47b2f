"""Making and revoking the tokens that are limited to one machine."""

import math
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import anyio

from mcp_server.http.auth.accounts import Accounts
from mcp_server.http.auth.principal import Principal
from sandbox_core.api import Host, hosted
from sandbox_core.api.base import Result
from sandbox_core.api.daemon import IdentifyMachine
from sandbox_core.audit.auditor import Auditor
from sandbox_core.errors import FirecellError


@dataclass(frozen=True)
class Tokens:
    host: Host
    accounts: Accounts
    auditor: Auditor
    no_auth: bool

    async def manage(
        self, principal: Principal, request: hosted.CreateToken | hosted.RevokeToken
    ) -> Result:
        try:
            principal.caller.check_whole_tenant("manage tokens")
            principal.caller.check_tool(request.operation)
            with anyio.CancelScope(shield=True):  # So that none is made without its record.
                if isinstance(request, hosted.CreateToken):
                    result = await self._create(principal, request)
                else:
                    result = await self._revoke(principal, request)
        except FirecellError as error:
            if self.auditor.has_room(principal.tenant):
                self._record(principal, "call", operation=request.operation, outcome=error.code)
            raise
        return result

    async def _create(self, principal: Principal, request: hosted.CreateToken) -> Result:
        self.auditor.check_room(principal.tenant)
        identity = await self.host.call(
            principal.tenant, IdentifyMachine(machine=request.machine), caller=principal.caller
        )
        if self.no_auth:
            raise FirecellError(
                "policy_denied", "With --no-auth a token would limit nobody. Serve without it."
            )
        secret, token = await self.accounts.create_token(
            principal.tenant,
            min(time.time() + request.lifetime_s, principal.expires_at or math.inf),
            machine=request.machine,
            machine_id=identity.machine_id,
            tools=request.tools,
            parent_id=principal.token_id,
        )
        self._record(principal, "token_created", **token.for_the_record())
        expires_at = datetime.fromtimestamp(int(token.expires_at), UTC)
        return hosted.NewToken(id=token.id, token=secret, expires_at=expires_at)

    async def _revoke(self, principal: Principal, request: hosted.RevokeToken) -> Result:
        token = await self.accounts.by_id(request.id)
        if token is None or token.tenant != principal.tenant or token.machine_id is None:
            raise FirecellError(
                "not_found", f"You have no token `{request.id}` for a machine; it may have expired."
            )
        await self.accounts.revoke(token.id)
        self._record(principal, "token_revoked", token=token.id)
        return Result()

    def _record(self, principal: Principal, event: str, **fields: Any) -> None:
        whose = {"tenant": principal.tenant, "who": principal.caller.who}
        self.auditor.record(event, whose | fields)
