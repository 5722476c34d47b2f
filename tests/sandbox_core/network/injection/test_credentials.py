"""What the gateway makes of placeholders."""

import base64
import gzip
import random
import zlib

import pytest

from sandbox_core.credentials import issuer, journal
from tests.sandbox_core.network.fake_provider import REAL, STARS, basic, sent, table
from tests.sandbox_core.network.rig import API, MIB, OTHER, RESET, either_version, rule
from tests.sandbox_core.network.sockets import CUT, chunk, request


@either_version
def test_it_is_swapped_in_its_headers_and_inside_basic_and_never_in_a_body(rig, new_lease):
    server, lease = rig.serve(API), new_lease('headers = ["Authorization", "X-Key"]\nuser = "me"')
    held, connection = lease.placeholder, rig.open(API)
    assert not lease.was_used
    for header in (
        lease.bearer,
        f"authorization: token {held}",
        f"Authorization: {basic(f'me:{held}')}",
        f"Authorization: {basic(f'{held}:')}",
        f"X-Key: {held}",
    ):
        assert connection.ask("POST /", header, body=held.encode()).status == 200
    assert sent(server) == [
        f"Bearer {REAL}",
        f"token {REAL}",
        basic(f"me:{REAL}"),
        basic(f"{REAL}:"),
    ]
    assert sent(server, "x-key") == [REAL]
    assert {each.body for each in server.requests} == {held.encode()}
    assert lease.was_used


@either_version
@pytest.mark.parametrize(
    ("host", "port", "line", "header", "why"),
    [
        (OTHER, 443, "GET /v1/a", "Authorization: Bearer {}", "not for this host"),
        (OTHER, 443, "GET /v1/a?x={}", "A: b", "not for this host"),
        (API, 8443, "GET /v1/a", "Authorization: Bearer {}", "not for this host"),
        (API, 80, "GET /v1/a", "Authorization: Bearer {}", "only over TLS"),
        (API, 443, "GET /v1/a", "User-Agent: {}", "goes only in authorization"),
        (API, 443, "GET /v1/{}", "A: b", "goes only in authorization"),
        (API, 443, "DELETE /v1/a", "Authorization: Bearer {}", "other methods or paths"),
        (API, 443, "GET /v2/a", "Authorization: Bearer {}", "other methods or paths"),
        (API, 443, "GET /v1/../v2", "Authorization: Bearer {}", "other methods or paths"),
        (API, 443, "TRACE /v1/a", "Authorization: Bearer {}", "TRACE"),
    ],
)
def test_anywhere_else_it_is_blocked_and_reported(rig, new_lease, host, port, line, header, why):
    servers = {(API, 443): rig.serve(API)}
    if (host, port) not in servers:
        servers[host, port] = rig.serve(host, port)
    lease = new_lease('methods = ["GET"]\npaths = ["/v1/*"]', allow=(API, OTHER, f"{API}:8443"))
    held = lease.placeholder
    assert rig.fetch(host, port, line.format(held), header.format(held)) in (400, 403)
    assert why in rig.rules_cited
    assert not servers[host, port].requests
    assert rig.fetch(API, 443, "GET /v1/a", lease.bearer) == 200


@either_version
@pytest.mark.parametrize(
    ("line", "header"),
    [
        ("GET /", "Authorization: Bearer theirs"),
        ("GET /", "Authorization: Bearer their-key-1 {}"),
        ("GET /", "Authorization: Bearer {}, theirs"),
        ("GET /", f"Authorization: {basic('them:theirs')}"),
        ("GET /", "Authorization: Bearer theirs {}"),
        ("GET /", "Authorization: AWS4-HMAC-SHA256 Credential=firecell_theirs/a"),
        ("GET /", "Authorization: AWS4-HMAC-SHA256 Credential={}/a"),
        ("GET /", "X-Api-Key: theirs"),
        ("GET /", "X_Api_Key: theirs"),
        ("GET /?Access_Token=theirs", "A: b"),
    ],
)
def test_a_key_that_the_guest_brings_is_refused_even_under_a_star(rig, new_lease, line, header):
    server, lease = rig.serve(API), new_lease(allow=["*"])
    assert rig.fetch(API, 443, line, header.format(lease.placeholder)) == 403
    assert rig.fetch(API, 443, line, header.format(lease.placeholder), lease.bearer) == 403
    rig.call(lease.end)
    assert rig.fetch(API, 443, line, header.format("x")) == 403
    assert rig.fetch(API, 443, "GET /", "Cookie: session=theirs") == 200
    assert (len(server.requests), sent(server, "cookie")) == (1, [])


