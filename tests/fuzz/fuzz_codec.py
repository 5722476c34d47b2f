"""Fuzzes the frames between host and agent. Run it with scripts/soak.

Only ProtocolError may escape, the buffer stays bounded, and what is encoded comes back.
"""

import struct
import sys

import atheris

with atheris.instrument_imports(include=["sandbox_core.guest.agent.codec"]):
    from sandbox_core.guest.agent import codec

HEADER = struct.Struct(">BBII")
MAX_FRAME_BYTES = HEADER.size + codec.MAX_FIELDS_BYTES + 2 * codec.MAX_PAYLOAD_BYTES + 1
JSON_PIECES = [b"{", b"}", b"[", b"]", b'"a"', b":", b",", b"1", b"e999", b"NaN", b'"\\ud800"']


def sync_piece(source):
    return codec.SYNC[source.ConsumeIntInRange(0, 2) : source.ConsumeIntInRange(13, 17)]


def noise(source):
    return source.ConsumeBytes(source.ConsumeIntInRange(0, 24))


def json_like(source):
    return b"".join(
        source.PickValueInList(JSON_PIECES) * source.PickValueInList([1, 1, 1, 1, 2, 5000])
        for _ in range(source.ConsumeIntInRange(0, 8))
    )


def framed(source):
    """True lengths around any content, which random bytes would almost never hit."""
    fields = source.PickValueInList([json_like, noise])(source)
    payload = noise(source)
    header = HEADER.pack(codec.VERSION, source.ConsumeBool(), len(fields), len(payload))
    return header + fields + payload + b"\n"


def large_promise(source):
    fields_bytes = codec.MAX_FIELDS_BYTES + source.ConsumeIntInRange(-1, 1)
    payload_bytes = codec.MAX_PAYLOAD_BYTES * source.ConsumeIntInRange(1, 3)
    return HEADER.pack(codec.VERSION, source.ConsumeBool(), fields_bytes, payload_bytes)


def value(source, depth=0):
    match source.ConsumeIntInRange(0, 5 if depth < 3 else 3):
        case 0:
            return source.PickValueInList([None, True, False])
        case 1:
            return source.ConsumeInt(9)
        case 2:
            return source.ConsumeRegularFloat()
        case 3:
            return source.ConsumeUnicodeNoSurrogates(8)
        case 4:
            return [value(source, depth + 1) for _ in range(source.ConsumeIntInRange(0, 3))]
    return {source.ConsumeUnicodeNoSurrogates(4): value(source, depth + 1)}


def honest_frame(source):
    payload = noise(source) + sync_piece(source) * source.ConsumeIntInRange(0, 2) + noise(source)
    return codec.Frame({"value": value(source)}, payload)


def events_of(decoder, data, step_bytes):
    events = []
    for start in range(0, len(data), step_bytes):
        decoder.feed(data[start : start + step_bytes])
        while True:
            try:
                event = decoder.next_event()
            except codec.ProtocolError:
                continue
            if event is codec.Marker.NEED_DATA:
                break
            events.append(event)
        assert len(decoder._buffer) < MAX_FRAME_BYTES
    return events


def check(data):
    source = atheris.FuzzedDataProvider(data)
    makers = [noise, sync_piece, framed, large_promise]
    hostile = b"".join(
        source.PickValueInList(makers)(source) for _ in range(source.ConsumeIntInRange(0, 6))
    )
    frames = [honest_frame(source) for _ in range(source.ConsumeIntInRange(0, 3))]
    step_bytes = source.ConsumeIntInRange(1, 64) + len(hostile) // 64

    decoder = codec.Decoder()
    events_of(decoder, codec.SYNC + hostile, step_bytes)
    if source.ConsumeIntInRange(0, 255) == 255:
        events_of(decoder, bytes(2 * MAX_FRAME_BYTES), codec.MAX_FIELDS_BYTES)

    # Whatever came before, a new conversation is understood.
    honest = codec.SYNC + b"".join(map(codec.encode, frames))
    expected = [codec.Marker.SYNCED, *frames]
    assert events_of(decoder, honest, step_bytes)[-len(expected) :] == expected
    assert events_of(codec.Decoder(), honest, len(honest)) == expected


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
