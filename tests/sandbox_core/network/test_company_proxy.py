import pytest

from sandbox_core.network.host_settings import UpstreamProxy
from sandbox_core.network.host_settings.settings import Proxies
from tests.sandbox_core.network.rig import API, NO_NAME, OTHER, either_scheme, rule
from tests.sandbox_core.network.sockets import OK, echo

PASSWORD = "Basic of-the-host"
PROXY = UpstreamProxy("proxy.test", 3128, PASSWORD)


@pytest.fixture
def company(rig):
    """It answers plain HTTP itself, and tunnels only to the servers in `behind`."""

    def handle(server, connection):
        while True:
            server.requests.append(message := connection.message())
            method, target, _ = message.line.split()
            if method != "CONNECT":
                connection.send(OK)
            elif target in server.behind:
                return server.behind[target].take(connection.send(server.opening))
            else:
                return connection.send(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")

    server = rig.serve(PROXY.host, PROXY.port, handle, at="10.0.0.1")
    server.behind = {f"{API}:443": rig.server(context=rig.public_authority.context_for(API))}
    server.opening = b"HTTP/1.1 200 Connection established\r\n\r\n"
    rig.set_host(proxies=Proxies(PROXY, PROXY, ("exempt.test",)))
    return server


@pytest.mark.parametrize("allow", [API, "*"])
def test_tls_goes_by_connect_and_the_password_goes_no_further(rig, company, allow):
    rig.allow(allow)
    trust = rig.trusts_public if allow == "*" else rig.trusts_proxy
    assert rig.fetch(API, trust=trust) == 200
    assert company.lines == [f"CONNECT {API}:443"]
    assert company.requests[0].all("proxy-authorization") == [PASSWORD]
    (inner,) = company.behind[f"{API}:443"].requests
    assert inner.raw == f"GET / HTTP/1.1\r\nHost: {API}\r\n\r\n".encode()


def test_plain_http_goes_by_request_with_the_hosts_password_alone(rig, company):
    rig.allow(API)
    connection = rig.open(API, 80)
    assert connection.ask("GET /a?b", "Proxy-Authorization: Basic theirs").status == 200
    assert connection.ask("PUT /c", body=b"data").status == 200
    assert company.lines == [f"GET http://{API}/a?b", f"PUT http://{API}/c"]
    assert [each.all("proxy-authorization") for each in company.requests] == [[PASSWORD]] * 2
    assert len(company.connections) == 1


def test_plain_http_on_another_port_needs_no_tunnel(rig, company):
    rig.allow(f"{API}:8080")
    assert rig.fetch(API, 8080) == 200
    assert company.lines == [f"GET http://{API}:8080/"]


def test_proxy_for_plain_http_alone_is_used_on_another_port_too(rig, company):
    direct = rig.serve(API, 8080)
    rig.set_host(proxies=Proxies(for_plain_http=PROXY))
    rig.allow(f"{API}:8080")
    assert rig.fetch(API, 8080) == 200
    assert (company.lines, direct.lines) == ([f"GET http://{API}:8080/"], [])


@pytest.mark.parametrize("port", [443, 8080])
def test_a_host_header_without_a_port_does_not_turn_the_proxy_to_port_80(rig, company, port):
    rig.allow(f"{API}:{port}", more=rule('methods = ["GET"]'))
    assert rig.dial(API, port).ask(host=API).status == 200
    assert company.lines == [f"GET http://{API}:{port}/"]


def test_greeting_that_comes_with_the_proxys_answer_is_not_lost(rig, company):
    company.behind[f"{API}:22"] = rig.server(echo)
    company.opening += b"SSH-2.0-server\r\n"
    rig.allow(f"{API}:22")
    connection = rig.dial(API, 22).send(b"SSH-2.0-client\r\n")
    assert connection.read(32) == b"SSH-2.0-server\r\nSSH-2.0-client\r\n"


@either_scheme
def test_proxy_hears_only_of_what_policy_allows(rig, company, port):
    rig.uplink.names["inside.test"] = ["10.0.0.2"]
    rig.allow(API, "inside.test", more=rule('methods = ["GET"]'))
    assert rig.fetch(OTHER, port) == NO_NAME
    assert rig.fetch(API, port, "PUT /") == 403
    assert rig.fetch("inside.test", port) == 403
    assert rig.dial("10.0.0.1", PROXY.port).is_cut()
    assert rig.uplink.dialled == []
    assert rig.fetch(API, port) == 200


@either_scheme
@pytest.mark.parametrize("host", ["a.exempt.test", "pinned.test"])
def test_exempt_or_pinned_host_is_dialled_directly_without_the_password(rig, company, host, port):
    server = rig.serve(host, port, at="11.0.0.9")
    rig.allow(host, more='[upstream.pin]\n"pinned.test" = "11.0.0.9"')
    assert rig.fetch(host, port) == 200
    assert server.requests[0].raw == f"GET / HTTP/1.1\r\nHost: {host}\r\n\r\n".encode()
    assert not company.connections


def test_refusal_by_the_proxy_is_an_outage_and_nothing_goes_round_it(rig, company):
    direct = rig.serve(OTHER)
    rig.allow(OTHER)
    answer = rig.open(OTHER).ask()
    assert answer.status == 502
    assert rig.traffic.hosts_failed == [f"{OTHER}: the upstream proxy answered 403"]
    assert not direct.connections


@either_scheme
def test_unusable_proxy_setting_lets_nothing_go_directly(rig, port):
    rig.serve(API, port)
    rig.allow(API)
    assert rig.fetch(API, port) == 200
    rig.set_host(proxies=Proxies.unknown("It is a SOCKS proxy."))
    assert rig.fetch(API, port) == 502
    assert len(rig.uplink.dialled) == 1
