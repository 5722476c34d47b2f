"""The certificate authorities that the host trusts."""

import os
import ssl
from collections.abc import Iterable, Mapping
from contextlib import suppress

CA_VARIABLES = (
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
)
# For a Python that brings its own OpenSSL, which looks elsewhere.
SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


def ca_paths(environment: Mapping[str, str]) -> list[str]:
    paths = [environment.get(name, "") for name in CA_VARIABLES if name != "SSL_CERT_DIR"]
    return [path for path in (*paths, *environment.get("SSL_CERT_DIR", "").split(":")) if path]


def client_context(extra_paths: Iterable[str]) -> ssl.SSLContext:
    """Blocks. Trusts the system's roots, and each file or hashed directory that can be read."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    # A company often hands out only an intermediate, and one that strict checks would refuse.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    # Not load_default_certs, which obeys the environment of whoever started the daemon.
    system = ssl.get_default_verify_paths()
    paths = (system.openssl_cafile, system.openssl_capath, *SYSTEM_BUNDLES, *extra_paths)
    # Each bundle takes tens of milliseconds, and most of these are one file by several names.
    for path in dict.fromkeys(os.path.realpath(path) for path in paths if "\0" not in path):
        with suppress(OSError):
            if os.path.isdir(path):
                context.load_verify_locations(capath=path)
            elif os.path.isfile(path):
                context.load_verify_locations(cafile=path)
    return context
