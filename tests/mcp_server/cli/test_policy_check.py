import json
import os
from datetime import UTC, datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding


@pytest.fixture
def path(tmp_path):
    return tmp_path / "draft.toml"


def certificate(encoding):
    key, now = Ed25519PrivateKey.generate(), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=example.com")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now)
    return builder.sign(key, None).public_bytes(encoding)


def test_valid_file_passes_with_its_warnings(firecell, path):
    path.write_text('extends = "open"')
    done = firecell("policy", "check", path)
    assert done.code == 0
    assert "is valid.\nwarning: egress.allow has *" in done.out


def test_bad_file_fails_with_line_key_and_cause(firecell, path):
    path.write_text("[egress]\nalow = []")
    text, report = firecell("policy", "check", path), firecell("policy", "check", path, "--json")
    assert (text.code, text.out, report.code) == (1, "", 1)
    assert "line 2: egress.alow: unknown key" in text.err
    assert json.loads(report.out).items() >= {"ok": False, "line": 2, "key": "egress.alow"}.items()


def test_absent_file_fails(firecell, path):
    done = firecell("policy", "check", path)
    assert done.code == 1
    assert "no such file" in done.err


@pytest.mark.parametrize(("tenant", "ask"), [("local", True), ("acme", False)])
def test_only_the_local_tenant_inherits_ask(firecell, path, tenant, ask):
    path.write_text("limits.machines = 1")
    report = json.loads(firecell("policy", "check", path, "--tenant", tenant, "--json").out)
    assert report["policy"]["egress"]["ask"] == ask


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda ca: None, "is not a file"),
        (os.mkfifo, "is not a file"),
        (lambda ca: ca.touch(), "cannot be loaded"),
        (lambda ca: ca.write_bytes(certificate(Encoding.DER)), "cannot be loaded"),
    ],
)
def test_ca_file_must_hold_certificates(firecell, path, make, cause):
    ca = path.with_name("ca.pem")
    path.write_text(f'[upstream]\nca_file = "{ca}"')
    make(ca)
    done = firecell("policy", "check", path)
    assert done.code == 1
    assert f"line 2: upstream.ca_file: {cause}" in done.err
    ca.unlink(missing_ok=True)
    ca.write_bytes(certificate(Encoding.PEM))
    assert firecell("policy", "check", path).code == 0
