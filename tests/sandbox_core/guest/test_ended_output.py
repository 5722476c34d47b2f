"""A hostile guest cannot keep the reader of a job that has ended."""

from types import SimpleNamespace

import pytest

from policies.output import Capture
from sandbox_core.daemon.handlers.streams import _once_ended
from sandbox_core.guest.agent.protocol import MAX_CHUNK_BYTES
from sandbox_core.guest.client import OutputChunk
from sandbox_core.machines.jobs.outcome import Outcome

pytestmark = pytest.mark.anyio

FULL = bytes(MAX_CHUNK_BYTES)


@pytest.mark.parametrize(
    ("size_bytes", "answer", "expected_bytes"),
    [
        (3 * len(FULL), (FULL, b""), 3 * len(FULL)),  # As a sound guest does.
        (3 * len(FULL), (b"", b""), 2),
        (3 * len(FULL), (b"x", b""), 2),
        (3 * len(FULL), (b"", FULL), 2),
        (2**50, (FULL, b""), 2),
    ],
    ids=["sound", "nothing", "trickle", "other stream", "endless"],
)
async def test_reading_comes_to_an_end(size_bytes, answer, expected_bytes):
    outcome = Outcome("exited", stdout=Capture(b"a", b"z", size_bytes))
    offsets, received_bytes = (0, 0), 0

    async def ask(call):
        return OutputChunk(list(zip(offsets, answer, strict=True)), ended=False)

    machine = SimpleNamespace(supervisor=SimpleNamespace(ask=ask))
    for _ in range(5):
        chunk = await _once_ended(machine, "job", outcome, offsets, "reader")
        offsets = tuple(start + len(data) for start, data in chunk.streams)
        received_bytes += sum(len(data) for _, data in chunk.streams)
    assert (chunk.ended, received_bytes) == (True, expected_bytes)
