"""The keys of `provider = "oauth2"`."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import Field

from policies.credentials.sources import ProviderUrl, SecretSource
from policies.credentials.tables import Credential
from policies.network.paths import plain_path
from policies.network.tables import matching

# RFC 6749, section 3.3.
_SCOPE = matching(
    r"[!#-\[\]-~]+", "is not a scope", "Write one in each entry, with no spaces or quotes in it"
)


class OAuth2(Credential):
    provider: Literal["oauth2"]
    token_url: ProviderUrl
    client_id: str = Field(min_length=1)
    client_secret: SecretSource
    client_auth: Literal["client_secret_basic", "client_secret_post"] = "client_secret_basic"
    scopes: tuple[Annotated[str, _SCOPE], ...] = ()
    audience: str | None = Field(None, min_length=1)
    revocation_url: ProviderUrl | None = None

    def mints(self, method: str, path: str) -> bool:
        return plain_path(path) == plain_path(urlsplit(self.token_url).path)
