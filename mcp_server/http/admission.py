"""Letting a request in, and putting it out again if its token is revoked meanwhile."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import NoReturn, TypeVar

import anyio
from starlette.requests import Request

from mcp_server.http.allowances import Allowances
from mcp_server.http.auth.accounts import PREFIXES, Accounts, Token
from mcp_server.http.auth.oauth import BadTokenError, Claims, Issuer
from mcp_server.http.auth.principal import ANYONE, Principal
from mcp_server.http.exchanges import watched
from mcp_server.http.problems import HttpError
from mcp_server.http.settings import Settings
from policies.names import LOCAL_TENANT
from sandbox_core.api import Caller
from sandbox_core.api.catalog import CONSOLE_PATH
from sandbox_core.errors import policy_denied

METADATA_PATH = "/.well-known/oauth-protected-resource"
RECHECK_S = 2

_T = TypeVar("_T")


def principal_of(token: Token | None) -> Principal:
    if token is None or token.expires_at <= time.time():
        raise BadTokenError("The token is wrong, has expired or has been revoked.")
    caller = Caller(
        who=f"token:{token.id}", hosted=True, machine_id=token.machine_id, tools=token.tools
    )
    return Principal(token.tenant, caller, token.expires_at, token.id, caller.is_narrowed)


def _is_for_the_console(request: Request) -> bool:
    return bool(request.scope["path"].startswith(CONSOLE_PATH))


@dataclass(frozen=True)
class Admission:
    """Nothing is cached, so a revocation holds from the next request."""

    settings: Settings
    accounts: Accounts
    issuer: Issuer | None
    allowances: Allowances
    # Whom every request speaks for, if none needs a token.
    anyone: Principal = ANYONE

    async def identify(self, request: Request) -> Principal:
        given = request.headers.getlist("authorization")
        # With --no-auth too, only a console token shows that it is the operator who asks.
        offers_token = given and self.anyone is ANYONE and _is_for_the_console(request)
        if self.settings.no_auth and not offers_token:
            return self.anyone
        scheme, _, bearer = (given[0] if len(given) == 1 else "").partition(" ")
        if scheme.lower() != "bearer":
            raise self._challenge("Send one header `Authorization: Bearer TOKEN`.", was_sent=False)
        bearer = bearer.strip()
        try:
            if self.issuer is None or bearer.startswith(PREFIXES):
                return principal_of(await self.accounts.by_secret(bearer))
            return await self._by_claims(await self.issuer.verify(bearer))
        except BadTokenError as error:
            raise self._challenge(f"{error} Get another from the operator or issuer.") from None

    async def _by_claims(self, claims: Claims) -> Principal:
        # The operator's own machines and credentials are not an issuer's to give away.
        if claims.tenant == LOCAL_TENANT or not await self.accounts.has_tenant(claims.tenant):
            raise policy_denied(
                "Your token names a tenant that this server does not serve by OAuth. Ask the "
                "operator to add it with `firecell tenant set-policy`."
            )
        caller = Caller(who=f"oauth:{claims.subject}", hosted=True)
        return Principal(claims.tenant, caller, claims.expires_at)

    async def check(self, principal: Principal) -> None:
        if principal.token_id is not None:
            is_revoked = await self.accounts.by_id(principal.token_id) is None
        else:
            is_by_issuer = principal.expires_at is not None
            is_revoked = is_by_issuer and not await self.accounts.has_tenant(principal.tenant)
        if is_revoked:
            raise self._challenge("The token has been revoked. Get another.")

    async def run(
        self, request: Request, principal: Principal, work: Callable[[], Awaitable[None]]
    ) -> None:
        request.state.principal = principal
        if principal.caller.has_console_token and not _is_for_the_console(request):
            raise policy_denied("This token is only for the console. Make another for a program.")
        await self.allowances.spend_request(principal)
        with self.allowances.hold(principal, "requests"):
            request.state.is_admitted = True
            try:
                await self.until_revoked(principal, work)
            finally:
                request.state.is_admitted = False

    async def until_revoked(self, principal: Principal, work: Callable[[], Awaitable[_T]]) -> _T:
        """Expiry ends nothing that has begun, or a routine refresh would kill commands."""

        async def watch() -> NoReturn:
            while True:
                await anyio.sleep(RECHECK_S)
                await self.check(principal)

        return await watched(work, watch)

    def _challenge(self, message: str, *, was_sent: bool = True) -> HttpError:
        parameters = ['realm="firecell"', *(['error="invalid_token"'] if was_sent else [])]
        if self.settings.oauth is not None:
            parameters.append(f'resource_metadata="{self.settings.url}{METADATA_PATH}/mcp"')
        headers = {"WWW-Authenticate": f"Bearer {', '.join(parameters)}"}
        return HttpError(HTTPStatus.UNAUTHORIZED, "policy_denied", message, headers)
