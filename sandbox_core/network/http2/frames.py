"""Cutting a peer's bytes into frames, and bounding what the h2 library would not.

It would hold a frame of 16 MiB before looking at its length, decode 1 MiB of headers before
measuring them, and work through all the frames that it is given with no pause.
"""

from enum import IntEnum

from sandbox_core.network.streams import Stream

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# The protocol's default, which is never raised here.
MAX_FRAME_BYTES = 16 * 1024
HEADER_BYTES = 9
_FRAMES_PER_TURN = 16


class FrameType(IntEnum):
    HEADERS = 1
    GOAWAY = 7
    CONTINUATION = 9


class LimitError(Exception):
    """The message says what must hold."""


class FrameReader:
    def __init__(self, stream: Stream, max_head_bytes: int) -> None:
        self._stream = stream
        self._max_head_bytes = max_head_bytes
        self._buffer = bytearray()
        self._head_bytes = 0
        self._frames = 0

    async def take(self, size_bytes: int) -> bytes:
        await self._fill(size_bytes)
        data = bytes(self._buffer[:size_bytes])
        del self._buffer[:size_bytes]
        return data

    async def next_frame(self) -> tuple[int, bytes]:
        """Its type, and all of it. Raises EOFError, OSError or LimitError."""
        await self._fill(HEADER_BYTES)
        size_bytes, kind = HEADER_BYTES + int.from_bytes(self._buffer[:3]), self._buffer[3]
        if size_bytes > HEADER_BYTES + MAX_FRAME_BYTES:
            raise LimitError("a frame must be valid HTTP/2, of at most 16 KiB")
        # No other frame starts the count again, since the library is never shown a GOAWAY.
        if kind == FrameType.HEADERS:
            self._head_bytes = size_bytes
        elif kind == FrameType.CONTINUATION:
            self._head_bytes += size_bytes
        if self._head_bytes > self._max_head_bytes:
            raise LimitError(f"a head must be under {self._max_head_bytes // 1024} KiB")
        self._frames += 1
        if kind == FrameType.HEADERS or self._frames % _FRAMES_PER_TURN == 0:
            await self._stream.flow.take_turn()
        return kind, await self.take(size_bytes)

    async def _fill(self, size_bytes: int) -> None:
        while len(self._buffer) < size_bytes:
            if not (data := await self._stream.receive()):
                raise EOFError
            self._buffer += data
