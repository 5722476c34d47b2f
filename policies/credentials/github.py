"""The keys of `provider = "github_app"`."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from policies.credentials.sources import BaseUrl, SecretSource
from policies.credentials.tables import Credential
from policies.network.paths import plain_path
from policies.network.tables import matching, mistake, requiring

_PUBLIC_API = "https://api.github.com"
# Release assets are uploaded to the third, and the last serves single files. GitHub's other
# download hosts are reached by a redirect that carries its own signature.
_PUBLIC_HOSTS = ("github.com", "api.github.com", "uploads.github.com", "raw.githubusercontent.com")
_MAX_REPOSITORIES = 500
_REPOSITORY = matching(
    r"[\w.-]+", "is not a repository's name", "Give the name alone, without its owner"
)
_NOT_EMPTY = requiring(
    bool, "is empty, which would grant all that the app has", "Name what is needed"
)

# Each gives a token, a key or a person access that lasts. Only the end of a path is matched: a
# repository is also /repositories/ID, and Enterprise Server puts /api/v3 before it.
_MINTING = re.compile(
    r"""/(
        actions/runners/(registration-token|remove-token|generate-jitconfig)
        | (repos/[^/]+/[^/]+|repositories/[^/]+)/(keys|transfer|(collaborators|invitations)/[^/]+)
        | (orgs|organizations)/[^/]+/(invitations|(teams/[^/]+/)?memberships/[^/]+)
        | user/(keys|gpg_keys|ssh_signing_keys)
        | installations/[^/]+/access_tokens
        | applications/[^/]+/token(/scoped)?
        | app-manifests/[^/]+/conversions
        | login/oauth/access_token
    )(\.\w+)?$""",
    re.VERBOSE,
)


def _app_id(written: Any) -> str:
    if type(written) not in (int, str) or not re.fullmatch(r"[\w.]+", str(written).strip()):
        raise mistake("is not an app's ID", "Give the App ID or Client ID from the app's settings")
    return str(written).strip()


class GitHubApp(Credential):
    provider: Literal["github_app"]
    app_id: Annotated[str, BeforeValidator(_app_id)]
    installation_id: int = Field(ge=1)
    private_key: SecretSource
    repositories: Annotated[
        tuple[Annotated[str, _REPOSITORY], ...], Field(max_length=_MAX_REPOSITORIES), _NOT_EMPTY
    ]
    permissions: Annotated[dict[str, Literal["read", "write", "admin"]], _NOT_EMPTY]
    api_url: BaseUrl = _PUBLIC_API
    # GitHub puts it in the links to a private file or archive, and takes it for nothing else.
    not_keys: tuple[str, ...] = Field(("token",), exclude=True)

    @classmethod
    def with_defaults(cls, written: dict[str, Any]) -> dict[str, Any]:
        """Another server's token must not go to github.com for want of `hosts`."""
        is_public = str(written.get("api_url", _PUBLIC_API)).rstrip("/") == _PUBLIC_API
        return {"hosts": list(_PUBLIC_HOSTS), **written} if is_public else written

    def mints(self, method: str, path: str) -> bool:
        return method not in ("GET", "HEAD") and _MINTING.search(plain_path(path)) is not None
