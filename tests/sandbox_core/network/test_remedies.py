"""A connection that fails because the proxy reads it leaves a denial, and its remedy works."""

import ssl
import subprocess
from types import SimpleNamespace

import pytest
from hyperframe.frame import SettingsFrame

from tests.sandbox_core.network.fake_provider import table
from tests.sandbox_core.network.http2 import Peer
from tests.sandbox_core.network.rig import API, PUBLIC, either_version, only_http2, rule
from tests.sandbox_core.network.sockets import OK, request, web
from tests.support.certificates import DOMAIN, write_certificate

HOST = f"secure.{DOMAIN}"


def follow_remedy(rig, why, host=API, port=443):
    (denial,) = rig.traffic.denials
    assert why in denial.rule
    assert f"a rule for {host} with passthrough = true" in denial.remedy
    rig.allow(f"{host}:{port}", more=rule("passthrough = true", host))


@pytest.fixture
def secure(rig, tmp_path):
    """The files of a certificate for HOST, a context that trusts it, and a way to serve there."""
    *files, trust = write_certificate(tmp_path)
    rig.set_host(ca_paths=(str(files[0]),))
    rig.uplink.names[HOST] = [str(PUBLIC)]
    return (
        files,
        trust,
        lambda server, port=443: rig.uplink.servers.update({(str(PUBLIC), port): server}),
    )


def test_a_client_that_refuses_the_certificate(rig):
    rig.serve(API)
    rig.allow(API)
    with pytest.raises(ssl.SSLCertVerificationError):
        rig.open(API, trust=rig.trusts_public)
    rig.wait_released(*rig.accepted)
    follow_remedy(rig, "refused TLS")
    assert rig.fetch(API, trust=rig.trusts_public) == 200


def test_a_client_that_pins_a_key(rig, clients):
    rig.serve(API)
    rig.allow(API)
    pin = ("--pinnedpubkey", f"sha256//{'A' * 43}=")
    assert clients.run("curl", *pin, f"https://{API}/").returncode == 90
    rig.wait_released(*rig.accepted)
    follow_remedy(rig, "proxy's certificate")


def test_a_spare_connection_that_is_never_used_leaves_none(rig):
    rig.serve(API)
    rig.allow(API)
    rig.open(API).close()
    rig.wait_released(*rig.accepted)
    assert rig.fetch(API) == 200
    assert rig.traffic.hosts_denied == []


def test_a_client_that_offers_only_another_protocol(rig):
    rig.serve(API, protocol="mqtt")
    rig.allow(API)
    for trust in (rig.trusts_proxy, rig.trusts_public):
        trust.set_alpn_protocols(["mqtt"])
    rig.open(API).close()
    rig.wait_released(*rig.accepted)
    follow_remedy(rig, "ALPN")
    assert rig.open(API, trust=rig.trusts_public).socket.selected_alpn_protocol() == "mqtt"


@either_version
@pytest.mark.parametrize("version", ["TLSv1_2", "TLSv1_3"])
def test_a_server_that_wants_a_client_certificate(rig, secure, version):
    files, trust, put = secure
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=files[0])
    context.load_cert_chain(*files)
    context.verify_mode, context.maximum_version = ssl.CERT_REQUIRED, ssl.TLSVersion[version]
    context.set_alpn_protocols([rig.protocol])
    put(rig.server(web, context))
    rig.allow(HOST)
    assert rig.fetch(HOST) == 403
    follow_remedy(rig, "client certificate", HOST)
    trust.load_cert_chain(*files)
    assert rig.connect(HOST, trust=trust).ask().status == 200


def test_a_server_that_speaks_only_http2(rig):
    server = rig.serve(API, 80, None)
    rig.allow(API)
    guest = rig.open(API, 80).send(request(API))
    server.accept().send(SettingsFrame().serialize())
    assert guest.message().status == 403
    rig.serve(API, 80, protocol="h2")
    assert "speak only HTTP/2" in rig.traffic.denials[0].remedy
    assert Peer(rig.dial(API, 80), "http").ask().status == 200


@only_http2
def test_a_server_that_rejects_one_version_in_tls_is_offered_the_other(rig, secure):
    (certificate, key), _, put = secure
    command = ["openssl", "s_server", "-accept", "127.0.0.1:0", "-www", "-alpn", "http/1.1"]
    command += ["-cert", certificate, "-key", key]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            said = next(line for line in server.stdout if line.startswith("ACCEPT"))
            put(SimpleNamespace(port=int(said.rpartition(":")[2])))
            rig.allow(HOST)
            guest = rig.open(HOST)
            assert guest.ask().status == 200
            assert len(rig.uplink.dialled) == 2
        finally:
            server.kill()


def test_an_upgrade_to_another_protocol(rig):
    def insist(server, connection):
        is_asked = connection.message().all("upgrade")
        connection.send(OK if is_asked else OK.replace(b"200", b"400"))

    upgrade = ("GET /", "Connection: Upgrade", "Upgrade: SPDY/3.1")
    rig.serve(API, 443, insist)
    rig.allow(API)
    assert rig.fetch(API, 443, *upgrade) == 400
    follow_remedy(rig, "Upgrade")
    assert rig.fetch(API, 443, *upgrade, trust=rig.trusts_public) == 200


def test_the_remedy_names_all_that_stands_in_the_way(rig):
    rig.allow(API, more=rule('methods = ["GET"]') + table())
    assert rig.open(API).send(b"AMQP\0\0\x09\x01").is_cut()
    remedy = rig.traffic.denials[0].remedy
    for words in ("in place of its others", "credential's `hosts`", f"need {API}:443"):
        assert words in remedy
