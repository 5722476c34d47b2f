import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox_core.guest.agent import codec
from sandbox_core.guest.agent.codec import SYNC, Decoder, Frame, Marker, ProtocolError, encode

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)

payloads = st.lists(
    st.binary(max_size=20) | st.sampled_from([SYNC, SYNC[:9], SYNC[9:], b"\n"])
).map(b"".join)
frames = st.builds(
    Frame, st.dictionaries(st.text(), st.integers() | st.text(), max_size=3), payloads
)


def decode(data, chunk_bytes):
    decoder, events = Decoder(), []
    for start in range(0, len(data), chunk_bytes):
        decoder.feed(data[start : start + chunk_bytes])
        while True:
            try:
                event = decoder.next_event()
            except ProtocolError as error:
                event = error
            if event is Marker.NEED_DATA:
                break
            events.append(event)
    return events


@seeded
@given(st.lists(frames, max_size=4), st.integers(1, 200))
def test_frames_come_back_whole_however_they_are_split(sent, chunk_bytes):
    assert decode(SYNC + b"".join(map(encode, sent)), chunk_bytes) == [Marker.SYNCED, *sent]


@seeded
@given(frames, frames, st.integers(1, 50), st.data())
def test_sync_recovers_from_a_frame_cut_anywhere(cut, whole, chunk_bytes, data):
    half = encode(cut)[: data.draw(st.integers(0, len(encode(cut)) - 1))]
    events = decode(SYNC + half + SYNC + encode(whole), chunk_bytes)
    assert [event for event in events if isinstance(event, Frame)] == [whole]


def raw(fields, version=codec.VERSION, as_hex=0, payload=b"", payload_bytes=None, end=b"\n"):
    sizes = len(fields), len(payload) if payload_bytes is None else payload_bytes
    return struct.pack(">BBII", version, as_hex, *sizes) + fields + payload + end


@pytest.mark.parametrize(
    "frame",
    [
        raw(b"{}", version=2),
        raw(b"{}", payload_bytes=codec.MAX_PAYLOAD_BYTES + 1),
        raw(b"{}", end=b"x"),
        raw(b"{}", as_hex=1, payload=b"zz"),
        raw(b"{"),
        raw(b"[]"),
        raw(b'{"a":NaN}'),
        raw(b'{"a":1e999}'),
        raw(b'{"\xff":1}'),
        raw(b"[" * 100_000),
        raw(b'{"a":' + b"9" * 10_000 + b"}"),
    ],
    ids=range(11),
)
def test_a_bad_frame_is_an_error_and_nothing_counts_until_the_next_sync(frame):
    good = raw(b'{"a":1}')
    _, error, *rest = decode(SYNC + frame + good + SYNC + good, 4096)
    assert isinstance(error, ProtocolError)
    assert rest == [Marker.SYNCED, Frame({"a": 1})]


def test_a_frame_over_the_limit_is_not_sent():
    assert encode(Frame({}, bytes(codec.MAX_PAYLOAD_BYTES)))
    with pytest.raises(ValueError, match="too large"):
        encode(Frame({}, bytes(codec.MAX_PAYLOAD_BYTES + 1)))
