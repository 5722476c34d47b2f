"""Which addresses an allowed name may lead to, and how its server is verified."""

import ssl
from ipaddress import ip_address

import pytest

from policies.network.presets import HOST_LOOPBACK, Source
from sandbox_core.network import dialer, outbound
from sandbox_core.network.authority import Authority
from tests.sandbox_core.network.rig import API, OTHER, either_scheme, either_version, trusting
from tests.sandbox_core.network.sockets import echo

MIRROR = "mirror.example.com"
OWN = "11.9.9.9"


@either_version
def test_the_address_that_was_checked_is_the_one_dialled(rig):
    rig.serve(API)
    inside = rig.serve(OTHER, at="10.0.0.1", named=API)
    rig.allow(API)
    assert rig.fetch(API) == 200
    checked = rig.uplink.names[API][0]
    rig.uplink.names[API] = ["10.0.0.1"]
    assert rig.fetch(API) == 403
    assert rig.uplink.lookups == [API, API]
    assert rig.uplink.dialled == [(checked, 443)]
    assert not inside.connections


@either_version
def test_every_address_of_a_name_is_checked(rig):
    rig.serve(API, at="11.0.0.2")
    rig.uplink.names[API] = ["10.0.0.1", "11.0.0.1", "127.0.0.1", "11.0.0.2"]
    rig.allow(API)
    assert rig.fetch(API) == 200
    assert rig.uplink.dialled == [("11.0.0.1", 443), ("11.0.0.2", 443)]


def test_a_name_is_checked_again_when_a_kept_connection_needs_a_new_server(rig):
    server = rig.serve(API, 80, None)
    rig.allow(API)
    connection = rig.open(API, 80).send(f"GET / HTTP/1.1\r\nHost: {API}\r\n\r\n".encode())
    server.accept().send(b"HTTP/1.1 204 None\r\nConnection: close\r\n\r\n")
    assert connection.message().status == 204
    rig.uplink.names[API] = ["10.0.0.1"]
    assert connection.ask().status == 403


@pytest.mark.parametrize(
    ("address", "kind"),
    [
        ("192.168.1.1", "private"),
        ("100.64.0.1", "private"),
        ("fd12::1", "private"),
        ("127.0.0.1", "loopback"),
        ("::1", "loopback"),
        ("169.254.1.1", "link-local"),
        ("169.254.169.254", "metadata"),
        ("0.0.0.0", "reserved"),
        ("224.0.0.1", "reserved"),
        ("::ffff:10.0.0.1", "reserved"),
        ("64:ff9b::7f00:1", "reserved"),
        ("2002:7f00:1::", "reserved"),
        ("2001::7f00:1", "reserved"),
        (OWN, "this host"),
    ],
)
def test_only_a_public_address_is_dialled(rig, address, kind):
    rig.serve(API, 80)
    rig.uplink.names[OTHER] = [address]
    rig.uplink.own = {OWN}
    rig.allow("*", f"{OTHER}:22")
    assert rig.fetch(OTHER, 80) == 403
    assert rig.dial(OTHER, 22).is_cut()
    assert rig.uplink.dialled == []
    assert kind in rig.rules_cited
    assert rig.fetch(API, 80) == 200


@either_version
def test_no_host_of_the_cluster_is_dialled_even_at_a_public_address(rig):
    rig.serve(API, 80, at="11.0.0.7")
    rig.allow("*")
    assert rig.fetch(API, 80) == 200
    rig.proxy.uplink.cluster.add(ip_address("11.0.0.7"))
    assert rig.fetch(API, 80) == 403
    assert "this cluster" in rig.rules_cited


@either_version
def test_naming_a_private_address_does_not_open_it_but_a_pin_does(rig):
    rig.serve("10.0.0.1", 80)
    rig.allow("10.0.0.1")
    assert rig.fetch("10.0.0.1", 80) == 403
    rig.allow("10.0.0.1", more='[upstream.pin]\n"10.0.0.1" = "10.0.0.1"')
    assert rig.fetch("10.0.0.1", 80) == 200


@either_version
@pytest.mark.parametrize(
    ("address", "as_mirror", "as_linked"),
    [
        ("11.0.0.1", 200, 200),
        ("10.0.0.1", 200, 200),
        ("198.51.100.1", 200, 200),
        ("127.0.0.1", 200, 403),
        (OWN, 200, 403),
        ("10.9.9.9", 200, 403),
        ("169.254.1.1", 403, 403),
        ("169.254.169.254", 403, 403),
        ("0.0.0.0", 403, 403),
    ],
)
def test_a_mirror_may_be_inside_but_a_link_may_not_lead_to_this_host(
    rig, address, as_mirror, as_linked
):
    rig.serve(MIRROR, at=address)
    rig.uplink.own = {OWN, "10.9.9.9"}
    rig.allow("@pip")
    for is_linked, status in ((False, as_mirror), (True, as_linked)):
        source = Source(MIRROR, 443, True, is_mirror=True, is_linked=is_linked)
        rig.set_host(presets={"@pip": (source,)})
        assert rig.fetch(MIRROR) == status
    assert len(rig.uplink.dialled) == [as_mirror, as_linked].count(200)


@either_version
@pytest.mark.parametrize(
    ("address", "status"), [("11.0.0.1", 200), ("10.0.0.1", 403), ("127.0.0.1", 403), (OWN, 403)]
)
def test_github_is_never_inside(rig, address, status):
    rig.serve("github.com", at=address)
    rig.uplink.own = {OWN}
    rig.allow("@github")
    assert rig.fetch("github.com") == status


