"""Which names a guest can use, and that it is held to the one it dialled."""

import dns.name
import dns.rcode
import pytest

from sandbox_core.network.dns import FakeIpTable
from tests.sandbox_core.network.rig import (
    API,
    NO_NAME,
    OTHER,
    RESET,
    either_scheme,
    either_version,
    rule,
    trusting,
)
from tests.sandbox_core.network.sockets import CUT, echo


@pytest.mark.parametrize("why", ["empty egress", "empty ceiling", "own ceiling", "no policy"])
def test_an_empty_or_unusable_list_denies_everything(rig, why):
    server = rig.serve(API)
    rig.allow(API)
    assert rig.fetch(API) == 200
    remembered = rig.lookup(API)
    {
        "empty egress": lambda: rig.allow(offer=["*"]),
        "empty ceiling": lambda: rig.allow("*", offer=[]),
        "own ceiling": lambda: rig.allow("*", ceiling=()),
        "no policy": lambda: rig.change(current_policy=None),
    }[why]()
    assert rig.fetch(API) == NO_NAME
    assert rig.fetch(API, address=remembered) == RESET
    assert len(server.requests) == len(rig.uplink.dialled) == 1


@either_version
def test_no_lookup_of_a_guest_reaches_the_resolver(rig):
    rig.serve(API)
    rig.allow("*.example.com")
    assert rig.query("data.denied.test").rcode() == dns.rcode.NXDOMAIN
    assert rig.lookup("data.example.com")
    assert rig.lookup(API) not in rig.uplink.names[API]
    assert rig.uplink.lookups == []
    assert rig.fetch(API) == 200
    assert rig.uplink.lookups == [API]


@either_version
@either_scheme
def test_a_name_is_resolved_only_for_a_request_that_is_allowed(rig, port):
    rig.serve(API, port)
    rig.allow(API, more=rule('methods = ["GET"]'))
    assert rig.fetch(API, port, "PUT /") == 403
    assert rig.uplink.lookups == []
    assert rig.fetch(API, port) == 200


@pytest.mark.parametrize("label", [b"a\0", b"a\r\n", b"a%00", b"a@b", b"a.b", b"a b"])
def test_a_name_outside_the_grammar_does_not_resolve(rig, label):
    rig.allow("*.example.com")
    assert rig.lookup(dns.name.Name([b"a", b"example", b"com", b""]))
    assert not rig.lookup(dns.name.Name([label, b"example", b"com", b""]))


@pytest.mark.parametrize("host", [f"{API}\0.test", f"{API}%00", f"a@{API}", f"{API}:80@a.test"])
def test_a_host_header_outside_the_grammar_is_refused(rig, host):
    server = rig.serve(API, 80)
    rig.allow(API)
    connection = rig.open(API, 80)
    assert [connection.ask().status, connection.ask(host=host).status] == [200, 400]
    assert len(server.requests) == 1


@either_version
def test_case_and_a_trailing_dot_change_nothing_and_are_not_passed_on(rig):
    server = rig.serve(API)
    rig.allow(API, more=rule('methods = ["GET"]'))
    connection = rig.open("API.Example.COM")
    assert connection.ask(host="Api.EXAMPLE.com.").status == 200
    assert connection.ask("PUT /", host="Api.EXAMPLE.com.").status == 403
    assert rig.open(API).ask(host=f"[{API}]").status == 400
    assert [each.all("host") for each in server.requests] == [[API]]
    assert rig.uplink.lookups == [API]


@either_version
def test_an_international_name_is_allowed_only_in_its_ascii_form(rig):
    host = "xn--fa-hia.test"
    rig.serve(host)
    rig.allow("*", offer=["faß.test"])
    assert rig.fetch(host) == 200
    assert rig.fetch("fass.test") == NO_NAME
    assert not rig.lookup(dns.name.Name(["faß".encode(), b"test", b""]))
    assert rig.open(host).ask(host="faß.test").status == 400


