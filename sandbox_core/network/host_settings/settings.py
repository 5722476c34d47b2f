"""What has been learnt from the host's settings."""

import os
import ssl
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from policies.network.presets import Presets
from sandbox_core.network.host_settings.managers import PresetSettings
from sandbox_core.network.host_settings.upstream import Proxies, UpstreamProxy

# For a Python that brings its own OpenSSL, which looks elsewhere.
SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


@dataclass(frozen=True)
class HostSettings:
    # In each preset, the first source that admits a request has the right `authorization`.
    presets: Presets = field(default_factory=dict)
    # By preset, or "proxy": why it is empty or incomplete, and the remedy.
    problems: Mapping[str, str] = field(default_factory=dict)
    # The text of "pip.conf", "uv.toml" and "npmrc". One with no registry to name is left out.
    guest_files: Mapping[str, str] = field(default_factory=dict)
    proxies: Proxies = field(default_factory=Proxies)
    # Bundles, and hashed directories.
    ca_paths: tuple[str, ...] = ()
    # As read on the host, for `with_file_hosts` to start from.
    pip: PresetSettings = field(default_factory=PresetSettings)

    def proxy_for(self, host: str, port: int, *, plain_http: bool) -> UpstreamProxy | None:
        """None means direct. Raises OSError if the host's proxy is one that cannot be used."""
        return self.proxies.choose(host, port, plain_http=plain_http)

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
