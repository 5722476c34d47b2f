"""What the host accepts of a guest's word on a cell."""

import pytest

from sandbox_core.api import code
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent import protocol
from sandbox_core.guest.agent.codec import ProtocolError
from sandbox_core.guest.client import CellEnd, validate

EVENTS = (
    b'{"type": "stdout", "data": "AP8="}\n'
    b'{"type": "display", "data": {"text/plain": "\xc3\xa9"}, "is_result": true}\n'
)
END = {
    "execution_count": 1,
    "result": "1",
    "error": None,
    "picture_sizes": [protocol.MAX_PICTURE_BYTES],
    "pictures_left_out": 0,
    "context_lost": False,
    "context_was_lost": False,
}


def test_the_api_has_the_agents_limits():
    for name in ("MAX_EVENT_BYTES", "MAX_CONTEXTS"):
        assert getattr(code, name) == getattr(protocol, name)


def test_events_are_read_wherever_they_are_split():
    for at in range(len(EVENTS)):
        events = code.CellEvents()
        found = [event for part in (EVENTS[:at], EVENTS[at:]) for event, _ in events.feed(part)]
        assert [event.data for event in found] == [b"\0\xff", {"text/plain": "é"}]


@pytest.mark.parametrize(
    "data",
    [b"x\n", b'{"type": "other"}\n', b"[" * 10**5 + b"\n", b"x" * (code.MAX_EVENT_BYTES + 1)],
    ids=["text", "unknown", "deep", "endless"],
)
def test_events_that_make_no_sense_are_an_error(data):
    with pytest.raises(FirecellError, match="make no sense"):
        list(code.CellEvents().feed(data))


@pytest.mark.parametrize(
    "wrong",
    [
        {"picture_sizes": [protocol.MAX_PICTURE_BYTES, 1]},
        {"picture_sizes": [1] * (protocol.MAX_PICTURES + 1)},
        {"result": "x" * (protocol.MAX_CELL_TEXT_CHARS + 1)},
    ],
)
def test_an_end_beyond_the_limits_breaks_the_protocol(wrong):
    assert validate(CellEnd, END).result == "1"
    with pytest.raises(ProtocolError):
        validate(CellEnd, END | wrong)