@pytest.mark.parametrize("name", [OTHER, None])
@pytest.mark.parametrize("allow", [(API, OTHER), ("*",)], ids=["terminated", "passed through"])
def test_sni_must_be_the_name_that_was_dialled(rig, allow, name):
    server = rig.serve(API)
    rig.allow(*allow)
    lax = trusting(rig.public_authority.certificate_pem)
    lax.load_verify_locations(cadata=rig.trusts_proxy.get_ca_certs(binary_form=True)[0])
    lax.check_hostname = False
    with pytest.raises(CUT):
        rig.dial(API, 443).start_tls(lax, server_hostname=name)
    assert "SNI" in rig.rules_cited
    assert not server.hellos
    assert rig.fetch(API, trust=lax) == 200


def test_a_malformed_hello_is_not_passed_through(rig):
    rig.serve(API)
    rig.allow("*")
    assert rig.dial(API, 443).send(b"\x16\x03\x01\x00\x04\x02\x00\x00\x00").is_cut()
    assert "malformed" in rig.rules_cited
    assert rig.uplink.dialled == []
    assert rig.fetch(API, trust=rig.trusts_public) == 200


@either_version
@either_scheme
@pytest.mark.parametrize("host", [OTHER, f"{API}:8443"])
def test_host_must_be_the_name_that_was_dialled_on_every_request(rig, port, host):
    server = rig.serve(API, port)
    rig.allow(API, OTHER, f"{API}:8443")
    connection = rig.open(API, port)
    assert connection.ask(host=f"{API}:{port}").status == 200
    assert connection.ask(host=host).status == 403
    assert rig.protocol == "h2" or connection.rest() == b""
    assert len(server.requests) == 1


@either_version
@pytest.mark.parametrize(
    "name",
    ["X-Forwarded-Host", "x_forwarded_host", "Forwarded", "X-Host", "X-JFrog-Override-Base-Url"],
)
def test_no_other_header_can_choose_the_site(rig, name):
    server = rig.serve(API)
    rig.allow(API)
    assert rig.fetch(API, 443, "GET /", f"{name}: {OTHER}", "X-Kept: yes") == 200
    assert OTHER.encode() not in server.requests[0].raw
    assert server.requests[0].all("x-kept") == ["yes"]


def test_a_request_without_host_is_given_the_name_that_was_dialled(rig):
    server = rig.serve(API, 8080)
    rig.allow(f"{API}:8080")
    assert rig.open(API, 8080).send(b"GET / HTTP/1.0\r\n\r\n").rest().endswith(b"\r\n\r\nok")
    assert server.requests[0].all("host") == [f"{API}:8080"]


@either_version
@either_scheme
def test_an_allowed_name_opens_no_address_of_the_guests_choosing(rig, port):
    real, chosen = rig.serve(API, port), rig.serve(OTHER, port, named=API)
    rig.allow(API)
    assert rig.fetch(API, port, address=rig.uplink.names[OTHER][0]) == RESET
    assert rig.fetch(API, port, address=str(FakeIpTable().address(OTHER))) == RESET
    assert rig.fetch(API, port) == 200
    assert (len(real.requests), len(chosen.connections)) == (1, 0)


@either_version
def test_address_kept_from_before_a_restart_still_means_its_name(rig):
    rig.serve(API)
    rig.allow(API)
    assert rig.fetch(API, address=str(FakeIpTable().address(API))) == 200


@either_version
@either_scheme
def test_an_address_is_refused_unless_an_entry_names_it(rig, port):
    rig.serve("11.1.2.3", port)
    rig.allow("*")
    assert rig.fetch("11.1.2.3", port) == RESET
    assert rig.uplink.dialled == []
    rig.allow("11.1.2.3", offer=["*"])
    assert rig.fetch("11.1.2.3", port) == 200


@either_version
@pytest.mark.parametrize("spelling", ["184615427", "0xb010203", "013.1.2.3", "11.1.515"])
def test_no_other_spelling_of_an_address_passes_for_a_name(rig, spelling):
    rig.serve("11.1.2.3", 80)
    rig.allow("*", "11.1.2.3")
    assert rig.lookup(spelling) is None
    connection = rig.open("11.1.2.3", 80)
    assert [connection.ask().status, connection.ask(host=spelling).status] == [200, 400]


