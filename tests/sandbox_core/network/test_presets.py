"""What presets open, and where a mirror's token goes."""

import pytest

from policies.network.presets import Source
from tests.sandbox_core.network.rig import API, NO_NAME, OTHER, either_scheme, either_version
from tests.sandbox_core.network.sockets import request

MIRROR = "mirror.example.com"
TOKEN = "Bearer of-the-host"


def mirror(port=443, prefix="/pypi/", token=TOKEN):
    return Source(MIRROR, port, port == 443, prefix, is_mirror=True, authorization=token)


def tokens(server):
    return [each.all("authorization") for each in server.requests]


@either_version
@either_scheme
def test_the_proxy_signs_in_to_a_mirror_and_refuses_a_guests_own_credentials(rig, port):
    server = rig.serve(MIRROR, port)
    rig.set_host(presets={"@pip": (mirror(port),)})
    rig.allow("@pip")
    connection = rig.open(MIRROR, port)
    answers = [
        connection.ask("GET /pypi/a"),
        connection.ask("GET /pypi/a", "AUTHORIZATION: Bearer theirs"),
    ]
    assert [each.status for each in answers] == [200, 403]
    assert tokens(server) == [[TOKEN]]
    assert "signs in" in rig.rules_cited
    assert "of-the-host" not in f"{answers} {rig.traffic}"


@either_version
def test_guests_credentials_pass_to_a_host_that_has_none_of_the_proxys(rig):
    server = rig.serve(API)
    rig.allow(API)
    assert rig.fetch(API, 443, "GET /", "Authorization: Bearer theirs") == 200
    assert tokens(server) == [["Bearer theirs"]]


@either_version
@pytest.mark.parametrize(
    "line", ["GET /other", "GET /pypi", "GET /pypi/../a", "GET /pypi/%2e%2e/a", "OPTIONS /pypi/a"]
)
def test_a_token_goes_only_with_reads_under_its_prefix(rig, line):
    server = rig.serve(MIRROR)
    rig.set_host(presets={"@pip": (mirror(),)})
    rig.allow("@pip")
    assert rig.fetch(MIRROR, 443, line) == 403
    rig.allow("@pip", MIRROR)
    connection = rig.open(MIRROR)
    assert [connection.ask(each).status for each in ("GET /pypi/a", line)] == [200, 200]
    assert tokens(server) == [[TOKEN], []]


@either_version
@pytest.mark.parametrize(("port", "tls"), [(443, False), (80, True)])
def test_a_token_goes_only_by_its_own_scheme(rig, port, tls):
    server = rig.serve(MIRROR, port, tls=tls)
    rig.set_host(presets={"@pip": (mirror(port),)})
    rig.allow("@pip")
    assert rig.fetch(MIRROR, port, "GET /pypi/a", tls=tls) == 403
    assert rig.uplink.dialled == []
    rig.allow("@pip", MIRROR)
    assert rig.fetch(MIRROR, port, "GET /pypi/a", tls=tls) == 200
    assert tokens(server) == [[]]


@either_version
def test_a_token_goes_to_no_other_port(rig):
    server = rig.serve(MIRROR, 8443, tls=True)
    rig.set_host(presets={"@pip": (mirror(),)})
    rig.allow("@pip", f"{MIRROR}:8443")
    assert rig.fetch(MIRROR, 8443, "GET /pypi/a", tls=True) == 200
    assert tokens(server) == [[]]


@either_version
def test_a_token_goes_to_no_server_that_is_not_verified(rig):
    server = rig.serve(MIRROR, named=OTHER)
    rig.set_host(presets={"@pip": (mirror(),)})
    rig.allow("@pip")
    assert rig.fetch(MIRROR, 443, "GET /pypi/a") == 502
    assert not server.requests


@either_version
def test_a_mirror_in_the_hosts_settings_opens_nothing_by_itself(rig):
    server = rig.serve(MIRROR)
    rig.set_host(presets={"@pip": (mirror(),)})
    rig.allow("@npm", offer=["@npm", "@pip"])
    assert rig.fetch(MIRROR) == NO_NAME
    rig.allow("@pip", offer=["@npm"])
    assert rig.fetch(MIRROR) == NO_NAME
    rig.allow(MIRROR)
    assert rig.fetch(MIRROR, 443, "GET /pypi/a") == 200
    rig.allow("@pip")
    assert rig.fetch(MIRROR, 443, "GET /pypi/a") == 200
    assert tokens(server) == [[], [TOKEN]]


