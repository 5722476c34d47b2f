"""The frames between host and agent. No I/O: bytes in, events out, and the reverse.

    version:u8  hex:u8  fields_bytes:u32  payload_bytes:u32  fields (JSON)  payload  "\\n"

A serial port has no connections: when one daemon dies halfway through a frame, the next one's
bytes simply follow. So each side opens a conversation with `SYNC`, which drops whatever frame was
under way. `SYNC` can never occur inside a frame. It has only bytes above 0x7f, the header and the
fields never hold sixteen of those in a row, and a payload that would is sent as hex.
"""

import binascii
import enum
import json
import math
import struct
from typing import Any, NamedTuple

VERSION = 1
SYNC = bytes.fromhex("f5c0fe9d8ae3b7f9c1a6ddeb94f8b2ff")
MAX_FIELDS_BYTES = 1024 * 1024
MAX_PAYLOAD_BYTES = 2 * 1024 * 1024

_HEADER = struct.Struct(">BBII")
_TRAILER = b"\n"
_encode_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("JSON has no such number")
    return number


_decode_json = json.JSONDecoder(parse_float=_finite, parse_constant=_finite).decode

Fields = dict[str, Any]


class ProtocolError(Exception):
    """The peer broke the protocol. The message never quotes what it sent."""


class Frame(NamedTuple):
    fields: Fields
    payload: bytes = b""


class Marker(enum.Enum):
    SYNCED = enum.auto()
    NEED_DATA = enum.auto()


def encode(frame: Frame) -> bytes:
    """Raises ValueError for a frame that is over a limit."""
    fields = _encode_json(frame.fields).encode("ascii")
    if len(fields) > MAX_FIELDS_BYTES or len(frame.payload) > MAX_PAYLOAD_BYTES:
        raise ValueError("the frame is too large")
    as_hex = SYNC in frame.payload
    payload = binascii.hexlify(frame.payload) if as_hex else frame.payload
    header = _HEADER.pack(VERSION, as_hex, len(fields), len(payload))
    return b"".join((header, fields, payload, _TRAILER))


class Decoder:
    """Discards all until a `SYNC`, and goes back to that after an error.

    Call `next_event` until `NEED_DATA` after each `feed`. It then holds less than one frame.
    """

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._synced = False
        self._no_sync_before = 0

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_event(self) -> Frame | Marker:
        if not self._buffer:
            return Marker.NEED_DATA
        sync = self._buffer.find(SYNC, self._no_sync_before)
        self._no_sync_before = sync if sync >= 0 else max(0, len(self._buffer) - len(SYNC) + 1)
        if self._synced:
            try:
                frame = self._take_frame(sync if sync >= 0 else len(self._buffer))
            except ProtocolError:
                self._synced = False
                raise
            if frame is not None:
                return frame
        if sync >= 0:
            self._drop(sync + len(SYNC))
            self._synced = True
            return Marker.SYNCED
        if not self._synced:
            self._drop(self._no_sync_before)
        return Marker.NEED_DATA

    def _take_frame(self, available_bytes: int) -> Frame | None:
        if available_bytes < _HEADER.size or SYNC.startswith(self._buffer[: len(SYNC)]):
            return None
        version, as_hex, fields_bytes, payload_bytes = _HEADER.unpack_from(self._buffer)
        if version != VERSION or as_hex > 1:
            raise ProtocolError("a frame of an unknown version")
        if fields_bytes > MAX_FIELDS_BYTES or payload_bytes > MAX_PAYLOAD_BYTES * (1 + as_hex):
            raise ProtocolError("a frame over the size limit")
        middle = _HEADER.size + fields_bytes
        end = middle + payload_bytes
        if available_bytes <= end:
            return None
        if self._buffer[end] != _TRAILER[0]:
            raise ProtocolError("a frame that does not end where it says")
        try:
            fields = _decode_json(self._buffer[_HEADER.size : middle].decode("ascii"))
            payload = bytes(self._buffer[middle:end])
            if as_hex:
                payload = binascii.unhexlify(payload)
        except (ValueError, RecursionError):
            raise ProtocolError("a frame that cannot be decoded") from None
        if not isinstance(fields, dict):
            raise ProtocolError("a frame whose fields are not an object")
        self._drop(end + len(_TRAILER))
        return Frame(fields, payload)

    def _drop(self, count: int) -> None:
        del self._buffer[:count]
        self._no_sync_before = max(0, self._no_sync_before - count)
