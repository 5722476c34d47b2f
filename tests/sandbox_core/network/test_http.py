"""HTTP through the gateway: what rules admit, and that it arrives as it was sent."""

import random
import select

import pytest

from sandbox_core.network import egress
from sandbox_core.network import exchange as exchanges
from sandbox_core.network.streams import FairScheduler, Flow, TcpStream, reset_on_close
from tests.sandbox_core.network.rig import (
    API,
    MIB,
    OTHER,
    connected_pair,
    either_scheme,
    either_version,
    rule,
)
from tests.sandbox_core.network.sockets import CUT, DEADLINE_S, OK, SWITCH, UPGRADE, chunk, request

CHUNKED = "Transfer-Encoding: chunked"
CHUNKED_OK = f"HTTP/1.1 200 OK\r\n{CHUNKED}\r\n\r\n".encode()


@pytest.fixture
def exchange(rig):
    """Sends the head of a request. Returns the guest's end and the server's, which has read it."""

    def begin(port, line="GET /", *headers, more=""):
        server = rig.serve(API, port, None)
        rig.allow(API, more=more)
        guest = rig.open(API, port).send(request(API, line, *headers))
        far = server.accept()
        far.head()
        return guest, far

    return begin


@either_version
@either_scheme
@pytest.mark.parametrize(
    "refused",
    [
        ("POST /v1/a",),
        ("GET /v2/a",),
        ("GET /v2?/v1/a",),
        ("GET /v1/a", "X-HTTP-Method-Override: PUT"),
        ("GET /v1/a", "X_Original_URL: /v2/a"),
    ],
    ids=" ".join,
)
def test_method_and_path_rules_bind_each_request(rig, port, refused):
    server = rig.serve(API, port)
    rig.allow(API, more=rule('methods = ["GET"]\npaths = ["/v1/*"]'))
    connection = rig.open(API, port)
    assert connection.ask("GET /v1/a").status == 200
    answer = connection.ask(*refused)
    assert answer.status == 403
    assert b"allow only GET on /v1/*" in answer.body
    assert server.lines == ["GET /v1/a"]


def test_a_pipelined_request_is_judged_by_itself(rig):
    server = rig.serve(API)
    rig.allow(API, more=rule('paths = ["/a"]'))
    connection = rig.open(API).send(request(API, "PUT /a", body=b"x") + request(API, "GET /b"))
    assert [connection.message().status, connection.message().status] == [200, 403]
    assert server.lines == ["PUT /a"]


@either_version
@pytest.mark.parametrize("dots", ["/../", "/%2e%2E/", "/..%2f", "/%252e%252e/", "/..;/", "/..\\"])
def test_dot_segments_are_refused_and_an_encoded_slash_is_untouched(rig, dots):
    server = rig.serve(API)
    rig.allow(API, more=rule('paths = ["/v1/*"]'))
    assert rig.fetch(API, 443, f"GET /v1{dots}admin") == 403
    assert rig.fetch(API, 443, "GET /v1/@a%2Fb?c=/../%2f") == 200
    assert server.lines == ["GET /v1/@a%2Fb?c=/../%2f"]


@pytest.mark.parametrize(
    "head",
    [
        f"HTTP/1.1\r\nContent-Length: 5\r\n{CHUNKED}",
        "HTTP/1.1\r\nContent-Length: 5\r\nContent-Length: 6",
        "HTTP/1.1\r\nContent-Length: +5",
        "HTTP/1.1\r\nContent-Length : 5",
        "HTTP/1.1\r\nTransfer-Encoding: gzip, chunked",
        f"HTTP/1.1\r\n{CHUNKED}\r\n{CHUNKED}",
        f"HTTP/1.1\r\nHost: {OTHER}",
        "HTTP/1.1\r\nX-A: b\rContent-Length: 5",
        f"HTTP/1.0\r\n{CHUNKED}",
        "HTTP/2.0",
    ],
)
def test_an_ambiguous_request_is_refused(rig, head):
    rig.serve(API, 80)
    rig.allow(API)
    connection = rig.open(API, 80).send(f"POST / {head}\r\nHost: {API}\r\n\r\n0\r\n\r\n".encode())
    assert connection.message().status == 400
    assert rig.uplink.dialled == []
    assert rig.fetch(API, 80, "POST /", body=b"0\r\n\r\n") == 200


def test_a_chunk_with_a_bad_ending_is_never_completed(exchange):
    guest, far = exchange(80, "POST /", CHUNKED)
    guest.send(chunk(b"good"))
    assert far.chunk() == b"good"
    guest.send(b"3\r\nbadXX0\r\n\r\n")
    assert guest.message().status == 400
    assert far.is_cut()


