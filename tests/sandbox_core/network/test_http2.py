"""What is peculiar to HTTP/2. The guards that both versions share are marked `either_version`."""

import random
from contextlib import suppress

import pytest
from h2 import events
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from hyperframe.frame import ContinuationFrame, GoAwayFrame, HeadersFrame, SettingsFrame

from policies.network.presets import Source
from sandbox_core.network.admission import Admission
from sandbox_core.network.http2 import connection as limits
from sandbox_core.network.messages import MAX_REQUEST_HEAD_BYTES
from tests.sandbox_core.network.fake_provider import REAL, STARS
from tests.sandbox_core.network.http2 import PREFACE, Peer
from tests.sandbox_core.network.rig import (
    API,
    MIB,
    OTHER,
    either_scheme,
    either_version,
    only_http2,
    rule,
)
from tests.sandbox_core.network.sockets import CUT, request

OK = [(":status", "200")]


def ends(rig):
    """The guest's end, its first stream and the server's end, which has read that request."""
    server = rig.serve(API, 443, None)
    guest = rig.open(API)
    stream_id = guest.start("POST /", ends=False)
    far = Peer(server.accept(), is_client=False)
    far.next(0, events.RequestReceived)
    return guest, stream_id, far


def farewell(guest):
    return guest.next(0, events.ConnectionTerminated).error_code


def test_a_client_that_offers_both_works_with_a_server_of_http1(rig, clients):
    rig.serve(API)
    rig.allow(API)
    assert clients.curl("--http2", "-w", " %{http_version}", f"https://{API}/") == b"ok 1.1"


@only_http2
def test_it_is_translated_for_a_server_of_http1(rig):
    def mirror(server, connection):
        while True:
            server.requests.append(asked := connection.message())
            head = b"HTTP/1.1 200 OK\r\nConnection: x-hop\r\nX-Hop: 1\r\nContent-Length: %d\r\n\r\n"
            connection.send(head % len(asked.body) + asked.body)

    server = rig.serve(API, 443, mirror, protocol="http/1.1")
    rig.allow(API)
    guest, body = rig.open(API), random.Random(0).randbytes(5 * MIB)
    answer = guest.ask("PUT /", body=body)
    assert (answer.body == body, answer.all("x-hop")) == (True, [])
    hidden = b"0\r\n\r\n" + request(API, "GET /hidden")
    stream_id = guest.start("POST /", "Cookie: a=1", "Cookie: b=2", ends=False)
    guest.data(stream_id, hidden, ends=True)
    assert guest.answer(stream_id).body == hidden
    assert (server.lines, len(server.connections)) == (["PUT /", "POST /"], 1)
    assert server.requests[1].all("cookie") == ["a=1; b=2"]


@only_http2
@pytest.mark.parametrize(
    ("line", "headers"),
    [
        ("GET / HTTP/1.1\r\nHost: a\r\n\r\nGET /hidden", []),
        ("GET /a b", []),
        ("GET\t/hidden /", []),
        (f"GET https://{OTHER}/", []),
        ("CONNECT /", [(":protocol", "websocket")]),
        ("GET /", [(":path", "/hidden")]),
        ("GET /", [("host", OTHER)]),
        ("GET /", [("x-a", "b\r\nTransfer-Encoding: chunked")]),
        ("GET /", [("x-a: b", "c")]),
        ("GET /", [("x(a)", "c")]),
        ("POST /", [("transfer-encoding", "chunked")]),
        ("POST /", [("content-length", "5"), ("content-length", "6")]),
        ("GET /", [("connection", "upgrade"), ("upgrade", "websocket")]),
    ],
)
def test_nothing_can_be_smuggled_to_a_server_of_http1(rig, line, headers):
    rig.serve(API, protocol="http/1.1")
    rig.allow(API)
    guest = rig.open(API)
    try:
        assert guest.ask(line, *headers).status == 400
    except EOFError:
        assert farewell(guest) == ErrorCodes.PROTOCOL_ERROR
    assert (rig.traffic.hosts_denied, rig.uplink.dialled) == ([API], [])
    assert rig.fetch(API) == 200


@only_http2
@pytest.mark.parametrize("how", ["no data", "short", "long"])
def test_a_body_that_is_not_of_its_stated_length_is_never_completed(rig, how):
    server = rig.serve(API, protocol="http/1.1")
    rig.allow(API)
    guest = rig.open(API)
    stream_id = guest.start("POST /", "Content-Length: 5", ends=how == "no data")
    if how == "long":
        guest.data(stream_id, b"12345" + request(API, "GET /hidden"))
        assert farewell(guest) == ErrorCodes.PROTOCOL_ERROR
    else:
        if how == "short":
            guest.data(stream_id, b"123")
            guest.head(stream_id, [("x-trailer", "1")], ends=True)
        assert guest.answer(stream_id).status == 400
        assert guest.ask("GET /next").status == 200
    assert set(server.lines) <= {"GET /next"}


