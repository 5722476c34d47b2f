"""Taking an upload's body apart as it comes, with bounded memory."""

import zlib
from collections import deque
from collections.abc import AsyncIterator

import anyio
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from sandbox_core.errors import invalid_argument
from sandbox_core.workspace.streaming import LimitedReader

MAX_PARTS = 4096
# Each is worked on in the event loop.
_PIECE_BYTES = 64 * 1024
_GZIP = 16 + zlib.MAX_WBITS

Chunks = AsyncIterator[bytes]


async def limited(chunks: Chunks) -> Chunks:
    """In small pieces, and no more in all than one copy may hold."""
    reader = LimitedReader(chunks)
    while piece := await reader.read(_PIECE_BYTES):
        yield piece
        await anyio.lowlevel.checkpoint()


async def gunzipped(chunks: Chunks) -> Chunks:
    inflater = zlib.decompressobj(_GZIP)
    try:
        async for chunk in chunks:
            yield inflater.decompress(chunk, _PIECE_BYTES)
            while not inflater.eof and (
                more := inflater.decompress(inflater.unconsumed_tail, _PIECE_BYTES)
            ):
                yield more
            if inflater.unused_data:
                break
    except zlib.error:
        pass
    if not inflater.eof or inflater.unused_data:
        raise invalid_argument("The body is not one whole gzip stream.")


class Form:
    """A multipart body. Read each file to its end before asking for the next."""

    def __init__(self, chunks: Chunks, boundary: bytes) -> None:
        self._chunks = chunks
        self._boundary = boundary
        # Each part gives the parameters of its Content-Disposition, its bytes, and then None.
        self._events = deque[dict[bytes, bytes] | bytes | None]()
        self._header = bytearray()
        self._parameters: dict[bytes, bytes] = {}
        self._has_ended = False

    async def files(self) -> AsyncIterator[tuple[str, Chunks]]:
        """The name and bytes of each part that is called `file`."""
        events, count = self._parse(), 0

        async def content() -> Chunks:
            while isinstance(data := await anext(events), bytes):
                yield data

        async for event in events:
            if isinstance(event, dict):
                if (count := count + 1) > MAX_PARTS:
                    raise invalid_argument(f"Send at most {MAX_PARTS} files at once.")
                if event.get(b"name") == b"file":
                    yield _file_name(event.get(b"filename", b"")), content()

    async def _parse(self) -> AsyncIterator[dict[bytes, bytes] | bytes | None]:
        try:
            parser = MultipartParser(
                self._boundary,
                {
                    "on_header_field": self._on_header,
                    "on_header_value": self._on_header,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_headers_finished,
                    "on_part_data": lambda data, i, j: self._events.append(data[i:j]),
                    "on_part_end": lambda: self._events.append(None),
                    "on_end": self._on_end,
                },
            )
            async for chunk in self._chunks:
                parser.write(chunk)
                while self._events:
                    yield self._events.popleft()
        except FormParserError:
            self._has_ended = False
        if not self._has_ended:
            raise invalid_argument("The body is not a whole multipart form.")

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_end(self) -> None:
        header, self._header = bytes(self._header), bytearray()
        if header.lower().startswith(b"content-disposition"):
            self._parameters = parse_options_header(header)[1]

    def _on_headers_finished(self) -> None:
        self._events.append(self._parameters)
        self._parameters = {}

    def _on_end(self) -> None:
        self._has_ended = True


def _file_name(sent: bytes) -> str:
    """Clients escape just these, as HTML's forms do."""
    for character in b'"\r\n':
        sent = sent.replace(b"%%%02X" % character, bytes([character]))
    try:
        return sent.decode()
    except ValueError:
        raise invalid_argument("A file's name must be UTF-8.") from None