@either_version
@pytest.mark.parametrize("line", ["GET /admin", "PUT /pypi/a"])
def test_a_connection_to_a_private_mirror_serves_only_the_presets_reads(rig, line):
    server = rig.serve(MIRROR, at="10.0.0.1")
    rig.set_host(presets={"@pip": (Source(MIRROR, 443, True, "/pypi/", is_mirror=True),)})
    rig.allow("*")
    connection = rig.open(MIRROR)
    assert [connection.ask("GET /pypi/a").status, connection.ask(line).status] == [200, 403]
    assert server.lines == ["GET /pypi/a"]


def test_mirror_on_the_hosts_localhost_is_reached_and_verified_by_its_real_name(rig):
    rig.serve("localhost", 8443, at="127.0.0.1", tls=True)
    source = Source(HOST_LOOPBACK, 8443, True, is_mirror=True, real_host="localhost")
    rig.set_host(presets={"@npm": (source,)})
    rig.allow("@npm")
    assert rig.fetch(HOST_LOOPBACK, 8443, tls=True) == 200
    assert rig.dial(HOST_LOOPBACK, 8444).is_cut()
    assert rig.uplink.dialled == [("127.0.0.1", 8443)]


@pytest.mark.parametrize("target", ["10.0.0.1:8443", "inside.test:8443"])
def test_pin_leads_one_name_inside_and_allows_nothing(rig, target):
    server = rig.serve("inside.test", 8443, at="10.0.0.1", tls=True, named=API)
    pin = f'[upstream.pin]\n"{API}:443" = "{target}"'
    rig.allow(OTHER, offer=["*"], more=pin)
    assert not rig.lookup(API)
    rig.allow(API, "inside.test:8443", more=pin)
    assert rig.fetch(API) == 200
    assert rig.dial("inside.test", 8443).is_cut()
    assert [each.all("host") for each in server.requests] == [[API]]
    assert API not in rig.uplink.lookups


@either_version
def test_server_with_a_certificate_for_another_name_gets_no_request(rig):
    server = rig.serve(API, named=OTHER)
    rig.allow(API)
    answer = rig.open(API).ask()
    assert answer.status == 502
    assert b"certificate is not trusted" in answer.body
    assert not server.requests


@either_version
def test_private_authority_is_trusted_once_the_policy_names_it(rig, tmp_path):
    rig.public_authority = Authority.open(tmp_path / "company" / "authority.pem")
    (tmp_path / "ca.crt").write_text(rig.public_authority.certificate_pem, encoding="ascii")
    server = rig.serve(API)
    rig.allow(API)
    assert rig.fetch(API) == 502
    assert "upstream.ca_file" in rig.traffic.hosts_failed[0]
    assert not server.requests
    rig.allow(API, more=f'[upstream]\nca_file = "{tmp_path}/ca.crt"')
    assert rig.fetch(API) == 200


def test_server_is_verified_for_another_protocol_inside_tls_too(rig):
    rig.serve(API, 6380, echo, tls=True)
    rig.serve(OTHER, 6380, echo, tls=True, named=API)
    rig.allow(f"{API}:6380", f"{OTHER}:6380")
    assert rig.open(API, 6380, tls=True).echoes()
    assert rig.open(OTHER, 6380, tls=True).is_cut()
    assert "not trusted" in rig.traffic.hosts_failed[0]


def test_client_that_does_not_trust_the_proxy_is_reported(rig):
    rig.allow(API)
    with pytest.raises(ssl.SSLCertVerificationError):
        rig.open(API, trust=rig.trusts_public)
    rig.wait_released(*rig.accepted)
    assert "refused TLS" in rig.rules_cited


@either_version
def test_one_tenants_guest_does_not_trust_anothers_authority(rig):
    rig.serve(API)
    rig.allow(API)
    assert rig.fetch(API) == 200
    with pytest.raises(ssl.SSLCertVerificationError):
        rig.open(API, trust=trusting(*rig.call(rig.proxy.guest_setup, "acme").values()))


@either_version
@either_scheme
@pytest.mark.parametrize(("addresses", "why"), [([], "not resolve"), (["11.0.0.1"], "refused")])
def test_outage_is_told_apart_from_a_refusal(rig, port, addresses, why):
    rig.uplink.names[API] = addresses
    rig.allow(API)
    answer = rig.open(API, port).ask()
    assert answer.status == 502
    assert b"is allowed, but" in answer.body
    assert why in rig.traffic.hosts_failed[0]
    assert rig.traffic.hosts_denied == rig.traffic.hosts_reached == []


@either_version
def test_server_that_never_shakes_hands_is_given_up_on(rig, monkeypatch):
    monkeypatch.setattr(outbound, "DIAL_TIMEOUT_S", 0.05)
    rig.serve(API, 443, None, tls=False)
    rig.allow(API)
    assert rig.fetch(API) == 502
    assert "did not answer" in rig.traffic.hosts_failed[0]


@either_version
def test_silent_address_gives_way_to_the_next(rig, monkeypatch):
    monkeypatch.setattr(dialer, "NEXT_ADDRESS_AFTER_S", 0.01)
    rig.serve(API, at="2a00::1")
    rig.uplink.names[API] = ["2a00::1", "11.0.0.1"]
    rig.uplink.silent = {"11.0.0.1"}
    rig.allow(API)
    assert rig.fetch(API) == 200
    assert rig.uplink.dialled == [("11.0.0.1", 443), ("2a00::1", 443)]
