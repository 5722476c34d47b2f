"""The keys of `provider = "oauth2"`."""

import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from policies.credentials.endpoints import plain_path
from policies.credentials.sources import ProviderUrl, SecretSource
from policies.credentials.tables import Credential
from policies.network.tables import mistake


def _scope(text: str) -> str:
    # RFC 6749, section 3.3.
    if not re.fullmatch(r"[!#-\[\]-~]+", text.strip()):
        raise mistake("is not a scope", "Write one in each entry, with no spaces or quotes in it")
    return text.strip()


class OAuth2(Credential):
    provider: Literal["oauth2"]
    token_url: ProviderUrl
    client_id: str = Field(min_length=1)
    client_secret: SecretSource
    client_auth: Literal["client_secret_basic", "client_secret_post"] = "client_secret_basic"
    scopes: tuple[Annotated[str, AfterValidator(_scope)], ...] = ()
    audience: str | None = Field(None, min_length=1)
    revocation_url: ProviderUrl | None = None

    def mints(self, method: str, path: str) -> bool:
        return plain_path(path) == plain_path(urlsplit(self.token_url).path)
