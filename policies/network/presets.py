"""Presets: named, read-only ways to a package registry or to GitHub."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote

PRESET_NAMES = ("@apt", "@github", "@npm", "@pip")
# Those that follow this host's own settings.
MIRROR_PRESETS = ("@apt", "@npm", "@pip")

# What a guest calls the host's `localhost`, since that name would not leave the guest.
HOST_LOOPBACK = "localhost.firecell.internal"

_GIT_FETCH = re.compile(r"/[\w.-]+/[\w.-]+/git-upload-pack")
# Where registries hand a signed-in caller its password or a token: Artifactory's, and npm's.
_HANDS_OUT_LOGINS = re.compile(
    r"/api/(security|npm/auth)(/|$)|/api/npm/[^/]+/auth/(?!-/)[^/]|/-/(npm/v1/(tokens|user)|user/)"
)


@dataclass(frozen=True)
class Source:
    """One place that a preset may read: GET and HEAD, with no body, under `path_prefix`."""

    # As the guest names it, in the form of `parse_host`.
    host: str
    port: int
    tls: bool
    path_prefix: str = "/"
    # Whether it comes from the host's own settings, and so may have a private address.
    is_mirror: bool = False
    # The host's own name for it, where that is not `host`.
    real_host: str | None = None
    # The value of an `Authorization` header, which only the proxy ever has.
    authorization: str | None = field(default=None, repr=False)
    serves_git: bool = False
    # Whether only an index's pages name it. Those may not point at this host itself.
    is_linked: bool = field(default=False, compare=False)

    def admits(self, method: str, path: str, query: str, *, has_body: bool) -> bool:
        if self.serves_git and method == "POST":
            return _GIT_FETCH.fullmatch(path) is not None
        # A push begins with this read. Refusing it here explains more than a password prompt.
        if self.serves_git and "git-receive-pack" in query:
            return False
        tidy_path = re.sub(r"(;[^/]*)?/+", "/", f"{unquote(path).lower()}/")
        if self.authorization and _HANDS_OUT_LOGINS.search(tidy_path):
            return False
        return method in ("GET", "HEAD") and not has_body and path.startswith(self.path_prefix)


Presets = Mapping[str, tuple[Source, ...]]

GITHUB = (
    Source("github.com", 443, tls=True, serves_git=True),
    *(
        Source(host, 443, tls=True)
        for host in (
            "api.github.com",
            "codeload.github.com",
            "raw.githubusercontent.com",
            "objects.githubusercontent.com",
            "release-assets.githubusercontent.com",
        )
    ),
)
