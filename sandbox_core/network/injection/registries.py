"""The tokens that a container registry gives for a login, or to anyone. No I/O.

A registry answers 401 and names a realm, at which the client fetches a token for what it wants.
That token is a secret that would outlive the job, so the guest gets a placeholder for it too. The
proxy then also knows that it is no key of the guest's own.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from typing import TypeVar
from urllib.parse import parse_qsl

from policies.credentials.tables import Credential
from policies.network.paths import plain_path
from policies.network.route import DeniedError, EgressRoute, RequestSummary
from sandbox_core.credentials.issuer import MAX_FIELD_CHARS
from sandbox_core.credentials.lease import Lease, new_placeholder
from sandbox_core.network.host_settings.urls import SettingError, parse_url
from sandbox_core.network.http import OutageError
from sandbox_core.network.messages import CONTENT_CHECKSUMS, UpstreamResponse, body_of, read_ahead

_MAX_REALMS = 32
_MAX_TOKENS = 256
_MAX_GRANT_BYTES = 64 * 1024

REALM = re.compile(rb'Bearer +(?:\w+="[^"\\]*" *, *)*?realm="([!#-~]+)"', re.IGNORECASE)
# With any other, the guest might be signing in as somebody else.
_PARAMETERS = {"account", "client_id", "offline_token", "scope", "service"}
_SCOPE = re.compile(r"\b(repository|registry)(\(\w*\))?:\S+:")
_TOKEN_FIELDS = ("token", "access_token")
# Not `refresh_token`, which lasts.
_PLAIN_FIELDS = ("expires_in", "issued_at")

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


@dataclass(frozen=True, eq=False)
class RegistryToken:
    value: str = field(repr=False)
    # What it was given for. None if anyone may have it.
    lease: Lease | None
    # It may go to the hosts of these.
    credentials: tuple[Credential, ...]


class Registries:
    """What one machine has learnt of them. The oldest is forgotten first."""

    def __init__(self) -> None:
        self.tokens: dict[bytes, RegistryToken] = {}
        # By host, port and plain path: the path as the registry wrote it, and its credentials.
        self._realms: dict[tuple[str, int, str], tuple[str, tuple[Credential, ...]]] = {}

    def is_exchange(self, route: EgressRoute, summary: RequestSummary, lease: Lease | None) -> bool:
        """Whether it fetches a token. Raises DeniedError if the guest could get the real one."""
        place = route.host, route.port, plain_path(summary.path)
        path, credentials = self._realms.get(place, ("", ()))
        asked = parse_qsl(summary.query.replace(";", "&"))
        if not any(each in route.credentials for each in credentials):
            if lease and any(name == "scope" and _SCOPE.search(value) for name, value in asked):
                raise DeniedError(
                    f"the credential `{lease.name}` buys a registry's token only where a registry "
                    "among its hosts has said to",
                    "Request the registry's /v2/ first. If you did, ask the operator to add the "
                    "registry to the credential's `hosts`.",
                )
            return False
        is_plain = (summary.method, summary.path) == ("GET", path) and not summary.has_body
        if is_plain and not summary.overrides and all(name in _PARAMETERS for name, _ in asked):
            return True
        if lease is not None:
            raise DeniedError(
                f"the credential `{lease.name}` buys a registry's token only with a plain GET",
                "Use a registry client, such as docker or skopeo.",
            )
        return False

    async def learn(
        self, route: EgressRoute, summary: RequestSummary, response: UpstreamResponse
    ) -> UpstreamResponse:
        """Only the registry says where its tokens come from. A file there could hold anyone's."""
        if response.status != HTTPStatus.UNAUTHORIZED or not summary.path.startswith("/v2/"):
            return response
        if found := REALM.match(response.header(b"www-authenticate")):
            with suppress(SettingError):
                realm = parse_url(found[1].decode("ascii"))
                place = realm.host, realm.port, plain_path(realm.path)
                _remember(self._realms, place, (realm.path, route.credentials), _MAX_REALMS)
        return response

    async def exchange(
        self, route: EgressRoute, lease: Lease | None, response: UpstreamResponse
    ) -> UpstreamResponse:
        """The answer to such a fetch, with a placeholder for its token. Raises OutageError."""
        is_success = HTTPStatus.OK <= response.status < HTTPStatus.MULTIPLE_CHOICES
        if response.body is None or not is_success:
            return response
        start = await read_ahead(response.body, _MAX_GRANT_BYTES)
        try:
            grant = json.loads(start[:_MAX_GRANT_BYTES])
            value = next(filter(None, map(grant.get, _TOKEN_FIELDS)), "")
            is_token = len(value) <= MAX_FIELD_CHARS and re.fullmatch(r"[!-~]+", value)
        except (ValueError, AttributeError, TypeError, RecursionError):
            is_token = False
        if not is_token:
            raise OutageError("the registry's answer holds no token that can be used")
        placeholder, token = new_placeholder(), RegistryToken(value, lease, route.credentials)
        _remember(self.tokens, placeholder.encode(), token, _MAX_TOKENS)
        plain = {name: grant[name] for name in _PLAIN_FIELDS if name in grant}
        body = json.dumps(dict.fromkeys(_TOKEN_FIELDS, placeholder) | plain).encode()
        headers = response.headers_for(len(body), *CONTENT_CHECKSUMS)
        return replace(response, headers=headers, body=body_of(body))


def _remember(known: dict[_Key, _Value], key: _Key, value: _Value, most: int) -> None:
    known[key] = value
    if len(known) > most:
        del known[next(iter(known))]
