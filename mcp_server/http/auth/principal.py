"""From a bearer token to whom it speaks for."""

import time
from dataclasses import dataclass

from mcp_server.http.auth.accounts import PREFIX, Accounts
from mcp_server.http.auth.oauth import BadTokenError, Issuer
from policies.names import LOCAL_TENANT
from sandbox_core.api import Caller
from sandbox_core.errors import FirecellError


@dataclass(frozen=True)
class Principal:
    tenant: str
    caller: Caller
    expires_at: float | None = None
    # If it is one of firecell's own.
    token_id: str | None = None
    # Whether the token itself is. `caller` is narrowed further for a copy.
    is_narrowed: bool = False


ANYONE = Principal(LOCAL_TENANT, Caller(who="http:no-auth", hosted=True))


class Authenticator:
    """Nothing is cached, so a revocation holds from the next request."""

    def __init__(self, accounts: Accounts, issuer: Issuer | None) -> None:
        self._accounts = accounts
        self._issuer = issuer

    async def identify(self, bearer: str) -> Principal:
        """Raises BadTokenError or FirecellError."""
        if self._issuer is not None and not bearer.startswith(PREFIX):
            return await self._by_issuer(self._issuer, bearer)
        token = await self._accounts.by_secret(bearer)
        if token is None or token.expires_at <= time.time():
            raise BadTokenError("The token is wrong, has expired or has been revoked.")
        caller = Caller(
            who=f"token:{token.id}", hosted=True, machine_id=token.machine_id, tools=token.tools
        )
        return Principal(token.tenant, caller, token.expires_at, token.id, caller.is_narrowed)

    async def _by_issuer(self, issuer: Issuer, bearer: str) -> Principal:
        claims = await issuer.verify(bearer)
        # The operator's own machines and credentials are not an issuer's to give away.
        if claims.tenant == LOCAL_TENANT or not await self._accounts.has_tenant(claims.tenant):
            raise FirecellError(
                "policy_denied",
                "Your token names a tenant that this server does not serve by OAuth. Ask the "
                "operator to add it with `firecell tenant set-policy`.",
            )
        caller = Caller(who=f"oauth:{claims.subject}", hosted=True)
        return Principal(claims.tenant, caller, claims.expires_at)

    async def is_revoked(self, principal: Principal) -> bool:
        if principal.token_id is not None:
            return await self._accounts.by_id(principal.token_id) is None
        is_by_issuer = principal.expires_at is not None
        return is_by_issuer and not await self._accounts.has_tenant(principal.tenant)
