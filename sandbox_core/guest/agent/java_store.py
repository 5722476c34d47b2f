"""Writes a trust store in JKS, the format that every release of Java reads, with no Java at hand.

The layout is that of `sun.security.provider.JavaKeyStore` in OpenJDK.
"""

import binascii
import hashlib
import struct
from contextlib import suppress

_MAGIC, _VERSION, _TRUSTED_CERTIFICATE = 0xFEEDFEED, 2, 2
# The password of every JDK's own store, in UTF-16, and then the format's fixed salt.
_DIGEST_START = b"".join(b"\0%c" % letter for letter in b"changeit") + b"Mighty Aphrodite"


def trust_store(bundle: bytes) -> bytes:
    """From certificates in PEM."""
    entries: list[bytes] = []
    for block in bundle.split(b"-----BEGIN CERTIFICATE-----")[1:]:
        with suppress(binascii.Error):
            certificate = binascii.a2b_base64(block.partition(b"-----")[0])
            entries.append(
                struct.pack(">I", _TRUSTED_CERTIFICATE)
                + _text(b"authority-%d" % len(entries))
                + struct.pack(">Q", 0)  # When it was added.
                + _text(b"X.509")
                + struct.pack(">I", len(certificate))
                + certificate
            )
    store = struct.pack(">III", _MAGIC, _VERSION, len(entries)) + b"".join(entries)
    return store + hashlib.sha1(_DIGEST_START + store, usedforsecurity=False).digest()


def _text(text: bytes) -> bytes:
    return struct.pack(">H", len(text)) + text
