"""A real gRPC client and server, with the gateway between them."""

import gzip
from contextlib import ExitStack, closing

import grpc
import pytest

from sandbox_core.network.injection.grpc import MAX_DECOMPRESSED_BYTES
from tests.sandbox_core.network.fake_provider import REAL, STARS, table
from tests.sandbox_core.network.rig import API, MIB, PUBLIC, either_version, rule
from tests.sandbox_core.network.sockets import CUT, DEADLINE_S, chunk, request
from tests.support.certificates import DOMAIN, write_certificate
from tests.support.grpc_echo import Chat, call_each, expected, failure, serving

HOST = f"grpc.{DOMAIN}"
CREDENTIAL = table().replace(API, HOST)
GRPC = "Content-Type: application/grpc"


@pytest.fixture
def service(rig, clients, tmp_path):
    """Starts a server, and returns it and a channel to it."""

    def start(port=443, *, tls=True, **how):
        files = write_certificate(tmp_path)[:2]
        rig.set_host(ca_paths=(str(files[0]),))
        server = stack.enter_context(serving(0, *(files if tls else ()), **how))
        rig.uplink.names[HOST] = [str(PUBLIC)]
        rig.uplink.servers[str(PUBLIC), port] = server
        return server, stack.enter_context(clients.grpc(f"{HOST}:{port}", tls=tls))

    with ExitStack() as stack:
        yield start


def who(channel, message=b"", **how):
    return channel.unary_unary("/Echo/Who")(message, timeout=DEADLINE_S, **how)


def signed_in(lease):
    return {"metadata": [("authorization", f"Bearer {lease.placeholder}")]}


@pytest.mark.parametrize(("port", "tls"), [(443, True), (80, False), (50051, True), (50051, False)])
def test_every_kind_of_call_works_on_a_named_host(rig, service, port, tls):
    _, channel = service(port, tls=tls)
    rig.allow(f"{HOST}:{port}")
    assert call_each(channel) == expected("nobody")
    assert (len(rig.accepted), len(rig.uplink.dialled)) == (1, 1)
    assert not rig.traffic.denials + rig.traffic.hosts_failed


@pytest.mark.parametrize("compression", list(grpc.Compression), ids=lambda each: each.name)
def test_a_credential_is_swapped_and_scrubbed_everywhere(rig, service, new_lease, compression):
    _, channel = service(compression=compression)
    lease = new_lease(allow=[HOST], written=CREDENTIAL)
    assert call_each(channel, lease.placeholder) == expected(f"Bearer {STARS.decode()}")
    long = who(channel, bytes(MIB), compression=compression, **signed_in(lease))
    assert long.lstrip(b"\0") == b"Bearer " + STARS


def test_large_calls_at_once_arrive_whole_and_count_as_uploaded(rig, service):
    _, channel = service()
    rig.allow(HOST, more="max_upload_mib = 14")
    messages = [bytes([number]) * 3 * MIB for number in range(4)]
    calls = [channel.unary_unary("/Echo/Who").future(each, DEADLINE_S) for each in messages]
    are_whole = [call.result() for call in calls] == [each + b"nobody" for each in messages]
    assert are_whole
    code, details = failure(lambda: who(channel, messages[0]))
    assert (code, "max_upload_mib" in details) == ("PERMISSION_DENIED", True)


def test_a_refusal_is_a_status_that_says_why_and_other_calls_go_on(rig, service):
    _, channel = service()
    rig.allow(HOST, more=rule('paths = ["/Echo/Chat"]', HOST))
    with closing(Chat(channel, timeout=DEADLINE_S)) as chat:
        assert chat.say("before ") == "before nobody"
        code, details = failure(lambda: who(channel))
        assert (code, "only any method on /Echo/Chat" in details) == ("PERMISSION_DENIED", True)
        assert chat.say("after ") == "after nobody"