@only_http2
@either_scheme
def test_the_scheme_must_be_that_of_the_connection(rig, port):
    server = rig.serve(API, port)
    rig.allow(API)
    guest = rig.open(API, port)
    assert guest.ask().status == 200
    guest.scheme = "https" if port == 80 else "http"
    assert (guest.ask().status, len(server.requests)) == (400, 1)


@only_http2
def test_trailers_and_interim_answers_are_scrubbed(rig, new_lease):
    new_lease()
    guest, stream_id, far = ends(rig)
    far.head(1, [(":status", "103"), ("link", REAL)])
    far.head(1, OK)
    far.head(1, [("x-error", REAL), ("set-cookie", "a=b")], ends=True)
    interim = guest.next(stream_id, events.InformationalResponseReceived)
    assert interim.headers[1] == ("link", STARS.decode())
    assert guest.body(stream_id) == (b"", [("x-error", STARS.decode())])


@only_http2
@pytest.mark.parametrize("how", ["hangs up", "short"])
def test_an_answer_that_is_cut_short_ends_in_a_reset(rig, how):
    rig.allow(API)
    guest, stream_id, far = ends(rig)
    far.head(1, [*OK, ("content-length", "9")] if how == "short" else OK)
    far.data(1, b"half")
    far.head(1, [("x", "y")], ends=True) if how == "short" else far.connection.close()
    with pytest.raises(CUT):
        guest.answer(stream_id)
    assert "broke off" in rig.traffic.hosts_failed[0]


@only_http2
def test_an_answer_that_its_server_resets_is_a_failure_whatever_the_code(rig):
    rig.allow(API)
    guest, stream_id, far = ends(rig)
    far.head(1, OK)
    far.data(1, b"half")
    far.codec.reset_stream(1, ErrorCodes.NO_ERROR)
    far.flush()
    code = guest.next(stream_id, events.StreamReset).error_code
    assert rig.traffic.hosts_failed == [f"{API}: the server reset the request"]
    assert code == ErrorCodes.INTERNAL_ERROR


@only_http2
def test_the_checksum_of_a_widened_range_does_not_come_as_a_trailer(rig, new_lease):
    server, lease = rig.serve(API, 443, None), new_lease()
    guest = rig.open(API)
    stream_id = guest.start("GET /", lease.bearer, "Range: bytes=0-0")
    far = Peer(server.accept(), is_client=False)
    far.next(0, events.RequestReceived)
    far.head(1, [(":status", "206"), ("content-range", "bytes 0-3/4")])
    far.data(1, b"abcd")
    far.head(1, [("content-digest", "sha-256=:AAAA:"), ("x-took", "1")], ends=True)
    guest.next(stream_id, events.ResponseReceived)
    assert guest.body(stream_id) == (b"a", [("x-took", "1")])


@only_http2
def test_a_reset_is_passed_on_in_either_direction(rig):
    rig.allow(API)
    guest, first, far = ends(rig)
    guest.codec.reset_stream(first)
    second = guest.start()
    assert far.next(1, events.StreamReset).error_code == ErrorCodes.CANCEL
    far.next(0, events.RequestReceived)
    far.connection.send(GoAwayFrame(last_stream_id=1).serialize())
    assert guest.next(second, events.StreamReset).error_code == ErrorCodes.REFUSED_STREAM


@only_http2
def test_a_stream_that_is_not_read_holds_only_a_window_and_stalls_no_other(rig):
    rig.allow(API)
    guest, stalled, far = ends(rig)
    guest.opens_windows = False
    guest.codec.increment_flow_control_window(16 * MIB)
    far.head(1, OK)
    sent_bytes = 0
    for _ in range(20):
        far.data(1, bytes(room := far.codec.local_flow_control_window(1)))
        sent_bytes += room
        far.sync()
    assert limits.SERVER_WINDOW_BYTES <= sent_bytes < 1.5 * limits.SERVER_WINDOW_BYTES
    other = guest.start()
    far.head(far.next(0, events.RequestReceived).stream_id, OK)
    far.data(3, b"ok", ends=True)
    assert guest.answer(other).body == b"ok"
    guest.codec.increment_flow_control_window(16 * MIB, stalled)
    guest.flush()
    far.data(1, b"", ends=True)
    assert len(guest.answer(stalled).body) == sent_bytes


@only_http2
def test_each_open_stream_counts_as_a_connection(rig):
    rig.allow(API, more="max_connections = 2")
    guest, stream_id, far = ends(rig)
    assert b"max_connections" in guest.ask().body
    guest.data(stream_id, b"", ends=True)
    far.next(1, events.StreamEnded)
    far.head(1, OK, ends=True)
    assert guest.answer(stream_id).status == 200
    guest.sync()
    guest.start()
    assert far.next(0, events.RequestReceived).stream_id == 3


def too_many_streams(guest):
    guest.sync()
    guest.codec.remote_settings.max_concurrent_streams = 1000
    guest.codec.remote_settings.acknowledge()
    for _ in range(limits.MAX_STREAMS + 1):
        guest.start("POST /", ends=False)


def resets(guest):
    for _ in range(limits.MAX_DISRUPTIONS + 1):
        stream_id = guest.codec.get_next_available_stream_id()
        fields = {":method": "GET", ":scheme": "https", ":authority": API, ":path": "/"}
        guest.codec.send_headers(stream_id, fields.items())
        guest.codec.reset_stream(stream_id)
    guest.flush()