@pytest.mark.parametrize(
    ("allow", "more", "is_relayed"),
    [(API, "", False), (API, rule("passthrough = true"), True), ("*", "", True)],
    ids=["named", "rule", "star"],
)
def test_a_guests_hello_is_relayed_only_where_policy_says(rig, allow, more, is_relayed):
    server = rig.serve(API)
    rig.allow(allow, more=more)
    trust = rig.trusts_public if is_relayed else rig.trusts_proxy
    trust.set_alpn_protocols(["of-the-guest", "http/1.1"])
    assert rig.fetch(API, trust=trust) == 200
    assert (b"of-the-guest" in server.hellos[0]) == is_relayed


@pytest.mark.parametrize("kind", ["HTTPS", "SVCB", "AAAA", "TXT"])
def test_only_addresses_are_served(rig, kind):
    rig.allow(API)
    reply = rig.query(API, kind)
    assert (reply.rcode(), reply.answer) == (dns.rcode.NOERROR, [])


def test_a_port_is_part_of_an_entry(rig):
    rig.serve(API, 22, echo)
    rig.serve(API)
    rig.allow(API, offer=["*"])
    assert rig.dial(API, 22).is_cut()
    assert rig.fetch(API) == 200
    rig.allow(f"{API}:22", offer=["*"])
    assert rig.dial(API, 22).echoes()
    assert rig.fetch(API) == RESET


@either_scheme
@pytest.mark.parametrize("words", [b"SSH-2.0-client\r\n", b"\x00\x00\x00\x08\x04\xd2\x16\x2f"])
def test_another_protocol_on_a_web_port_is_refused_at_once(rig, port, words):
    rig.serve(API, port, echo, tls=False)
    rig.allow(API)
    rig.open(API, port).send(words).is_cut()
    assert "passthrough" in rig.traffic.denials[0].remedy
    assert rig.uplink.dialled == []
    rig.allow(f"{API}:{port}", more=rule("passthrough = true"))
    assert rig.dial(API, port).echoes(words)


@pytest.mark.parametrize("port", [25, 465, 587, 2525])
def test_a_mail_port_is_closed_under_star(rig, port):
    rig.serve(API, port, echo)
    rig.serve(API, 26, echo)
    rig.allow("*")
    assert rig.dial(API, port).is_cut()
    assert rig.dial(API, 26).echoes()
    rig.allow("*", f"{API}:{port}")
    assert rig.dial(API, port).echoes()


@either_version
def test_a_wildcard_stands_for_whole_labels_and_not_the_apex(rig):
    rig.serve("a.b.example.com")
    rig.allow("*.example.com")
    assert rig.fetch("a.b.example.com") == 200
    for host in ("example.com", "badexample.com", "a.example.com.test"):
        assert rig.fetch(host) == NO_NAME


@either_version
@pytest.mark.parametrize("ceilings", [{"offer": [API]}, {"offer": ["*"], "ceiling": (API,)}])
def test_a_machine_gets_nothing_beyond_a_ceiling(rig, ceilings):
    rig.serve(API)
    rig.allow(API, OTHER, **ceilings)
    assert rig.fetch(API) == 200
    assert rig.fetch(OTHER) == NO_NAME
    assert rig.fetch(OTHER, address=str(FakeIpTable().address(OTHER))) == RESET
    assert rig.uplink.lookups == [API]
    assert "beyond" in rig.rules_cited


@pytest.mark.parametrize("host", ["nexus.corp.local", "nas.home.arpa", "wiki"])
def test_a_companys_own_names_are_like_any_other(rig, host):
    rig.serve(host)
    rig.allow(offer=[host])
    assert rig.fetch(host) == NO_NAME
    assert rig.rules_cited == "not in this machine's egress"
    rig.allow(host)
    assert rig.fetch(host) == 200
    assert rig.dial(host, 0).is_cut()
