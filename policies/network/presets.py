"""Presets: named, read-only ways to a package registry or to GitHub."""

import re
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import unquote

from policies.network import reads
from policies.network.path_tokens import alias, hide

# Those for which the proxy can sign in as this host does.
LOGIN_PRESETS = ("@apt", "@cargo", "@go", "@maven", "@npm", "@pip")
# Those that follow this host's own settings.
MIRROR_PRESETS = (*LOGIN_PRESETS, "@docker", "@huggingface")
# A policy can define more.
PRESET_NAMES = tuple(sorted((*MIRROR_PRESETS, "@github")))

# For a client that will not ask without a token. The proxy drops it, and signs in itself.
LOGIN_PLACEHOLDER = "firecell-signs-in"

# What a guest calls the host's `localhost`, since that name would not leave the guest.
HOST_LOOPBACK = "localhost.firecell.internal"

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
    # With aliases for `path_tokens`.
    path_prefix: str = "/"
    # Whether it comes from the host's own settings, and so may have a private address.
    is_mirror: bool = False
    # The host's own name for it, where that is not `host`.
    real_host: str | None = None
    # The value of an `Authorization` header, which only the proxy ever has.
    authorization: str | None = field(default=None, repr=False)
    # Which reads by POST it also admits.
    api: reads.Api | None = field(default=None, compare=False)
    # Whether only an index's pages name it. Those may not point at this host itself.
    is_linked: bool = field(default=False, compare=False)
    # The secrets in the mirror's paths, which only the proxy ever has.
    path_tokens: tuple[str, ...] = field(default=(), repr=False)
    # The name of its preset, if this host has a login for it that the tenant may not use.
    withheld_login: str | None = None
    # The name of its preset, if a machine may also read the places that it redirects to.
    redirects_join: str | None = field(default=None, compare=False)
    # The host whose redirect led here, if that is how a machine came by it.
    sent_by: str | None = None
    # If given, no other path is admitted. They are percent-decoded.
    only_paths: Container[str] | None = field(default=None, compare=False, repr=False)

    @property
    def signs_in(self) -> bool:
        return bool(self.authorization or self.path_tokens) and not self.withheld_login

    @property
    def aliases(self) -> dict[str, str]:
        return {token: alias(token) for token in self.path_tokens}

    def needs_token(self, target: str) -> bool:
        real = unquote(self.with_tokens(target))
        return any(unquote(token) in real for token in self.path_tokens)

    def with_tokens(self, target: str) -> str:
        for token, shown in self.aliases.items():
            # A second could be in a package's name, which the mirror may ask others for.
            target = target.replace(shown, token, 1)
        return target

    def body_check(self, path: str, query: str) -> reads.BodyCheck | None:
        """For a POST whose body says whether it reads. A server may let a query override that."""
        return None if query else reads.body_check(self.api, self._below_prefix(path))

    def _below_prefix(self, path: str) -> str:
        """One that is not below it keeps its first slash."""
        return hide(path, self.path_tokens).removeprefix(self.path_prefix)

    def admits(
        self, method: str, path: str, query: str, *, has_body: bool, body_reads: bool = False
    ) -> bool:
        if method == "POST":
            if self.body_check(path, query) is not None:
                return body_reads
            return reads.only_reads(self.api, self._below_prefix(path))
        # A push begins with this read. Refusing it here explains more than a password prompt.
        if self.api == "git" and "git-receive-pack" in query:
            return False
        if self.only_paths is not None and unquote(path) not in self.only_paths:
            return False
        tidy_path = re.sub(r"(;[^/]*)?/+", "/", f"{unquote(path).lower()}/")
        if self.signs_in and _HANDS_OUT_LOGINS.search(tidy_path):
            return False
        # A lock file may have the token itself.
        is_within = hide(path, self.path_tokens).startswith(self.path_prefix)
        return method in ("GET", "HEAD") and not has_body and is_within


Presets = Mapping[str, tuple[Source, ...]]


def is_preset(entry: str) -> bool:
    return entry.startswith("@")


def granted(presets: Presets, logins: Collection[str]) -> Presets:
    """As they are for a tenant that may use this host's logins for only those presets."""
    return {
        name: tuple(
            replace(source, authorization=None, withheld_login=name)
            if source.signs_in and name not in logins
            else source
            for source in sources
        )
        for name, sources in presets.items()
    }


GITHUB = (
    Source("github.com", 443, tls=True, api="git"),
    Source("api.github.com", 443, tls=True, api="graphql"),
    Source("codeload.github.com", 443, tls=True),
    Source("raw.githubusercontent.com", 443, tls=True),
    Source("objects.githubusercontent.com", 443, tls=True),
    Source("github-cloud.githubusercontent.com", 443, tls=True),  # For LFS.
    Source("release-assets.githubusercontent.com", 443, tls=True),
)
