"""API keys, and the access token of each sandbox.

An access token is signed, not stored. It names the key that asked for it and one machine by its
id, so it ends with either, and reaches neither a fork nor a later machine of the same name.
"""

import hmac
from dataclasses import dataclass, replace
from http import HTTPStatus

from starlette.requests import Request

from mcp_server.http.admission import Admission, principal_of
from mcp_server.http.auth.oauth import BadTokenError
from mcp_server.http.auth.principal import ANYONE, Principal
from mcp_server.http.e2b.errors import unsupported
from mcp_server.http.problems import HttpError

# No header holds a newline, so no name can pass for this.
_FOR_TRAFFIC = "traffic\n"


@dataclass(frozen=True)
class Access:
    _admission: Admission
    _signing_key: bytes

    async def by_api_key(self, http: Request) -> Principal:
        if self._admission.settings.no_auth:
            return ANYONE
        secret = _header(http, "X-API-KEY")
        try:
            return principal_of(await self._admission.accounts.by_secret(secret))
        except BadTokenError as error:
            raise _refused(f"{error} Get one from `firecell token create TENANT --e2b`.") from None

    def token_for(self, principal: Principal, name: str, machine_id: str) -> str:
        return self._signed(principal.token_id or "", name, machine_id)

    async def by_access_token(self, http: Request) -> tuple[str, Principal]:
        """The sandbox's name, and the key's principal with sight of that sandbox alone."""
        name, given = _header(http, "E2b-Sandbox-Id"), _header(http, "X-Access-Token")
        return await self._by_signature(name, given, name)

    def traffic_token_for(self, principal: Principal, name: str, machine_id: str) -> str:
        return self.token_for(principal, _FOR_TRAFFIC + name, machine_id)

    async def by_traffic_token(self, http: Request) -> tuple[str, Principal]:
        """For contexts, to which the SDKs send no access token. It passes for nothing else."""
        name, given = _header(http, "E2b-Sandbox-Id"), _header(http, "E2B-Traffic-Access-Token")
        return await self._by_signature(name, given, _FOR_TRAFFIC + name)

    async def _by_signature(self, name: str, given: str, subject: str) -> tuple[str, Principal]:
        key_id, machine_id, *_ = *given.split(".", 2), ""
        wanted = self._signed(key_id, subject, machine_id)
        if not hmac.compare_digest(given.encode(), wanted.encode()):
            raise _refused("The access token is not this sandbox's. Connect to it again.")
        principal = ANYONE
        if not self._admission.settings.no_auth:
            try:
                principal = principal_of(await self._admission.accounts.by_id(key_id))
            except BadTokenError:
                raise _refused(
                    "The API key that connected to this sandbox has expired or been revoked. "
                    "Connect again with another."
                ) from None
        return name, meant_for(principal, machine_id)

    def _signed(self, key_id: str, name: str, machine_id: str) -> str:
        text = "\n".join((key_id, name, machine_id)).encode()
        return f"{key_id}.{machine_id}.{hmac.digest(self._signing_key, text, 'sha256').hex()}"


def meant_for(principal: Principal, machine_id: str) -> Principal:
    """It keeps the key's own share of the allowances, since all of a program's work goes here."""
    caller = principal.caller.model_copy(update={"meant_machine_id": machine_id})
    return replace(principal, caller=caller)


def _header(http: Request, name: str) -> str:
    if len(given := http.headers.getlist(name)) != 1:
        if "signature" in http.query_params:
            # Such a URL names its sandbox only in its host, which here is the same for all.
            raise unsupported("signed URLs", "Use the SDK's `files`, or a transfer URL.")
        raise _refused(f"Send one header `{name}`.")
    return given[0]


def _refused(message: str) -> HttpError:
    return HttpError(HTTPStatus.UNAUTHORIZED, "policy_denied", message)
