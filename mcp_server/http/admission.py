"""Letting a request in, and putting it out again if its token is revoked meanwhile."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus

import anyio
from starlette.requests import Request

from mcp_server.http.allowances import Allowances
from mcp_server.http.auth.oauth import BadTokenError
from mcp_server.http.auth.principal import ANYONE, Authenticator, Principal
from mcp_server.http.problems import HttpError
from mcp_server.http.settings import Settings
from sandbox_core.concurrency.tasks import first_of

METADATA_PATH = "/.well-known/oauth-protected-resource"
RECHECK_S = 2


class Admission:
    def __init__(
        self, settings: Settings, authenticator: Authenticator, allowances: Allowances
    ) -> None:
        self._settings = settings
        self._authenticator = authenticator
        self._allowances = allowances

    async def identify(self, request: Request) -> Principal:
        if self._settings.no_auth:
            return ANYONE
        given = request.headers.getlist("authorization")
        scheme, _, bearer = (given[0] if len(given) == 1 else "").partition(" ")
        if scheme.lower() != "bearer":
            raise self._challenge("Send one header `Authorization: Bearer TOKEN`.", was_sent=False)
        try:
            return await self._authenticator.identify(bearer.strip())
        except BadTokenError as error:
            raise self._challenge(f"{error} Get another from the operator or issuer.") from None

    async def check(self, principal: Principal) -> None:
        if await self._authenticator.is_revoked(principal):
            raise self._challenge("The token has been revoked. Get another.")

    async def run(
        self, request: Request, principal: Principal, work: Callable[[], Awaitable[None]]
    ) -> None:
        request.state.principal = principal
        await self._allowances.spend_request(principal)
        with self._allowances.hold(principal, "requests"):
            request.state.is_admitted = True
            try:
                await self.until_revoked(principal, work)
            finally:
                request.state.is_admitted = False

    async def until_revoked(
        self, principal: Principal, work: Callable[[], Awaitable[None]]
    ) -> None:
        """Expiry ends nothing that has begun, or a routine refresh would kill commands."""

        async def watch() -> None:
            while True:
                await anyio.sleep(RECHECK_S)
                await self.check(principal)

        await first_of(work, watch)

    def _challenge(self, message: str, *, was_sent: bool = True) -> HttpError:
        parameters = ['realm="firecell"', *(['error="invalid_token"'] if was_sent else [])]
        if self._settings.oauth is not None:
            parameters.append(f'resource_metadata="{self._settings.url}{METADATA_PATH}/mcp"')
        headers = {"WWW-Authenticate": f"Bearer {', '.join(parameters)}"}
        return HttpError(HTTPStatus.UNAUTHORIZED, "policy_denied", message, headers)