def test_mirrors_on_one_server_each_get_their_own_token(rig):
    server = rig.serve(MIRROR)
    sources = (mirror(prefix="/", token="A"), mirror(prefix="/open/", token=None))
    rig.set_host(presets={"@pip": sources, "@npm": (mirror(prefix="/npm/", token="B"),)})
    rig.allow("@pip", "@npm")
    connection = rig.open(MIRROR)
    assert {connection.ask(f"GET /{each}/a").status for each in ("pypi", "npm", "open")} == {200}
    assert tokens(server) == [["A"], ["B"], []]


def test_redirect_goes_back_to_the_guest_and_is_not_followed(rig):
    server = rig.serve(MIRROR, handler=None)
    rig.set_host(presets={"@pip": (mirror(),)})
    rig.allow("@pip")
    connection = rig.open(MIRROR).send(request(MIRROR, "GET /pypi/a"))
    moved = f"HTTP/1.1 302 Found\r\nLocation: https://{OTHER}/\r\nContent-Length: 0\r\n\r\n"
    server.accept().send(moved.encode())
    assert connection.message().raw == moved.encode()
    assert rig.uplink.lookups == [MIRROR]


def test_github_serves_a_clone_and_no_push(rig):
    server = rig.serve("github.com")
    rig.allow("@github")

    def git(service):
        return [
            rig.fetch("github.com", 443, f"GET /a/b.git/info/refs?service={service}"),
            rig.fetch("github.com", 443, f"POST /a/b.git/{service}", body=b"0000"),
        ]

    assert git("git-upload-pack") == [200, 200]
    assert git("git-receive-pack") == [403, 403]
    assert len(server.requests) == 2
    assert rig.dial("github.com", 22).is_cut()
    rig.allow("@github", "github.com")
    assert git("git-receive-pack") == [200, 200]


@pytest.mark.parametrize("framing", ["Content-Length: 1", "Transfer-Encoding: chunked"])
def test_a_presets_read_carries_no_body(rig, framing):
    server = rig.serve("api.github.com")
    rig.allow("@github")
    assert rig.fetch("api.github.com", 443, "GET /", framing) == 403
    assert rig.fetch("api.github.com", 443, "GET /", "Content-Length: 0") == 200
    assert len(server.requests) == 1


@either_version
@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/api/npm/all/auth", 200),
        ("/api/npm/all/auth/-/auth-1.0.0.tgz", 200),
        ("/api/npm/all/auth/scope", 403),
        ("/api/npm/all/%41uth;x/scope", 403),
        ("/api/npm/auth", 403),
        ("/api/security/encryptedPassword", 403),
        ("/-/npm/v1/tokens", 403),
    ],
)
def test_a_mirror_is_not_asked_for_its_login(rig, path, status):
    rig.serve(MIRROR)
    rig.set_host(presets={"@npm": (mirror(prefix="/"),)})
    rig.allow("@npm")
    assert rig.fetch(MIRROR, 443, f"GET {path}") == status


@pytest.mark.parametrize(("token", "cookies"), [(TOKEN, []), (None, ["session=1"])])
def test_a_session_that_the_proxy_began_stays_on_the_host(rig, token, cookies):
    def with_cookie(server, connection):
        connection.message()
        connection.send(b"HTTP/1.1 200 OK\r\nSet-Cookie: session=1\r\nContent-Length: 0\r\n\r\n")

    rig.serve(MIRROR, 443, with_cookie)
    rig.set_host(presets={"@pip": (mirror(token=token),)})
    rig.allow("@pip")
    assert rig.open(MIRROR).ask("GET /pypi/a").all("set-cookie") == cookies


@either_version
def test_a_host_that_policy_has_dropped_is_not_reached_through_a_preset(rig):
    rig.serve("github.com")
    rig.allow("github.com", offer=["@github"])
    assert rig.fetch("github.com") == NO_NAME
    rig.allow("@github")
    assert rig.fetch("github.com") == 200
