"""The `Host` of one caller on HTTP. It has no workspace, and never opens a file for them."""

import math
import time
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, cast

import anyio

from mcp_server.http.auth.principal import Principal
from mcp_server.http.front import Front
from mcp_server.http.problems import for_tenant
from sandbox_core.api import hosted
from sandbox_core.api.base import MODEL, Caller, Request, Result, ResultT, User
from sandbox_core.api.daemon import IdentifyMachine
from sandbox_core.concurrency.progress import Progress, ignore_progress
from sandbox_core.errors import FirecellError, HostFaultError
from sandbox_core.workspace.guest_tree import GuestTree
from sandbox_core.workspace.tar import tar_in, tar_out

_HOW_TO_UPLOAD = "Nothing is copied until: tar -C DIRECTORY -c . | curl -fsS -T - TRANSFER_URL"
_HOW_TO_DOWNLOAD = "Nothing is copied until: curl -fsS TRANSFER_URL | tar -x -C NEW_DIRECTORY"


class TenantHost:
    def __init__(self, front: Front, principal: Principal) -> None:
        self._front = front
        self._principal = principal

    async def call(
        self,
        tenant: str,
        request: Request[ResultT],
        progress: Progress = ignore_progress,
        caller: Caller = MODEL,
    ) -> ResultT:
        results: list[Result] = []

        async def work() -> None:
            results.append(await self._carry_out(tenant, request, progress, caller))

        try:
            with (
                self._front.metrics.timing(tenant, request.operation),
                self._front.allowances.hold(self._principal, "calls"),
            ):
                # Here too, since on the older protocol a call outlives the request that made it.
                await self._front.admission.until_revoked(self._principal, work)
        except HostFaultError as fault:
            raise for_tenant(fault) from None
        return cast(ResultT, results[0])

    async def begin_copy(
        self, tool: str, machine: str, user: User, source: str, destination: str, via: str
    ) -> tuple[GuestTree, Principal]:
        principal = self._principal
        guest = GuestTree(self._front.host, principal.tenant, principal.caller, machine, user)
        return guest, replace(principal, caller=await guest.begin(tool, source, destination, via))

    async def _carry_out(
        self, tenant: str, request: Request[Any], progress: Progress, caller: Caller
    ) -> Result:
        match request:
            case hosted.OfferUpload() | hosted.OfferDownload():
                return await self._offer(request, progress)
            case hosted.CreateToken() | hosted.RevokeToken():
                return await self._manage_token(request)
        return cast(Result, await self._front.host.call(tenant, request, progress, caller))

    async def _offer(
        self, request: hosted.OfferUpload | hosted.OfferDownload, progress: Progress
    ) -> Result:
        guest, principal = await self.begin_copy(
            request.operation,
            request.machine,
            request.user,
            request.source,
            request.destination,
            "transfer_url",
        )
        fields: dict[str, Any]
        if isinstance(request, hosted.OfferUpload):
            await tar_in.find_destination(guest, request.destination)
            fields = {"files": 0, "size_bytes": 0, "sanitized": {}}
            fields |= {"skipped": [], "deleted": [], "conflicts": []}
            fields["notes"] = [_HOW_TO_UPLOAD]
        else:
            with self._front.allowances.hold(principal, "streams"):
                packing = await tar_out.plan(
                    guest, request.source, request.exclude, request.changed_only, progress
                )
            fields = dict(packing.account) | {"notes": [_HOW_TO_DOWNLOAD, *packing.account.notes]}
        url, expires_at = self._front.transfers.offer(principal, request)
        offer = {"transfer_url": url, "expires_at": datetime.fromtimestamp(int(expires_at), UTC)}
        return request.result_type().model_validate(fields | offer)

    async def _manage_token(self, request: hosted.CreateToken | hosted.RevokeToken) -> Result:
        try:
            self._principal.caller.check_whole_tenant("manage tokens")
            self._principal.caller.check_tool(request.operation)
            with anyio.CancelScope(shield=True):  # So that none is made without its record.
                if isinstance(request, hosted.CreateToken):
                    result: Result = await self._create_token(request)
                else:
                    result = await self._revoke_token(request)
        except FirecellError as error:
            if self._front.auditor.has_room(self._principal.tenant):
                self._record("call", operation=request.operation, outcome=error.code)
            raise
        return result

    async def _create_token(self, request: hosted.CreateToken) -> hosted.NewToken:
        principal = self._principal
        self._front.auditor.check_room(principal.tenant)
        identity = await self._front.host.call(
            principal.tenant, IdentifyMachine(machine=request.machine), caller=principal.caller
        )
        if self._front.settings.no_auth:
            raise FirecellError(
                "policy_denied", "With --no-auth a token would limit nobody. Serve without it."
            )
        secret, token = await self._front.accounts.create_token(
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

    async def _revoke_token(self, request: hosted.RevokeToken) -> Result:
        token = await self._front.accounts.by_id(request.id)
        if token is None or token.tenant != self._principal.tenant or token.machine_id is None:
            raise FirecellError(
                "not_found", f"You have no token `{request.id}` for a machine; it may have expired."
            )
        await self._front.accounts.revoke(token.id)
        self._record("token_revoked", token=token.id)
        return Result()

    def _record(self, event: str, **fields: Any) -> None:
        whose = {"tenant": self._principal.tenant, "who": self._principal.caller.who}
        self._front.auditor.record(event, whose | fields)
