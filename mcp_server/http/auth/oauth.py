"""JWTs from the operator's authorization server. firecell is only a resource server."""

import json
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import anyio
import httpx2
import jwt

from policies.names import is_name
from policies.urls import is_safe_url
from sandbox_core.errors import HostFaultError

logger = logging.getLogger(__name__)

# None that is keyed by a shared secret, for which a public key could be passed off.
ALGORITHMS = (
    *("RS256", "RS384", "RS512"),
    *("PS256", "PS384", "PS512"),
    *("ES256", "ES384", "ES512"),
    "EdDSA",
)
KEYS_FRESH_S = 300
# While the issuer cannot be reached. A key that it has withdrawn works for at most this long.
KEYS_USABLE_S = 3600
# Anybody can send a token with an unknown key id.
FETCH_AT_MOST_EVERY_S = 10
_FETCH_TIMEOUT_S = 10
_MAX_DOCUMENT_BYTES = 1024 * 1024
_MAX_SUBJECT_CHARS = 255
_MIN_RSA_BITS = 2048
_CLOCK_SKEW_S = 30
_FETCH_FAULTS = (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError, ValueError, RecursionError)


class BadTokenError(Exception):
    """The message is for the caller, and never quotes the token."""


class Claims(NamedTuple):
    tenant: str
    subject: str
    expires_at: float


@dataclass(frozen=True)
class OAuthSettings:
    issuer: str
    audiences: tuple[str, ...]
    tenant_claim: str
    # None if the issuer's metadata is to say.
    jwks_url: str | None


@dataclass(eq=False, repr=False)
class Issuer:
    _settings: OAuthSettings
    _http: httpx2.AsyncClient
    _clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self._keys: list[dict[str, Any]] = []
        self._fetched_at = self._tried_at = -math.inf
        self._fetching = anyio.Lock()

    async def verify(self, token: str) -> Claims:
        """Raises BadTokenError, or HostFaultError if the issuer's keys cannot be had."""
        try:
            header = jwt.get_unverified_header(token)
            if header.get("alg") not in ALGORITHMS:
                raise BadTokenError("The token is not signed in a way that this server accepts.")
            claims = jwt.decode(
                token,
                await self._key(header.get("kid"), header["alg"]),
                algorithms=[header["alg"]],
                issuer=[self._settings.issuer],
                audience=self._settings.audiences,
                leeway=_CLOCK_SKEW_S,
                options={"require": ["exp", "iss", "aud", "sub"]},
            )
            expires_at = float(claims["exp"])
        except jwt.InvalidAudienceError:
            raise BadTokenError("The token is meant for another server.") from None
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError):
            raise BadTokenError("The token is wrong or has expired.") from None
        if expires_at <= time.time():
            raise BadTokenError("The token is wrong or has expired.")
        tenant = claims.get(self._settings.tenant_claim)
        if not isinstance(tenant, str) or not is_name(tenant):
            raise BadTokenError("The token has no claim that names a tenant.")
        return Claims(tenant, claims["sub"][:_MAX_SUBJECT_CHARS], expires_at)

    async def _key(self, key_id: object, algorithm: str) -> jwt.PyJWK:
        known = self._find(key_id, algorithm) and self._age_s() < KEYS_USABLE_S
        if not known or (self._age_s() > KEYS_FRESH_S and not self._fetching.locked()):
            await self._refresh()
        if self._age_s() >= KEYS_USABLE_S:
            raise HostFaultError("not_ready", "The OAuth issuer's keys could not be fetched.")
        if (key := self._find(key_id, algorithm)) is None:
            raise BadTokenError("The token is not signed by a key of this server's issuer.")
        return key

    def _age_s(self) -> float:
        return self._clock() - self._fetched_at

    def _find(self, key_id: object, algorithm: str) -> jwt.PyJWK | None:
        for data in self._keys:
            is_named = data.get("kid") == key_id or (key_id is None and len(self._keys) == 1)
            if is_named and data.get("alg", algorithm) == algorithm:
                with suppress(jwt.PyJWTError, ValueError, TypeError):
                    key = jwt.PyJWK(data, algorithm)
                    if data.get("kty") != "RSA" or key.key.key_size >= _MIN_RSA_BITS:
                        return key
        return None

    async def _refresh(self) -> None:
        async with self._fetching:
            if self._clock() - self._tried_at < FETCH_AT_MOST_EVERY_S:
                return
            try:
                with anyio.fail_after(_FETCH_TIMEOUT_S, shield=True):
                    keys = (await self._get(await self._jwks_url())).get("keys")
                if not isinstance(keys, list):
                    raise ValueError("its JWKS has no `keys`")
                self._keys = [
                    k for k in keys if isinstance(k, dict) and k.get("use", "sig") == "sig"
                ]
                self._fetched_at = self._clock()
            except _FETCH_FAULTS as error:
                logger.error("Could not fetch the OAuth issuer's keys: %r", error)
            self._tried_at = self._clock()

    async def _jwks_url(self) -> str:
        if self._settings.jwks_url is not None:
            return self._settings.jwks_url
        issuer = urlsplit(self._settings.issuer)
        origin, path = f"{issuer.scheme}://{issuer.netloc}", issuer.path.rstrip("/")
        for url in (
            f"{origin}/.well-known/oauth-authorization-server{path}",
            f"{origin}{path}/.well-known/openid-configuration",
        ):
            with suppress(httpx2.HTTPStatusError, json.JSONDecodeError):
                metadata = await self._get(url)
                found = str(metadata.get("jwks_uri"))
                if metadata.get("issuer") == self._settings.issuer and is_safe_url(found):
                    return found
        raise ValueError("no metadata names this issuer and an https `jwks_uri`")

    async def _get(self, url: str) -> dict[str, Any]:
        body = bytearray()
        async with self._http.stream("GET", url) as response:
            response.raise_for_status()
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > _MAX_DOCUMENT_BYTES:
                    raise ValueError(f"{url} is too large")
        if not isinstance(document := json.loads(body), dict):
            raise ValueError(f"{url} is not a JSON object")
        return document