@either_version
def test_a_credentials_host_is_never_passed_through(rig, new_lease):
    rig.serve(API)
    lease = new_lease(more=rule("passthrough = true"))
    assert rig.fetch(API, 443, "GET /", lease.bearer, trust=rig.trusts_proxy) == 200


@either_version
@pytest.mark.parametrize(
    ("login", "status"),
    [
        ("token:{}", 200),
        ("{}:X", 200),
        ("their-key:{}", 403),
        ("{}:theirs", 403),
        ("A{0}:{0}", 403),
    ],
)
def test_the_other_half_of_basic_auth_is_not_the_guests_to_choose(rig, new_lease, login, status):
    rig.serve(API)
    header = f"Authorization: {basic(login.format(new_lease().placeholder))}"
    assert rig.fetch(API, 443, "GET /", header) == status


@either_version
def test_a_server_that_is_not_verified_gets_nothing(rig, new_lease):
    server, lease = rig.serve(API, named=OTHER), new_lease()
    assert rig.fetch(API, 443, "GET /", lease.bearer) == 502
    assert not server.requests


@either_version
def test_its_end_closes_its_connections_and_then_revokes(rig, new_lease, provider):
    server, lease = rig.serve(API), new_lease()
    signed_in, anonymous = rig.open(API), rig.open(API)
    assert (signed_in.ask("GET /", lease.bearer).status, anonymous.ask().status) == (200, 200)
    rig.call(lease.end)
    assert signed_in.is_cut()
    assert anonymous.ask("GET /", lease.bearer).status == 403
    assert "is dead" in rig.rules_cited
    rig.call(lease.revoked.wait)
    assert (sent(server), provider.revoked) == ([f"Bearer {REAL}"], [REAL])


@either_version
def test_it_ends_by_the_hosts_clock_and_with_a_change_of_policy(rig, new_lease):
    rig.serve(API)
    overdue, lease = new_lease(longest_s=0), new_lease()
    rig.call(overdue.revoked.wait)
    assert [rig.fetch(API, 443, "GET /", each.bearer) for each in (overdue, lease)] == [403, 200]
    rig.allow(API, more=table('methods = ["GET"]'))
    assert rig.fetch(API, 443, "GET /", lease.bearer) == 403


@either_version
def test_a_secret_is_renewed_before_it_expires(rig, new_lease, provider, monkeypatch):
    class Clock:
        now = 0
        time = classmethod(lambda cls: cls.now)

    monkeypatch.setattr(issuer, "time", Clock)
    monkeypatch.setattr(journal, "time", Clock)
    server, lease = rig.serve(API), new_lease()
    statuses = []
    for Clock.now, provider.is_down in ((49, False), (51, False), (120, True), (152, True)):
        statuses.append(rig.fetch(API, 443, "GET /", lease.bearer))
    assert statuses == [200, 200, 200, 502]
    assert [value[-1] for value in sent(server)] == ["1", "2", "2"]
    assert "could not be renewed: It is down" in rig.traffic.hosts_failed[0]


def answering(head, *pieces):
    def handler(server, connection):
        server.requests.append(connection.message())
        connection.send(b"HTTP/1.1 %s\r\nTransfer-Encoding: chunked\r\n\r\n" % head)
        connection.send(
            b"".join(map(chunk, pieces)) + b"0\r\nX-Trailer: %s\r\n\r\n" % REAL.encode()
        )

    return handler


ECHO = b'{"you sent": "%s"}' % REAL.encode()