def test_a_request_is_written_anew(rig):
    server = rig.serve(API, 80)
    rig.allow(API)
    head = f"POST / HTTP/1.1\nX-Folded: a\n b\nHost: {API}\nKeep-Alive: 5\nX-Hop: 1\n{CHUNKED}\n"
    head += "Connection: x-hop, transfer-encoding\n\n"
    connection = rig.open(API, 80).send(head.encode() + b"2;x=y\r\nhi\r\n0\r\nX-Trailer: 1\r\n\r\n")
    assert connection.message().status == 200
    assert server.requests[0].raw == request(API, "POST /", "X-Folded: a b", CHUNKED)
    assert server.requests[0].body == b"hi"


def test_words_that_a_server_adds_to_an_answer_are_not_the_next_answer(rig):
    server = rig.serve(API, 80, None)
    rig.allow(API)
    connection = rig.open(API, 80)
    for _ in range(2):
        connection.send(request(API))
        server.accept().send(OK + b"HTTP/1.1 418 Stale\r\nContent-Length: 0\r\n\r\n")
        assert connection.message().status == 200


@either_scheme
@pytest.mark.parametrize("line", [f"CONNECT {API}:443", "CONNECT /", f"GET http://{OTHER}/"])
def test_a_server_cannot_be_asked_to_be_a_proxy(rig, port, line):
    server = rig.serve(API, port)
    rig.allow(API, more=rule("websocket = true"))
    connection = rig.open(API, port)
    assert [connection.ask().status, connection.ask(line).status] == [200, 400]
    assert server.lines == ["GET /"]


@either_scheme
def test_websocket_needs_a_rule(rig, port):
    server = rig.serve(API, port)
    rig.allow(API)
    assert rig.fetch(API, port, "GET /", *UPGRADE) == 403
    assert not server.connections
    rig.allow(API, more=rule("websocket = true"))
    connection = rig.open(API, port)
    assert connection.ask("GET /", *UPGRADE).raw == SWITCH
    assert connection.echoes(b"\x81\x02hi")


@pytest.mark.parametrize("protocol", ["h2c", "websocket, h2c"])
def test_no_other_upgrade_is_offered_to_the_server(rig, protocol):
    server = rig.serve(API, 80)
    rig.allow(API, more=rule("websocket = true"))
    connection = rig.open(API, 80)
    assert connection.ask("GET /", "Connection: Upgrade", f"Upgrade: {protocol}").status == 200
    assert connection.ask().status == 200
    assert [each.raw for each in server.requests] == [request(API)] * 2


@pytest.mark.parametrize(
    ("headers", "answer"), [((), SWITCH), (UPGRADE, SWITCH.replace(b"websocket", b"h2c"))]
)
def test_a_server_cannot_switch_to_what_was_not_granted(exchange, headers, answer):
    guest, far = exchange(80, "GET /", *headers, more=rule("websocket = true"))
    far.send(answer)
    assert guest.message().status == 502


def test_what_follows_a_declined_upgrade_is_still_judged(exchange):
    guest, far = exchange(80, "GET /", *UPGRADE, more=rule("websocket = true"))
    guest.send(request(OTHER))
    far.send(OK)
    assert [guest.message().status, guest.message().status] == [200, 403]
    assert far.rest() == b""


@either_scheme
def test_frames_that_come_with_the_upgrade_are_not_lost(rig, port):
    server = rig.serve(API, port, None)
    rig.allow(API, more=rule("websocket = true"))
    guest = rig.open(API, port).send(request(API, "GET /", *UPGRADE) + b"up")
    far = server.accept()
    far.head()
    far.send(SWITCH + b"down")
    assert (guest.head().status, guest.read(4), far.read(2)) == (101, b"down", b"up")


@either_scheme
def test_bodies_stream_both_ways_at_once(exchange, port):
    guest, far = exchange(port, "POST /", CHUNKED)
    far.send(CHUNKED_OK)
    assert guest.head().status == 200
    for data in (b"one", b"two", b""):
        guest.send(chunk(data))
        far.send(chunk(far.chunk().upper()))
        assert guest.chunk() == data.upper()


