import shutil
import subprocess

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes

from sandbox_core.guest.agent.java_store import trust_store
from sandbox_core.network.authority import Authority


@pytest.mark.skipif(not shutil.which("keytool"), reason="needs a JDK")
def test_java_reads_each_certificate_of_a_bundle(tmp_path):
    pems = [Authority.open(tmp_path / name).certificate_pem.encode() for name in "ab"]
    (store := tmp_path / "cacerts").write_bytes(trust_store(b"# A comment\n".join(pems)))
    listing = ["keytool", "-list", "-keystore", store, "-storepass", "changeit"]
    listed = subprocess.run(listing, check=True, capture_output=True, text=True).stdout
    for pem in pems:
        fingerprint = x509.load_pem_x509_certificate(pem).fingerprint(hashes.SHA256())
        assert fingerprint.hex(":").upper() in listed
