"""The keys of `provider = "vault"`."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from policies.credentials.sources import BaseUrl, SecretSource
from policies.credentials.tables import Credential
from policies.network.paths import plain_path
from policies.network.tables import matching, mistake

# For a secret that is itself a Vault token. A namespace may follow /v1. Vault takes several
# methods for one operation, so none is exempt.
_MINTING = re.compile(
    r"""/v1/(.+/)?(
        auth/token/(create|create-orphan|renew|renew-self|renew-accessor)
        | auth/.+/(login|secret-id|custom-secret-id)
        | identity/oidc/token
        | sys/wrapping/(wrap|rewrap)
    )(/.*)?""",
    re.VERBOSE | re.DOTALL,
)
_MAX_PATH_CHARS = 1024
_NAMESPACE = matching(r"[!-~]+", "is not a namespace", "Write one such as team or team/project")


def _path(text: str) -> str:
    path = text.strip().strip("/")
    if path.startswith("v1/") or "?" in path or {"", ".", ".."} & set(path.split("/")):
        raise mistake(
            "is not a path in Vault", "Write one such as database/creds/reader, without /v1/"
        )
    return path


class Vault(Credential):
    provider: Literal["vault"]
    url: BaseUrl
    token: SecretSource
    path: Annotated[str, AfterValidator(_path)]
    namespace: Annotated[str, _NAMESPACE] | None = None
    # With these, even if there are none, the path is written to and not read.
    parameters: dict[str, Any] | None = None

    def mints(self, method: str, path: str) -> bool:
        path = plain_path(path)
        if not path.startswith("/v1/"):
            return False
        # The pattern backtracks, and the path is a guest's.
        return len(path) > _MAX_PATH_CHARS or _MINTING.fullmatch(path) is not None