def continuations(guest, *between):
    frames = [HeadersFrame(1), *[*between, ContinuationFrame(1, bytes(16000))] * 3]
    guest.connection.send(b"".join(each.serialize() for each in frames))


FLOODS = {
    "100 streams": too_many_streams,
    "at most 500": resets,
    "a head must be under": continuations,
    "must be under 32": lambda guest: continuations(guest, GoAwayFrame()),
    "heads under": lambda guest: guest.start("GET /", *[f"X: {'a' * 1000}"] * 40),
    "at most 16 KiB": lambda guest: guest.connection.send(b"\xff\xff\xff\0\0\0\0\0\1"),
    "64 settings": lambda guest: guest.connection.send(
        SettingsFrame(settings=dict.fromkeys(range(100, 200), 1)).serialize()
    ),
}


@only_http2
@pytest.mark.parametrize("rule_cited", FLOODS)
def test_a_flood_ends_its_connection_with_a_denial(rig, rule_cited):
    rig.serve(API, protocol="http/1.1")
    rig.allow(API)
    guest = rig.open(API)
    FLOODS[rule_cited](guest)
    assert farewell(guest) != ErrorCodes.NO_ERROR
    guest.connection.rest()
    assert rule_cited in rig.rules_cited
    assert rig.fetch(API, 443, "GET /", f"X: {'a' * int(0.9 * MAX_REQUEST_HEAD_BYTES)}") == 200


@only_http2
def test_damaged_frames_cause_no_fault_and_reach_no_other_path(rig):
    server = rig.serve(API, 80)
    rig.allow(API, more=rule('paths = ["/ok"]'))
    codec, chance = H2Connection(), random.Random(0)
    codec.initiate_connection()
    for stream_id, path in ((1, "/ok"), (3, "/no"), (5, "/ok")):
        fields = {":method": "PUT", ":scheme": "http", ":authority": API, ":path": path}
        codec.send_headers(stream_id, fields.items())
        codec.send_data(stream_id, b"body", pad_length=3)
        codec.increment_flow_control_window(10, stream_id)
    codec.send_headers(1, [("x-trailer", "1")], end_stream=True)
    codec.reset_stream(5)
    codec.ping(b"12345678")
    whole = codec.data_to_send()
    for _ in range(200):
        damaged = bytearray(whole)
        for _ in range(chance.randrange(1, 4)):
            damaged[chance.randrange(len(PREFACE), len(whole))] = chance.choice([*range(10), 255])
        guest = rig.dial(API, 80).send(damaged)
        with suppress(OSError):
            guest.send_eof()
        guest.is_cut()
        guest.close()
    assert rig.fetch(API, 80, "PUT /ok") == 200
    assert {line.split()[1] for line in server.lines} == {"/ok"}


@only_http2
def test_an_upload_waits_for_a_server_that_does_not_read(rig):
    rig.allow(API)
    guest, stream_id, far = ends(rig)
    far.opens_windows, sent_bytes = False, 0
    for _ in range(20):
        guest.data(stream_id, bytes(room := guest.codec.local_flow_control_window(stream_id)))
        sent_bytes += room
        guest.sync()
    assert limits.GUEST_WINDOW_BYTES <= sent_bytes <= 2 * limits.GUEST_WINDOW_BYTES
    far.codec.increment_flow_control_window(MIB)
    far.codec.increment_flow_control_window(MIB, 1)
    far.flush()
    guest.data(stream_id, b"", ends=True)
    assert len(far.body(1)[0]) == sent_bytes


@only_http2
def test_a_stream_from_a_private_mirror_is_cut_with_its_preset(rig):
    server = rig.serve(API, 443, None, at="10.0.0.1")
    rig.set_host(presets={"@pip": (Source(API, 443, True, is_mirror=True),)})
    rig.allow("@pip", API)
    guest = rig.open(API)
    guest.start()
    Peer(server.accept(), is_client=False).next(0, events.RequestReceived)
    rig.allow(API)
    assert guest.is_cut()


@only_http2
def test_a_body_of_no_stated_length_is_no_read(rig):
    rig.serve(API)
    rig.allow(API, more=rule('methods = ["GET"]'))
    guest = rig.open(API)
    assert [guest.answer(guest.start(ends=each)).status for each in (False, True)] == [403, 200]


@either_version
def test_a_body_that_was_read_for_a_decision_is_still_sent_on(rig, monkeypatch):
    async def admit(self, head, read_body):
        seen.extend([await read_body(), await read_body()])
        return await judge(self, head, read_body)

    seen, judge, server = [], Admission.admit, rig.serve(API)
    monkeypatch.setattr(Admission, "admit", admit)
    rig.allow(API)
    assert rig.fetch(API, 443, "POST /", body=b"query") == 200
    assert [*seen, server.requests[0].body] == [b"query"] * 3
    assert rig.fetch(API, 443, "POST /", body=bytes(MIB + 1)) == 400
