import os
import ssl
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest
from cryptography import x509

from policies.network.hosts import BadHostError
from sandbox_core.errors import FirecellError
from sandbox_core.network.authority import (
    LEAF_RENEWAL_AGE,
    MAX_CONTEXTS,
    MAX_SESSIONS_PER_CONTEXT,
    Authority,
)

DAY_S = 24 * 3600
CERTIFICATE_START = b"-----BEGIN CERTIFICATE-----"


class Clock:
    def __init__(self, offset_s=0):
        self.now_s = time.time() + offset_s

    def __call__(self):
        return self.now_s


@pytest.fixture
def path(tmp_path):
    return tmp_path / "acme" / "authority.pem"


@pytest.fixture
def authority(path):
    return Authority.open(path)


def trusting(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=authority.certificate_pem)
    # Python 3.13 sets these by default.
    context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    context.hostname_checks_common_name = False
    context.set_alpn_protocols(["h2", "http/1.1"])
    return context


def handshake(client_context, server_context, host):
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_context.wrap_bio(down, up, server_hostname=host)
    server = server_context.wrap_bio(up, down, server_side=True)
    for side in (client, server, client, server):
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    client.write(b"ping")
    assert server.read() == b"ping"
    return client, server


def leaf_of(authority, host):
    client, _ = handshake(trusting(authority), authority.context_for(host), host)
    return x509.load_der_x509_certificate(client.getpeercert(binary_form=True))


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize(
    "host",
    [
        "example.com",
        "db",
        "_a.b_c.example",
        "xn--fa-hia.example",
        "192.0.2.1",
        pytest.param("a" * 56 + ".example", id="64 characters"),
        pytest.param("a" * 57 + ".example", id="65 characters"),
        pytest.param(".".join(["a" * 63] * 3 + ["a" * 61]), id="253 characters"),
    ],
)
def test_a_strict_client_accepts_a_leaf_for_its_host_alone(authority, host, version):
    context = trusting(authority)
    context.maximum_version = version
    client, _ = handshake(context, authority.context_for(host), host)
    assert client.selected_alpn_protocol() == "http/1.1"
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        handshake(context, authority.context_for(host), "other.example")


def test_old_tls_and_renegotiation_are_off(authority):
    context = authority.context_for("example.com")
    assert context.minimum_version == ssl.TLSVersion.TLSv1_2
    assert context.options & ssl.OP_NO_RENEGOTIATION


def test_two_authorities_do_not_trust_each_other(authority, tmp_path):
    other = Authority.open(tmp_path / "other" / "authority.pem")
    handshake(trusting(other), other.context_for("example.com"), "example.com")
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(trusting(authority), other.context_for("example.com"), "example.com")


def test_no_leaf_is_made_for_a_wildcard(authority):
    assert authority.context_for("A.Example.com.") is authority.cached_context("a.example.com")
    with pytest.raises(BadHostError):
        authority.context_for("*.example.com")


def test_certificates_are_backdated_and_name_no_tenant(path):
    clock = Clock()
    authority = Authority.open(path, clock=clock)
    root = x509.load_pem_x509_certificate(authority.certificate_pem.encode())
    leaf = leaf_of(authority, "example.com")
    for certificate, days in [(root, 7305), (leaf, 30)]:
        assert certificate.not_valid_before_utc.timestamp() == int(clock.now_s) - DAY_S
        assert certificate.not_valid_after_utc.timestamp() == int(clock.now_s) + days * DAY_S
        assert certificate.public_key().curve.name == "secp256r1"
    assert root.public_key() != leaf.public_key()
    assert root.subject.rfc4514_string().startswith("CN=firecell ")
    assert "acme" not in root.subject.rfc4514_string()


def test_the_file_is_private_and_is_the_same_authority_when_reopened(authority, path):
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    reopened = Authority.open(path)
    assert reopened.certificate_pem == authority.certificate_pem
    handshake(trusting(authority), reopened.context_for("example.com"), "example.com")


