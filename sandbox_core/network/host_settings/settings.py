"""What has been learnt from the host's settings."""

import ipaddress
import os
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import httpx2

from policies.network.presets import Presets
from sandbox_core.network.host_settings.managers import PresetSettings
from sandbox_core.network.host_settings.urls import Url, address_of, is_loopback

# For a Python that brings its own OpenSSL, which looks elsewhere.
SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


@dataclass(frozen=True)
class UpstreamProxy:
    host: str
    port: int
    # The value of a `Proxy-Authorization` header.
    authorization: str | None = field(default=None, repr=False)

    def for_httpx(self) -> httpx2.Proxy:
        headers = {"Proxy-Authorization": self.authorization} if self.authorization else {}
        return httpx2.Proxy(Url(self.host, self.port, tls=False).on_host, headers=headers)


@dataclass(frozen=True)
class Proxies:
    """In place of a proxy, a text says why the host's cannot be used."""

    for_plain_http: UpstreamProxy | str | None = None
    for_the_rest: UpstreamProxy | str | None = None
    exemptions: tuple[str, ...] = ()

    @classmethod
    def unknown(cls, problem: str) -> "Proxies":
        return cls(problem, problem)


@dataclass(frozen=True)
class HostSettings:
    # In each preset, the first source that admits a request has the right `authorization`.
    presets: Presets = field(default_factory=dict)
    # By preset, or "proxy": why it is empty or incomplete, and the remedy.
    problems: Mapping[str, str] = field(default_factory=dict)
    # For a `GuestSetup`. A file with no registry to name is left out.
    guest_files: Mapping[str, str] = field(default_factory=dict)
    proxies: Proxies = field(default_factory=Proxies)
    # Bundles, and hashed directories.
    ca_paths: tuple[str, ...] = ()
    # By preset, as read on the host, for `with_file_hosts` to start from.
    indexed: Mapping[str, PresetSettings] = field(default_factory=dict)

    def with_presets_of(self, other: "HostSettings") -> "HostSettings":
        return replace(
            self,
            presets={**self.presets, **other.presets},
            problems={**other.problems, **self.problems},
            guest_files={**self.guest_files, **other.guest_files},
            ca_paths=tuple(dict.fromkeys((*self.ca_paths, *other.ca_paths))),
        )

    def proxy_for(self, host: str, port: int, *, plain_http: bool) -> UpstreamProxy | None:
        """None means direct. Raises OSError if the host's proxy is one that cannot be used."""
        proxies = self.proxies
        # A proxy's loopback is not ours.
        if is_loopback(host) or any(_exempts(entry, host, port) for entry in proxies.exemptions):
            return None
        proxy = proxies.for_plain_http if plain_http else proxies.for_the_rest
        # Going direct would slip past whatever the host's proxy is there to enforce.
        if isinstance(proxy, str):
            raise OSError(proxy)
        return proxy

    def trust(self) -> ssl.SSLContext:
        """Blocks. A new client context, with the system's roots and the readable `ca_paths`."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        # A company often hands out only an intermediate, and one that strict checks would refuse.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        # Not load_default_certs, which obeys the environment of whoever started the daemon.
        system = ssl.get_default_verify_paths()
        paths = (system.openssl_cafile, system.openssl_capath, *SYSTEM_BUNDLES, *self.ca_paths)
        # Each bundle takes tens of milliseconds, and most of these are one file by several names.
        for path in dict.fromkeys(os.path.realpath(path) for path in paths if "\0" not in path):
            with suppress(OSError):
                if os.path.isdir(path):
                    context.load_verify_locations(capath=path)
                elif os.path.isfile(path):
                    context.load_verify_locations(cafile=path)
        return context


def _exempts(entry: str, host: str, port: int) -> bool:
    if with_port := re.fullmatch(r"(\[.*\]|[^:]*):([0-9]{1,5})", entry):
        if int(with_port[2]) != port:
            return False
        entry = with_port[1]
    if entry == "*":
        return True
    if address := address_of(host):
        try:
            return address in ipaddress.ip_network(entry.strip("[]"), strict=False)
        except ValueError:
            return False
    suffix = entry.removeprefix("*").strip(".")
    return host == suffix or host.endswith(f".{suffix}")