@either_version
@pytest.mark.parametrize(
    ("coding", "body"),
    [
        (b"identity", ECHO),
        (b"gzip", gzip.compress(ECHO)),
        (b"GZIP", gzip.compress(ECHO[:20]) + gzip.compress(ECHO[20:])),
        (b"deflate", zlib.compress(ECHO)),
    ],
    ids=["plain", "gzip", "two members", "deflate"],
)
def test_an_echo_is_scrubbed_compressed_or_not_and_a_byte_at_a_time(rig, new_lease, coding, body):
    head = b"401 %s\r\nX-Echo: %s\r\nSet-Cookie: a=b\r\nContent-Encoding: %s"
    head %= (REAL.encode(), base64.b64encode(REAL.encode()), coding)
    server = rig.serve(API, 443, answering(head, *(bytes([each]) for each in body)))
    lease = new_lease()
    for headers in ([lease.bearer], []):
        answer = rig.open(API).ask("GET /", "Range: bytes=1-2", "Accept-Encoding: br", *headers)
        assert answer.body == ECHO.replace(REAL.encode(), STARS)
        assert set(answer.all("x-echo")[0]) == {"*"}
        assert answer.all("set-cookie") == []
        assert REAL not in repr(answer)
    assert sent(server, "accept-encoding") == ["identity"] * 2


@either_version
@pytest.mark.parametrize(
    ("coding", "body", "outcome"),
    [
        (b"br", ECHO, 502),
        (b"gzip, gzip", gzip.compress(gzip.compress(ECHO)), 502),
        (b"gzip", ECHO, RESET),
        (b"gzip", gzip.compress(ECHO)[:-4], RESET),
    ],
    ids=["unknown", "twice", "not so", "cut short"],
)
def test_an_answer_that_cannot_be_searched_is_not_passed_on(rig, new_lease, coding, body, outcome):
    rig.serve(API, 443, answering(b"200 OK\r\nContent-Encoding: %s" % coding, body))
    lease = new_lease()
    assert rig.fetch(API, 443, "GET /", lease.bearer, "Accept-Encoding: gzip") == outcome
    assert rig.fetch(API, 443, "GET /", lease.bearer) in (502, RESET)
    assert "cannot be searched" in rig.traffic.hosts_failed[0]


@either_version
def test_a_tightly_compressed_answer_arrives_whole(rig, new_lease):
    lease, body = new_lease(), bytes(3_000_000) + REAL.encode()
    rig.serve(API, 443, answering(b"200 OK\r\nContent-Encoding: gzip", gzip.compress(body)))
    assert rig.open(API).ask("GET /", lease.bearer).body == bytes(3_000_000) + STARS


def stored(body):
    def handler(server, connection):
        connection.message()
        head = b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n"
        connection.send(head % len(body) + body)

    return handler


@pytest.mark.parametrize("size_bytes", [1000, 3 * MIB])
def test_a_file_that_is_stored_compressed_arrives_compressed(rig, new_lease, clients, size_bytes):
    archive = gzip.compress(random.Random(0).randbytes(size_bytes))
    rig.serve(API, 443, stored(archive))
    is_the_same = clients.curl("-H", new_lease().bearer, f"https://{API}/a.tar.gz") == archive
    assert is_the_same


def test_a_large_compressed_answer_is_cut_before_the_secret_and_shows_no_length(rig, new_lease):
    start = random.Random(0).randbytes(2 * MIB)
    rig.serve(API, 443, stored(gzip.compress(start + REAL.encode() + start)))
    lease, decompressor, shown = new_lease(), zlib.decompressobj(31), []
    connection = rig.open(API).send(request(API, "GET /", lease.bearer))
    assert connection.head().all("content-length") == []
    with pytest.raises(CUT):
        shown.extend(map(decompressor.decompress, iter(connection.chunk, b"")))
    is_before_it = start.startswith(b"".join(shown))
    assert is_before_it
    assert "holds the secret" in rig.traffic.hosts_failed[0]


def test_a_trailer_and_an_interim_answer_are_scrubbed(rig, new_lease):
    head = b"103 %s\r\nLink: %s\r\n\r\nHTTP/1.1 200 OK\r\nTrailer: X-Trailer"
    rig.serve(API, 443, answering(head % (REAL.encode(), REAL.encode()), b"body"))
    lease = new_lease()
    connection = rig.open(API).send(request(API, "GET /", lease.bearer, "Connection: close"))
    assert connection.rest().count(STARS) == 3


@either_version
def test_a_users_name_is_not_overwritten_in_answers(rig, new_lease, provider):
    provider.more_fields = {"username": "release-robot"}
    rig.serve(API, 443, answering(b"200 OK", b"by release-robot, with ", REAL.encode()))
    written = table().replace('"TOKEN"', '{ TOKEN = "token", NAME = "username" }')
    lease = new_lease(written=written)
    assert rig.open(API).ask("GET /", lease.bearer).body == b"by release-robot, with " + STARS