def test_callers_that_race_to_make_it_get_one_authority(path):
    with ThreadPoolExecutor(8) as pool:
        opened = list(pool.map(Authority.open, [path] * 8))
    assert len({authority.certificate_pem for authority in opened}) == 1
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("damage", ["empty", "junk", "cut", "no key", "no certificate", "mixed"])
def test_a_damaged_file_is_reported_and_left_alone(authority, path, tmp_path, damage):
    Authority.open(tmp_path / "other.pem")
    other_key = (tmp_path / "other.pem").read_bytes().partition(CERTIFICATE_START)[0]
    key, certificate = path.read_bytes().partition(CERTIFICATE_START)[0], authority.certificate_pem
    content = {
        "empty": b"",
        "junk": b"\xff" * 100,
        "cut": path.read_bytes()[:-100],
        "no key": certificate.encode(),
        "no certificate": key,
        "mixed": other_key + certificate.encode(),
    }[damage]
    path.write_bytes(content)
    with pytest.raises(FirecellError, match="Restore it") as caught:
        Authority.open(path)
    assert caught.value.code == "not_ready"
    assert str(path) in caught.value.message
    assert path.read_bytes() == content


def test_a_path_that_cannot_be_opened_is_reported(path):
    path.mkdir(parents=True)
    with pytest.raises(FirecellError, match=r"not_ready.*Is a directory"):
        Authority.open(path)


def test_no_key_shows_and_minting_leaves_nothing_behind(authority, path, monkeypatch):
    sources, load = [], ssl.SSLContext.load_cert_chain

    def watched(context, source, *key, **options):
        sources.append((source, os.readlink(source)))
        load(context, source, *key, **options)

    monkeypatch.setattr(ssl.SSLContext, "load_cert_chain", watched)
    context = authority.context_for("example.com")
    ((source, target),) = sources
    assert target.startswith("/memfd:")
    assert not os.path.lexists(source)
    assert list(path.parent.iterdir()) == [path]

    shown = f"{authority!r} {vars(authority)} {context!r} {authority.certificate_pem}"
    assert "PRIVATE KEY" not in shown
    assert path.read_text().splitlines()[2] not in shown


def test_the_cache_forgets_the_host_used_longest_ago(authority):
    assert authority.cached_context("h0.example") is None
    contexts = [authority.context_for(f"h{number}.example") for number in range(MAX_CONTEXTS)]
    assert authority.context_for("h0.example") is contexts[0]
    assert authority.cached_context("h1.example") is contexts[1]
    authority.context_for("new.example")
    cached = [authority.cached_context(f"h{number}.example") for number in range(4)]
    assert cached == [*contexts[:2], None, contexts[3]]


def test_a_leaf_is_replaced_long_before_it_expires(path):
    clock = Clock(-LEAF_RENEWAL_AGE.total_seconds())
    authority = Authority.open(path, clock=clock)
    old = leaf_of(authority, "example.com")
    clock.now_s += LEAF_RENEWAL_AGE.total_seconds() - 1
    assert leaf_of(authority, "example.com") == old
    clock.now_s += 2
    assert authority.cached_context("example.com") is None
    new = leaf_of(authority, "example.com")
    assert new.not_valid_after_utc - old.not_valid_after_utc > timedelta(days=14)


def test_a_leaf_from_the_future_is_replaced_once_the_clock_is_put_right(path):
    clock = Clock()
    authority = Authority.open(path, clock=clock)
    clock.now_s += 5 * DAY_S
    with pytest.raises(ssl.SSLCertVerificationError, match="not yet valid"):
        leaf_of(authority, "example.com")
    clock.now_s -= 5 * DAY_S
    assert leaf_of(authority, "example.com")


def test_a_guest_cannot_pile_up_sessions(authority):
    client_context, context = trusting(authority), authority.context_for("example.com")
    client_context.maximum_version = ssl.TLSVersion.TLSv1_2
    client_context.options |= ssl.OP_NO_TICKET
    for _ in range(MAX_SESSIONS_PER_CONTEXT):
        assert authority.cached_context("example.com") is context
        _, server = handshake(client_context, context, "example.com")
        with suppress(ssl.SSLWantReadError):
            server.unwrap()
    assert authority.context_for("example.com") is not context


def test_threads_can_mint_at_once(authority):
    hosts = [f"h{number % 5}.example" for number in range(40)]
    with ThreadPoolExecutor(8) as pool:
        contexts = list(pool.map(authority.context_for, hosts))
    for host, context in zip(hosts, contexts, strict=True):
        handshake(trusting(authority), context, host)
