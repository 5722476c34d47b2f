"""What has been learnt from the host's settings."""

import ssl
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from policies.network.presets import Source
from sandbox_core.network.host_settings.trust import client_context
from sandbox_core.network.host_settings.upstream import Proxies, UpstreamProxy
from sandbox_core.network.host_settings.urls import Url


@dataclass(frozen=True)
class PresetSettings:
    """What one package manager's settings come to."""

    sources: tuple[Source, ...] = ()
    problems: tuple[str, ...] = ()
    guest_files: Mapping[str, str] = field(default_factory=dict)
    ca_paths: tuple[str, ...] = ()
    # Those of pip, whose files may be on other hosts.
    indexes: tuple[Url, ...] = ()


@dataclass(frozen=True)
class HostSettings:
    # In each preset, the first source that admits a request has the right `authorization`.
    presets: Mapping[str, tuple[Source, ...]] = field(default_factory=dict)
    # By preset, or "proxy": why it is empty or incomplete, and the remedy.
    problems: Mapping[str, str] = field(default_factory=dict)
    # The text of "pip.conf", "uv.toml" and "npmrc". One with no registry to name is left out.
    guest_files: Mapping[str, str] = field(default_factory=dict)
    proxies: Proxies = field(default_factory=Proxies)
    ca_paths: tuple[str, ...] = ()
    # As read on the host, for `with_file_hosts` to start from.
    pip: PresetSettings = field(default_factory=PresetSettings)

    def proxy_for(self, host: str, port: int, *, plain_http: bool) -> UpstreamProxy | None:
        """None means direct. Raises OSError if the host's proxy is one that cannot be used."""
        return self.proxies.choose(host, port, plain_http=plain_http)

    def trust(self) -> ssl.SSLContext:
        """Blocks. A new, verifying client context."""
        return client_context(self.ca_paths)


def narrowest_first(sources: Iterable[Source]) -> tuple[Source, ...]:
    """Two mirrors on one server can have different passwords, or only one of them any."""
    return tuple(
        sorted(
            dict.fromkeys(sources),
            key=lambda source: (-len(source.path_prefix), source.authorization is None),
        )
    )


def as_text(problems: Iterable[str]) -> str:
    return " ".join(dict.fromkeys(problems))
