"""One tenant's certificate authority, with which the proxy acts as the hosts it allows.

The certificates carry all that OpenSSL's strict mode asks for, which Python 3.13 turns on.
"""

import os
import secrets
import ssl
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Address
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from policies.network.hosts import is_address, parse_host
from sandbox_core.errors import not_ready
from sandbox_core.network.http import HTTP1, HTTP2
from sandbox_core.system.files import create_once, sync_path
from sandbox_core.system.tls import new_key_and_certificate, server_context

AUTHORITY_LIFETIME = timedelta(days=20 * 365 + 5)
LEAF_LIFETIME = timedelta(days=30)
LEAF_RENEWAL_AGE = timedelta(days=15)
# A guest's clock can lag the host's.
BACKDATING = timedelta(days=1)
MAX_CONTEXTS = 256
# OpenSSL keeps up to 20,480 TLS 1.2 sessions in each context, and Python cannot lower that. So a
# context in which a guest has left this many is replaced.
MAX_SESSIONS_PER_CONTEXT = 256

_MAX_COMMON_NAME_CHARS = 64
_ORGANIZATION = x509.NameAttribute(NameOID.ORGANIZATION_NAME, "firecell")
_DAMAGE = (
    ValueError,
    TypeError,
    InvalidSignature,
    UnsupportedAlgorithm,
    x509.DuplicateExtension,
    x509.ExtensionNotFound,
    x509.InvalidVersion,
)


class Authority:
    def __init__(self, pem: bytes, clock: Callable[[], float]) -> None:
        key = serialization.load_pem_private_key(pem, password=None)
        certificate = x509.load_pem_x509_certificate(pem)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise ValueError("the key is of the wrong kind")
        if key.public_key() != certificate.public_key():
            raise ValueError("the key is not the certificate's")
        certificate.verify_directly_issued_by(certificate)
        key_id = certificate.extensions.get_extension_for_class(x509.SubjectKeyIdentifier).value

        self.certificate_pem = certificate.public_bytes(serialization.Encoding.PEM).decode()
        self._issuer = certificate.subject, key
        # Copied, since one worked out afresh might not be the one that guests have.
        self._key_id = x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(key_id)
        self._clock = clock
        # Never held while minting, so that the event loop can take it.
        self._lock = threading.Lock()
        self._contexts: OrderedDict[str, tuple[ssl.SSLContext, datetime]] = OrderedDict()

    @classmethod
    def open(cls, path: Path, *, clock: Callable[[], float] = time.time) -> "Authority":
        """Load the authority at `path`, making it if there is none. Blocks."""
        try:
            if not path.exists():
                _create(path, datetime.fromtimestamp(clock(), UTC))
            pem = path.read_bytes()
        except OSError as error:
            raise not_ready(
                f"The proxy's certificate authority, {path}, cannot be opened: {error.strerror}. "
                "See that this user can read it and write to its directory."
            ) from error
        try:
            return cls(pem, clock)
        except _DAMAGE:
            # Not replaced, since saved machines trust it. Not chained, since a cause may quote it.
            raise not_ready(
                f"The proxy's certificate authority, {path}, is damaged. Restore it from a backup, "
                "or delete it to have a new one made, which existing machines may not trust."
            ) from None

    def cached_context(self, host: str) -> ssl.SSLContext | None:
        """What `context_for` would give, if that takes no work. `host` is from `parse_host`."""
        now = self._now()
        with self._lock:
            if host not in self._contexts:
                return None
            self._contexts.move_to_end(host)
            context, minted = self._contexts[host]
        # The lower bound is for a host whose clock has been set back.
        is_fresh = -BACKDATING / 2 < now - minted < LEAF_RENEWAL_AGE
        has_room = context.session_stats()["number"] < MAX_SESSIONS_PER_CONTEXT
        return context if is_fresh and has_room else None

    def context_for(self, host: str) -> ssl.SSLContext:
        """A server's context for a name or an IPv4 address. Blocks; any thread may call it."""
        host = parse_host(host)
        if (context := self.cached_context(host)) is not None:
            return context
        now = self._now()
        context = _server_context(self._new_leaf(host, now))
        with self._lock:
            self._contexts[host] = context, now
            self._contexts.move_to_end(host)
            if len(self._contexts) > MAX_CONTEXTS:
                self._contexts.popitem(last=False)
        return context

    def _now(self) -> datetime:
        return datetime.fromtimestamp(self._clock(), UTC)

    def _new_leaf(self, host: str, now: datetime) -> bytes:
        subject = [_ORGANIZATION]
        if len(host) <= _MAX_COMMON_NAME_CHARS:
            subject.append(x509.NameAttribute(NameOID.COMMON_NAME, host))
        name = x509.IPAddress(IPv4Address(host)) if is_address(host) else x509.DNSName(host)
        extensions = [
            self._key_id,
            x509.BasicConstraints(ca=False, path_length=None),
            _key_usage(signs_certificates=False),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
            x509.SubjectAlternativeName([name]),
        ]
        validity = now - BACKDATING, now + LEAF_LIFETIME
        return new_key_and_certificate(x509.Name(subject), validity, extensions, self._issuer)


def _create(path: Path, now: datetime) -> None:
    # Guests can read this. It is random because trust stores look an issuer up by its name.
    common_name = x509.NameAttribute(NameOID.COMMON_NAME, f"firecell {secrets.token_hex(8)}")
    pem = new_key_and_certificate(
        x509.Name([_ORGANIZATION, common_name]),
        (now - BACKDATING, now + AUTHORITY_LIFETIME),
        [x509.BasicConstraints(ca=True, path_length=0), _key_usage(signs_certificates=True)],
    )
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    create_once(path, pem)  # Another caller may have just made one, which then stands.
    sync_path(path.parent)
    sync_path(path.parent.parent)


def _key_usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        encipher_only=False,
        decipher_only=False,
    )


def _server_context(pem: bytes) -> ssl.SSLContext:
    # Python loads keys only from a path, and this one leads to no disk.
    with os.fdopen(os.memfd_create("firecell-leaf"), "wb") as file:
        path = Path(f"/proc/self/fd/{file.fileno()}")
        file.write(pem)
        file.flush()
        context = server_context(path, path)
    context.options |= ssl.OP_NO_RENEGOTIATION
    # A client that offers both gets the first, in which the proxy moves a download faster.
    context.set_alpn_protocols([HTTP1, HTTP2])
    return context
