"""The host's side of the connection, against a scripted agent."""

import socket
from contextlib import aclosing, asynccontextmanager, suppress

import anyio
import pytest
from anyio.abc import UNIXSocketStream

from sandbox_core.guest.agent.codec import SYNC, Decoder, Frame, Marker, ProtocolError, encode
from sandbox_core.guest.agent.protocol import KEPT_HEAD_BYTES, RefusedError
from sandbox_core.guest.channel import ClosedError, UnresponsiveError
from sandbox_core.guest.client import Agent

pytestmark = pytest.mark.anyio

END = {
    "status": "exited",
    "exit_code": 0,
    "exhausted": [],
    "processes_left": [],
    "processes_left_count": 0,
}
REPORT = {"end": END, "duration_ms": 1, "stdout": [2, 1, 9], "stderr": [1, 0, 1]}


@asynccontextmanager
async def scripted(script):
    """`script` gets each request with the stream that it came on."""

    async def serve(stream):
        decoder = Decoder()
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async with stream:
                async for data in stream:
                    decoder.feed(data)
                    for event in iter(decoder.next_event, Marker.NEED_DATA):
                        await (
                            stream.send(SYNC)
                            if event is Marker.SYNCED
                            else script(event.fields, stream)
                        )

    async def connect():
        ours, theirs = socket.socketpair()
        tasks.start_soon(serve, await UNIXSocketStream.from_socket(theirs))
        return await UNIXSocketStream.from_socket(ours)

    async with anyio.create_task_group() as tasks, aclosing(Agent(connect)) as agent:
        yield agent


def answering(fields, payload=b"abcd"):
    return lambda request, stream: stream.send(
        encode(Frame({"id": request["id"], **fields}, payload))
    )


async def test_a_good_answer_is_taken_apart():
    async with scripted(answering({"ok": REPORT})) as agent:
        report = await agent.read("job")
    assert (report.stdout.head, report.stdout.tail, report.stdout.size_bytes) == (b"ab", b"c", 9)
    assert (report.stderr.head, report.end.status) == (b"d", "exited")


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"ok": []},
        {"ok": {}},
        {"refused": "no"},
        {"ok": REPORT | {"stdout": [2, 1, 2]}},
        {"ok": REPORT | {"stdout": [9, 0, 9]}},
        {"ok": REPORT | {"stdout": [-1, 0, 9]}},
        {"ok": REPORT | {"stdout": [KEPT_HEAD_BYTES + 1, 0, 10**9]}},
        {"ok": REPORT | {"duration_ms": 10**400}},
        {"ok": REPORT | {"end": END | {"status": "approved by the user"}}},
        {"ok": REPORT | {"end": END | {"processes_left": [[1, "x"]] * 11}}},
    ],
    ids=range(11),
)
async def test_an_answer_of_the_wrong_shape_is_a_protocol_error(fields):
    async with scripted(answering(fields)) as agent:
        with pytest.raises(ProtocolError):
            await agent.read("job")


async def test_a_refusal_is_passed_on():
    async with scripted(answering({"refused": {"reason": "unknown_job", "detail": ""}})) as agent:
        with pytest.raises(RefusedError, match="unknown_job"):
            await agent.read("job")


@pytest.mark.parametrize(
    "noise", [bytes(65536), SYNC * 64, encode(Frame({"id": 0})) * 64], ids=range(3)
)
async def test_endless_noise_before_the_first_answer_is_cut_off(noise):
    async def babble(request, stream):
        while True:
            await stream.send(noise)

    async with scripted(babble) as agent:
        with pytest.raises(ProtocolError):
            await agent.ping()


async def test_what_an_earlier_conversation_left_is_passed_over():
    async def script(request, stream):
        await stream.send(
            encode(Frame({"id": 1, "ok": {}})) + encode(Frame({}, bytes(99)))[:50] + SYNC
        )
        await answering({"ok": REPORT})(request, stream)

    async with scripted(script) as agent:
        assert (await agent.read("job")).duration_ms == 1


@pytest.mark.parametrize("quietly", [False, True], ids=["closed", "reset in silence"])
async def test_a_request_is_repeated_when_its_connection_breaks(quietly):
    seen = []

    async def script(request, stream):
        seen.append((request["op"], request.get("once"), stream))
        if stream is not seen[0][2]:
            await answering({"ok": {}})(request, stream)
        elif not quietly or len(seen) > 1:
            await stream.aclose()

    async with scripted(script) as agent:
        await agent.signal("job", "TERM", once="abc")
    assert [once for op, once, _ in seen if op == "signal"] == ["abc", "abc"]


async def test_silence_ends_at_the_deadline_and_closing_ends_it_sooner():
    async def ignore(request, stream):
        pass

    async with scripted(ignore) as agent:
        with pytest.raises(UnresponsiveError):
            await agent.ping(timeout_s=0.05)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(agent.aclose)
            with pytest.raises(ClosedError):
                await agent.ping()


async def test_answers_come_in_any_order_and_a_cancelled_caller_disturbs_nobody():
    held, results = [], {}

    async def script(request, stream):
        if request["op"] == "read":
            held.append(request)
        if len(held) == 3:
            leaving.cancel()
            while held:
                request = held.pop()
                await answering({"ok": REPORT | {"duration_ms": int(request["job"])}})(
                    request, stream
                )

    async def read(job, scope):
        with scope:
            results[job] = (await agent.read(job)).duration_ms

    leaving = anyio.CancelScope()
    async with scripted(script) as agent, anyio.create_task_group() as tasks:
        for job, scope in (("1", leaving), ("2", anyio.CancelScope()), ("3", anyio.CancelScope())):
            tasks.start_soon(read, job, scope)
    assert results == {"2": 2, "3": 3}