@pytest.mark.parametrize("what", ["lease", "egress", "rule"])
def test_a_stream_ends_with_what_allowed_it(rig, service, new_lease, what):
    _, channel = service()
    lease = new_lease(allow=[HOST], written=CREDENTIAL)
    with closing(Chat(channel, timeout=DEADLINE_S, **signed_in(lease))) as chat:
        assert chat.say("") == f"Bearer {STARS.decode()}"
        assert who(channel) == b"nobody"  # So that the stream is not the last request.
        {
            "lease": lambda: rig.call(lease.end),
            "egress": lambda: rig.allow(offer=[HOST], more=CREDENTIAL),
            "rule": lambda: rig.allow(HOST, more=rule('paths = ["/Echo/Who"]', HOST) + CREDENTIAL),
        }[what]()
        assert chat.call.code() == grpc.StatusCode.UNAVAILABLE


def test_a_stream_outlasts_the_farewell_of_its_server(rig, service):
    server, channel = service()
    rig.allow(HOST)
    with closing(Chat(channel, timeout=DEADLINE_S)) as chat:
        assert chat.say("a ") == "a nobody"
        server.stop(DEADLINE_S)
        while failure(lambda: who(channel)) is None:
            pass
        assert chat.say("b ") == "b nobody"
    assert chat.call.code() == grpc.StatusCode.OK


def test_a_client_of_http1_reaches_a_server_of_grpc(rig, service):
    service()
    rig.allow(HOST)
    guest = rig.open(HOST).send(request(HOST, "POST /Echo/Who", GRPC, body=framed(b"")))
    assert (guest.head().status, guest.chunk()) == (200, framed(b"nobody"))
    assert b"grpc-status: 0\r\n" in guest.until(b"\r\n\r\n")


def framed(message, flags=0):
    return bytes([flags]) + len(message).to_bytes(4) + message


def answer_with(rig, new_lease, *pieces, head=GRPC):
    def handler(server, connection):
        connection.message()
        start = f"HTTP/1.1 200 OK\r\n{head}\r\nTransfer-Encoding: chunked\r\n\r\n"
        connection.send(start.encode() + b"".join(map(chunk, [*pieces, b""])))

    rig.serve(API, 443, handler)
    bearer = new_lease().bearer
    return rig.open(API), bearer


@either_version
@pytest.mark.parametrize("kind", ["grpc", "grpc-web+proto", "connect+json"])
def test_a_compressed_message_is_scrubbed_however_it_is_split(rig, new_lease, kind):
    body = framed(gzip.compress(b"is " + REAL.encode()), 1) + framed(b"") + framed(REAL.encode())
    pieces = (bytes([each]) for each in body)
    guest, bearer = answer_with(rig, new_lease, *pieces, head=f"Content-Type: application/{kind}")
    assert guest.ask("POST /", bearer).body == framed(b"is " + STARS) + framed(b"") + framed(STARS)


@pytest.mark.parametrize(
    "body",
    [
        framed(b"snappy " + REAL.encode(), 1),
        framed(gzip.compress(b"") + gzip.compress(REAL.encode()), 1),
        framed(gzip.compress(bytes(MAX_DECOMPRESSED_BYTES + 1)), 1),
        framed(REAL[:-1].encode()) + REAL[-1].encode() + b" and more",
        b"\0" + REAL.encode() + b" and more",
    ],
    ids=["unknown coding", "two members", "too large", "ends inside it", "its length starts it"],
)
def test_a_message_that_cannot_be_searched_is_not_passed_on(rig, new_lease, body):
    guest, bearer = answer_with(rig, new_lease, body)
    shown = []
    assert guest.send(request(API, "POST /", bearer)).head().status == 200
    with pytest.raises(CUT):
        shown.extend(iter(guest.chunk, b""))
    assert b"real" not in b"".join(shown)
    assert "cannot be searched" in rig.traffic.hosts_failed[0]


def test_compressed_messages_in_base64_are_refused(rig, new_lease):
    head = "Content-Type: application/grpc-web-text\r\nGrpc-Encoding: gzip"
    guest, bearer = answer_with(rig, new_lease, b"AAAA", head=head)
    assert guest.ask("POST /", bearer).status == 502
