import queue

import anyio
import pytest

from sandbox_core.guest.agent.protocol import HOST_ADDRESS
from sandbox_core.network import reverse
from sandbox_core.network.http import OutageError
from sandbox_core.network.streams import FairScheduler, Flow
from tests.sandbox_core.network.sockets import DEADLINE_S


@pytest.fixture
def expect(rig, portal):
    """Returns a token, and the future of all that the connection which shows it goes on to say."""

    async def listen(tokens):
        async def invite(token):
            tokens.put(token)

        flow = Flow(FairScheduler(), DEADLINE_S, lambda: None)
        stream = await rig.gateway.reverse_connections.expect(invite, flow)
        try:
            await stream.send(b"welcome")
            with anyio.fail_after(DEADLINE_S):
                return await stream.receive()
        finally:
            stream.close()

    def begin():
        tokens = queue.Queue()
        heard = portal.start_task_soon(listen, tokens)
        return tokens.get(timeout=DEADLINE_S), heard

    return begin


def connect_back(rig, words=b""):
    connection = rig.dial(HOST_ADDRESS, 1)
    return connection.send(words) if words else connection


def test_each_connection_goes_to_whoever_expects_its_token(rig, expect):
    (first, one), (second, other) = expect(), expect()
    split = connect_back(rig, first[:5])
    connect_back(rig, second + b"two")
    assert other.result(DEADLINE_S) == b"two"
    split.send(first[5:] + b"one")
    assert one.result(DEADLINE_S) == b"one"


def test_wrong_or_used_token_is_cut(rig, expect):
    token, heard = expect()
    assert connect_back(rig, bytes(len(token))).is_cut()
    right = connect_back(rig, token)
    assert right.read(7) == b"welcome"
    assert connect_back(rig, token).is_cut()
    right.send(b"hi")
    assert heard.result(DEADLINE_S) == b"hi"


def test_neither_side_waits_for_ever_and_a_late_token_is_void(rig, expect, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(reverse, "CONNECT_TIMEOUT_S", 0.01)
        token, heard = expect()
        with pytest.raises(OutageError, match="did not take"):
            heard.result(DEADLINE_S)
        assert connect_back(rig).is_cut()
    assert connect_back(rig, token).is_cut()


def test_connections_without_a_token_are_capped(rig, expect, monkeypatch):
    monkeypatch.setattr(reverse, "MAX_UNKNOWN", 1)
    token, heard = expect()
    waiting = connect_back(rig)
    assert connect_back(rig).is_cut()
    waiting.send(token + b"hi")
    assert heard.result(DEADLINE_S) == b"hi"


def test_connection_into_a_guest_breaks_when_that_guest_ends(rig, expect):
    token, heard = expect()
    assert connect_back(rig, token).read(7) == b"welcome"
    rig.stop()
    with pytest.raises(ConnectionResetError):
        heard.result(DEADLINE_S)
