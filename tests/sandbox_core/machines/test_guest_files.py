"""Answers about files, from a guest that lies."""

import tracemalloc

import pytest

from sandbox_core.api.trees import GetFiles, ListDirectories, Span
from sandbox_core.guest.agent.codec import Frame, ProtocolError
from sandbox_core.machines.guest_files import GuestFiles

pytestmark = pytest.mark.anyio
WHERE = {"machine": "m", "user": "agent"}
LIST = ListDirectories(**WHERE, paths=["/"])


class Answering:
    def __init__(self, answer):
        self.answer = answer

    async def ask(self, call, while_held):
        return await call(self)

    async def files(self, fields, payload, timeout_s):
        return self.answer


def guest(fields, payload=b""):
    return GuestFiles(Answering(Frame(fields, payload)), "agent")


async def test_a_listing_full_of_faults_is_refused_at_the_first():
    assert len((await guest({"sizes": [2]}, b"{}").do(LIST)).listings) == 1
    payload = b'{"entries":[%s{}]}' % (b"{}," * 600_000)
    hostile = guest({"sizes": [len(payload)]}, payload)
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError):
            await hostile.do(LIST)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


async def test_more_than_was_asked_for_is_refused():
    answer = guest({"pieces": [{"data_bytes": 3}]}, b"abc")
    fitting = GetFiles(**WHERE, spans=[Span(path="f", length_bytes=3)])
    assert (await answer.do(fitting)).pieces[0].data == b"abc"
    for spans in ([Span(path="f", length_bytes=2)], [Span(path="f", length_bytes=3)] * 2):
        with pytest.raises(ProtocolError):
            await answer.do(GetFiles(**WHERE, spans=spans))
