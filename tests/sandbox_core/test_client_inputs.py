"""A pipe as a command's input."""

import os

import anyio
import pytest

from sandbox_core.client.inputs import pieces_of

pytestmark = pytest.mark.anyio


async def test_a_pipe_is_read_on_from_its_place_and_a_cancelled_read_takes_nothing():
    reading, writing = os.pipe()
    with open(reading, "rb") as source, open(writing, "wb", buffering=0) as sink:
        sink.write(b"header\nread ahead")
        assert source.readline() == b"header\n"
        pieces = pieces_of(source)
        assert await anext(pieces) == b"read ahead"
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(anext, pieces)
            await anyio.wait_all_tasks_blocked()
            tasks.cancel_scope.cancel()
        sink.write(bytes(20_000))
        sink.close()
        assert b"".join([piece async for piece in pieces_of(source)]) == bytes(20_000)
        assert os.get_blocking(reading)
