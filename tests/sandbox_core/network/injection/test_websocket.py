"""WebSocket on a credential's host, between a real client and server, and frame by frame."""

import threading
from contextlib import contextmanager

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve

from sandbox_core.network.streams import CHUNK_BYTES
from tests.sandbox_core.network.fake_provider import REAL, STARS, sent
from tests.sandbox_core.network.rig import API, PUBLIC, connected_pair, rule
from tests.sandbox_core.network.sockets import DEADLINE_S, SWITCH, UPGRADE, request

ALLOWED = rule("websocket = true")
ELSEWHERE = rule("passthrough = true") + rule('websocket = true\npaths = ["/other"]')


@contextmanager
def real_client(rig, lease):
    def repeat_login(peer):
        login = peer.request.headers["Authorization"]
        assert login == f"Bearer {REAL}"
        for message in peer:
            if message == "fragments":
                peer.send(iter(login))
            elif message == "close":
                peer.close(reason=login)
            else:
                peer.send(message + login)

    context = rig.public_authority.context_for(API)
    context.set_alpn_protocols(["http/1.1"])
    with serve(repeat_login, "127.0.0.1", 0, ssl=context) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.port = server.socket.getsockname()[1]
        rig.uplink.names[API], rig.uplink.servers[str(PUBLIC), 443] = [str(PUBLIC)], server
        ours, theirs = connected_pair()
        rig.hand_over(theirs, rig.lookup(API), 443)
        login = [lease.bearer.split(": ")]
        how = {"sock": ours, "ssl": rig.trusts_proxy, "additional_headers": login}
        with connect(f"wss://{API}/", **how) as client:
            yield client


def test_it_signs_in_and_no_message_shows_the_secret(rig, new_lease):
    shown = f"Bearer {STARS.decode()}"
    with real_client(rig, new_lease(more=ALLOWED)) as client:
        # The last has the secret where the proxy cuts a long frame.
        for start in ("", "é" * 100, "a" * 70_000, "a" * (CHUNK_BYTES - 15)):
            client.send(start)
            assert client.recv(DEADLINE_S).removeprefix(start) == shown
        client.send("fragments")
        assert client.recv(DEADLINE_S) == shown
        assert client.ping().wait(DEADLINE_S)
        client.send("close")
        with pytest.raises(ConnectionClosed) as closed:
            client.recv(DEADLINE_S)
        assert closed.value.rcvd.reason == shown


def upgraded(rig, lease):
    server = rig.serve(API, 443, None)
    guest = rig.open(API).send(request(API, "GET /", lease.bearer, *UPGRADE))
    far = server.accept()
    far.head()
    far.send(SWITCH)
    assert guest.head().status == 101
    return guest, far


def test_a_ping_between_fragments_hides_nothing_and_the_lease_ends_it(rig, new_lease):
    guest, far = upgraded(rig, lease := new_lease(more=ALLOWED))
    far.send(b"\x01\x0a" + REAL[:10].encode() + b"\x89\x00" + b"\x80\x0a" + REAL[10:].encode())
    assert guest.until(STARS) == b"\x01\x00\x89\x00\x80\x14" + STARS
    rig.call(lease.end)
    assert guest.is_cut()
    assert far.is_cut()


@pytest.mark.parametrize(
    "frames",
    [b"\xc1\x01a", b"\x81\x81mask\0", b"\x80\x01a", b"\x89\x7e\x01\x00"],
    ids=["compressed", "masked", "continues nothing", "long ping"],
)
def test_frames_that_cannot_be_searched_end_it(rig, new_lease, frames):
    guest, far = upgraded(rig, new_lease(more=ALLOWED))
    far.send(frames)
    assert guest.is_cut()
    assert "cannot be searched" in rig.traffic.hosts_failed[0]


@pytest.mark.parametrize(
    ("allow", "keys", "more", "status"),
    [
        (API, "", "", 403),
        ("*", "", "", 101),
        ("*", 'methods = ["GET"]', "", 403),
        ("*", 'methods = ["GET"]', ALLOWED, 101),
        ("*", 'methods = ["GET"]', ELSEWHERE, 403),
    ],
)
def test_it_needs_a_rule_as_elsewhere_and_takes_no_other_key(
    rig, new_lease, allow, keys, more, status
):
    server, lease = rig.serve(API), new_lease(keys, allow=[allow], more=more)
    assert rig.fetch(API, 443, "GET /", "Authorization: Bearer theirs", *UPGRADE) == 403
    assert rig.fetch(API, 443, "GET /", lease.bearer, *UPGRADE) == status
    assert sent(server) == ([f"Bearer {REAL}"] if status == 101 else [])
