"""The key of a coordinator or a node. It never leaves its home; others pin its certificate."""

import secrets
import ssl
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.x509.oid import NameOID

from sandbox_core.cluster.connection import NodeDialer
from sandbox_core.cluster.messages import Contact
from sandbox_core.errors import HostFaultError
from sandbox_core.system.files import create_once, sync_path
from sandbox_core.system.tls import new_key_and_certificate

# A pin is withdrawn by forgetting its node, and must not depend on any host's clock.
_VALIDITY = datetime(1970, 1, 2, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class TlsIdentity:
    """Everything here blocks."""

    path: Path
    name: str
    certificate: str

    @classmethod
    def open(cls, directory: Path, stem: str) -> "TlsIdentity":
        """A new one is named after `stem`, with a random ending."""
        path = directory / "key.pem"
        try:
            if not path.exists():
                directory.mkdir(mode=0o700, exist_ok=True)
                create_once(path, _new_pem(f"{stem}-{secrets.token_hex(3)}"))
                sync_path(directory)
            certificate = x509.load_pem_x509_certificate(path.read_bytes())
        except (OSError, ValueError):
            raise HostFaultError(
                "not_ready", f"Cannot use the key {path}. Check the disk, or restore the file."
            ) from None
        name = str(certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)[0].value)
        return cls(path, name, certificate.public_bytes(serialization.Encoding.PEM).decode())

    def dialer(self, node: Contact) -> NodeDialer:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False  # It trusts this one certificate, wherever it is shown.
        return NodeDialer(node.address, self._pinning(context, [node.certificate]))

    def server_context(self, clients: Iterable[str]) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.num_tickets = 0  # A resumed session would outlive the withdrawal of a pin.
        return self._pinning(context, clients)

    def _pinning(self, context: ssl.SSLContext, certificates: Iterable[str]) -> ssl.SSLContext:
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_cert_chain(self.path)
        context.load_verify_locations(cadata="".join(certificates))
        return context


def _new_pem(name: str) -> bytes:
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    no_authority = x509.BasicConstraints(ca=False, path_length=None)
    return new_key_and_certificate(subject, _VALIDITY, [no_authority])