@either_scheme
def test_large_bodies_arrive_whole(rig, port):
    def mirror(server, connection):
        body = connection.message().body
        connection.send(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    rig.serve(API, port, mirror)
    rig.allow(API)
    body = random.Random(0).randbytes(12 * MIB + 1)
    is_whole = rig.open(API, port).ask("PUT /", body=body).body == body
    assert is_whole


@either_scheme
def test_client_can_wait_for_100_continue(exchange, port):
    guest, far = exchange(port, "PUT /", "Expect: 100-continue", "Content-Length: 4")
    far.send(b"HTTP/1.1 100 Continue\r\n\r\n")
    assert guest.head().status == 100
    guest.send(b"data")
    assert far.read(4) == b"data"
    far.send(OK)
    assert guest.message().body == b"ok"


@either_scheme
def test_server_can_refuse_a_body_before_it_is_over(exchange, port):
    guest, far = exchange(port, "PUT /", f"Content-Length: {MIB}")
    guest.send(b"start")
    far.send(b"HTTP/1.1 413 Too Large\r\nConnection: close\r\nContent-Length: 3\r\n\r\nbig")
    answer = guest.message()
    assert (answer.body, answer.all("connection")) == (b"big", ["close"])
    assert guest.rest() == b""


@either_scheme
@pytest.mark.parametrize("says", [b"Connection: close\r\n", b""], ids=["closing", "staying"])
def test_client_that_is_refused_before_its_body_is_told_to_connect_again(exchange, port, says):
    guest, far = exchange(port, "PUT /", "Expect: 100-continue", f"Content-Length: {MIB}")
    far.send(b"HTTP/1.1 403 No\r\n%sContent-Length: 0\r\n\r\n" % says)
    assert guest.message().all("connection") == ["close"]
    assert guest.rest() == b""


def test_no_upload_fails_for_following_one_that_was_refused_early(rig, clients):
    def store(server, connection):
        while "/refused" not in (head := connection.head()).line:
            connection.send(b"HTTP/1.1 100 Continue\r\n\r\n")
            server.requests.append(connection.read(int(head.all("content-length")[0])))
            connection.send(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        connection.send(b"HTTP/1.1 403 No\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")

    server = rig.serve(API, 443, store)
    rig.allow(API)
    with clients.s3("own-key") as s3:
        for number in range(30):
            with pytest.raises(s3.exceptions.ClientError, match="403"):
                s3.put_object(Bucket="bucket", Key="refused", Body=b"x" * 1000)
            s3.put_object(Bucket="bucket", Key="taken", Body=b"%d" % number)
    assert server.requests == [b"%d" % number for number in range(30)]


@either_scheme
def test_server_that_accepts_early_still_gets_the_whole_body(exchange, port):
    guest, far = exchange(port, "PUT /", "Content-Length: 4")
    far.send(b"HTTP/1.1 202 Accepted\r\nConnection: close\r\nContent-Length: 2\r\n\r\nok")
    assert guest.message().status == 202
    guest.send(b"data")
    assert far.read(4) == b"data"


def test_trailer_that_tells_of_a_failure_arrives(exchange):
    guest, far = exchange(80)
    far.send(f"HTTP/1.1 200 OK\r\nTrailer: X-Error\r\n{CHUNKED}\r\n\r\n".encode())
    far.send(chunk(b"half") + b"0\r\nX-Error: disk\r\nX-Unannounced: 1\r\n\r\n")
    assert (guest.head().all("trailer"), guest.chunk()) == (["X-Error"], b"half")
    assert guest.until(b"\r\n\r\n") == b"0\r\nX-Error: disk\r\n\r\n"


@either_scheme
def test_connections_are_kept_alive_on_both_sides(rig, port):
    server = rig.serve(API, port)
    rig.allow(API)
    connection = rig.open(API, port)
    assert {connection.ask("PUT /", body=b"x" * size).status for size in range(40)} == {200}
    assert len(server.connections) == 1
    assert connection.ask("GET /", "Connection: close").status == 200
    assert connection.rest() == b""


@either_scheme
def test_kept_connection_outlives_a_server_that_has_hung_up(rig, exchange, port):
    guest, far = exchange(port)
    far.send(OK)
    assert guest.message().status == 200
    far.close()
    rig.serve(API, port)
    assert guest.ask().status == 200


@either_scheme
def test_client_that_has_closed_its_half_still_gets_its_answer(exchange, port):
    guest, far = exchange(port)
    guest.send_eof()
    far.send(OK)
    assert guest.rest() == OK


@either_scheme
def test_silent_server_is_told_that_its_client_has_gone(rig, exchange, port, monkeypatch):
    monkeypatch.setattr(exchanges, "HALF_CLOSE_DELAY_S", 0)
    guest, far = exchange(port)
    guest.send_eof()
    assert far.rest() == b""
    far.close()
    rig.wait_released(*rig.accepted)


@either_scheme
def test_answer_that_ends_with_its_connection_arrives_whole(exchange, port):
    guest, far = exchange(port)
    far.send(b"HTTP/1.0 200 OK\r\n\r\nall of it").send_eof()
    assert guest.message().body == b"all of it"


def test_answer_of_no_stated_length_is_cut_if_its_tls_breaks_off(rig, exchange):
    guest, far = exchange(443)
    far.send(b"HTTP/1.0 200 OK\r\n\r\nhalf of").close()
    with pytest.raises(CUT):
        guest.message()
    assert "broke off" in rig.traffic.hosts_failed[0]


def test_reset_that_meets_a_write_is_not_read_as_a_clean_end(portal):
    ours, theirs = connected_pair()
    reset_on_close(theirs)
    theirs.sendall(b"half of")
    theirs.close()
    hung_up = select.poll()
    hung_up.register(ours, select.POLLHUP)
    assert hung_up.poll(DEADLINE_S * 1000)

    async def use():
        stream = TcpStream(ours, Flow(FairScheduler(), DEADLINE_S, lambda: None))
        with pytest.raises(ConnectionError):
            await stream.send(b"more")
        assert await stream.receive() == b"half of"
        with pytest.raises(ConnectionError):
            await stream.receive()

    with ours:
        portal.call(use)


@either_scheme
@pytest.mark.parametrize("start", [OK[:-1], CHUNKED_OK + chunk(b"part")], ids=["length", "chunks"])
def test_answer_that_is_cut_short_ends_in_a_reset(rig, exchange, port, start):
    guest, far = exchange(port)
    far.send(start).close()
    assert guest.is_cut()
    assert "broke off" in rig.traffic.hosts_failed[0]


def test_upload_that_is_cut_short_ends_in_a_reset(exchange):
    guest, far = exchange(80, "PUT /", "Content-Length: 9")
    guest.send(b"part").close()
    assert far.is_cut()


@pytest.mark.parametrize("words", [b"", b"220 not HTTP\r\n\r\n"])
def test_server_that_gives_no_answer_is_an_outage(exchange, words):
    guest, far = exchange(80)
    far.send(words).close()
    assert guest.message().status == 502


def test_answers_to_head_have_no_body(exchange):
    guest, far = exchange(80, "HEAD /")
    far.send(OK.removesuffix(b"ok"))
    assert guest.head().all("content-length") == ["2"]
    assert guest.send(request(OTHER, "HEAD /")).head().status == 403
    assert guest.rest() == b""


def test_old_client_is_sent_neither_chunks_nor_an_interim_answer(rig):
    server = rig.serve(API, 80, None)
    rig.allow(API)
    guest = rig.open(API, 80).send(b"GET / HTTP/1.0\r\n\r\n")
    server.accept().send(b"HTTP/1.1 103 Hints\r\n\r\n" + CHUNKED_OK + chunk(b"ok") + chunk(b""))
    assert (guest.head().status, guest.rest()) == (200, b"ok")


@pytest.mark.parametrize("seed", range(4))
def test_requests_arrive_the_same_however_they_are_framed_and_split(rig, seed):
    server = rig.serve(API)
    rig.allow(API)
    chance, stream = random.Random(seed), b""
    # Each body is a request too, which a slip in framing would bring to life.
    bodies = [request(API, "GET /hidden") * chance.randrange(4) for _ in range(12)]
    for number, body in enumerate(bodies):
        if body and chance.random() < 0.5:
            cut = chance.randrange(1, len(body))
            stream += request(API, f"PUT /{number}", CHUNKED)
            stream += chunk(body[:cut]) + chunk(body[cut:]) + chunk(b"")
        else:
            stream += request(API, f"PUT /{number}", body=body)
    connection = rig.open(API)
    while stream:
        size = chance.choice([1, 2, 7, 60, 300])
        connection.send(stream[:size])
        stream = stream[size:]
    assert {connection.message().status for _ in bodies} == {200}
    assert server.lines == [f"PUT /{number}" for number in range(len(bodies))]
    assert [each.body for each in server.requests] == bodies


@either_version
def test_trace_is_never_passed_on(rig):
    server = rig.serve(API)
    rig.allow(API)
    assert [rig.fetch(API, 443, f"{each} /") for each in ("TRACE", "track", "GET")] == [
        400,
        400,
        200,
    ]
    assert len(server.requests) == 1


@either_version
@pytest.mark.parametrize(("methods", "status"), [('["GET"]', 403), ('["GET", "POST"]', 200)])
def test_a_rule_that_only_reads_lets_no_body_out(rig, methods, status):
    rig.serve(API)
    rig.allow(API, more=rule(f"methods = {methods}"))
    assert (rig.fetch(API), rig.fetch(API, body=b"data")) == (200, status)


def test_client_that_waits_for_a_greeting_is_told_that_only_http_is_allowed(rig, monkeypatch):
    rig.serve(API, 3306)
    rig.allow(f"{API}:3306", more=rule('methods = ["GET"]'))
    assert rig.fetch(API, 3306) == 200
    monkeypatch.setattr(egress, "SILENCE_S", 0.01)
    assert rig.dial(API, 3306).is_cut()
    assert "only HTTP" in rig.rules_cited
