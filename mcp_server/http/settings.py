"""The flags of `firecell serve`, checked against each other."""

import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from mcp_server.http.auth.oauth import OAuthSettings
from policies.urls import is_safe_url
from sandbox_core.config import IngressSite
from sandbox_core.errors import invalid_argument
from sandbox_core.system.addresses import Address
from sandbox_core.system.tls import server_context

_ORIGIN = re.compile(r"(https?)://([a-z0-9.-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?/?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}


@dataclass(frozen=True)
class Flags:
    listen: str
    public_url: str | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    no_auth: bool = False
    oauth_issuer: str | None = None
    oauth_jwks_url: str | None = None
    oauth_audience: str | None = None
    oauth_tenant_claim: str = "tenant"
    cluster: str | None = None

    def address(self) -> Address:
        try:
            address = Address.parse(self.listen)
        except ValueError as error:
            raise invalid_argument(f"--listen {error}.") from None
        if self.no_auth and (not address.is_loopback or self.public_url or self.oauth_issuer):
            raise invalid_argument(
                "--no-auth works only on loopback, with no --public-url or OAuth. Listen on "
                "127.0.0.1, or leave it out and run `firecell token create`."
            )
        return address


@dataclass(frozen=True)
class Settings:
    # The origin at which clients reach it.
    url: str
    tls: ssl.SSLContext | None
    no_auth: bool
    oauth: OAuthSettings | None
    # The address of Ray's head.
    cluster: str | None = None

    @classmethod
    def of(cls, flags: Flags, bound: Address, site: IngressSite | None) -> "Settings":
        """Blocks."""
        tls = _tls(flags)
        here = bound._replace(host="127.0.0.1") if bound.host in ("0.0.0.0", "::") else bound  # noqa: S104
        url = _origin(flags.public_url or f"{'https' if tls else 'http'}://{here}")
        if site is not None and f".{urlsplit(url).hostname}".endswith(f".{site.domain}"):
            raise invalid_argument(
                f"--public-url is within {site.domain}, where guests serve their own pages. Give "
                "one of the two another domain."
            )
        return cls(url, tls, flags.no_auth, _oauth(flags, url), flags.cluster)


def _origin(url: str) -> str:
    if (found := _ORIGIN.fullmatch(url.lower())) is None:
        raise invalid_argument(
            "--public-url must be like https://firecell.example.com, with no path."
        )
    scheme, host, port = found.groups()
    return f"{scheme}://{host}" + ("" if port in (None, _DEFAULT_PORTS[scheme]) else f":{port}")


def _tls(flags: Flags) -> ssl.SSLContext | None:
    if flags.tls_cert is None and flags.tls_key is None:
        return None
    if flags.tls_cert is None or flags.tls_key is None:
        raise invalid_argument("Give both --tls-cert and --tls-key, or neither.")
    try:
        return server_context(flags.tls_cert, flags.tls_key)
    except OSError as error:
        raise invalid_argument(f"{error}.") from None


def _oauth(flags: Flags, url: str) -> OAuthSettings | None:
    if (issuer := flags.oauth_issuer) is None:
        if flags.oauth_jwks_url or flags.oauth_audience:
            raise invalid_argument("The other OAuth flags need --oauth-issuer.")
        return None
    if not all(map(is_safe_url, filter(None, (issuer, flags.oauth_jwks_url)))):
        raise invalid_argument(
            "--oauth-issuer and --oauth-jwks-url must be https:// URLs, unless on loopback."
        )
    audiences = (flags.oauth_audience,) if flags.oauth_audience else (f"{url}/mcp", url, f"{url}/")
    return OAuthSettings(issuer, audiences, flags.oauth_tenant_claim, flags.oauth_jwks_url)
