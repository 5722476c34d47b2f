"""Files to and from a machine, a batch at a time, with nothing kept on the host."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from secrets import token_hex

from policies.output import clean_line
from sandbox_core.api.trees import MAX_BATCH_BYTES, Part, Piece, Span
from sandbox_core.errors import FirecellError
from sandbox_core.workspace.guest_tree import GuestTree, fits_in_batch
from sandbox_core.workspace.limits import MAX_COPY_BYTES
from sandbox_core.workspace.paths import Parts, joined
from sandbox_core.workspace.summary import MAX_LISTED_PATH_CHARS

Read = Callable[[int], Awaitable[bytes]]
"""Gives as many bytes as it is asked for, and fewer only at the end."""
OnWritten = Callable[[], None] | None


class LimitedReader:
    """A stream that is read by exact lengths, and is refused once it has passed its limit."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._held = bytearray()
        self.taken_bytes = 0

    async def read(self, size_bytes: int) -> bytes:
        while (
            len(self._held) < size_bytes and (chunk := await anext(self._chunks, None)) is not None
        ):
            self._held += chunk
            self.taken_bytes += len(chunk)
            if self.taken_bytes > MAX_COPY_BYTES:
                raise FirecellError(
                    "limit_reached",
                    f"The upload is over {MAX_COPY_BYTES} bytes. Send less at once.",
                )
        data = bytes(self._held[:size_bytes])
        del self._held[:size_bytes]
        return data


class Uploader:
    """Sends parts in batches. Each file appears whole or not at all, provided it is closed."""

    def __init__(self, guest: GuestTree) -> None:
        self._guest = guest
        self._upload = token_hex(8)
        self._batch: list[tuple[Part, OnWritten]] = []
        self._chars = self._bytes = 0
        self._unfinished: str | None = None

    async def add(self, part: Part, on_written: OnWritten = None) -> None:
        chars = len(part.path) + len(part.target)
        if not fits_in_batch(
            len(self._batch) + 1, self._chars + chars, self._bytes + len(part.data)
        ):
            await self.flush()
        self._batch.append((part, on_written))
        self._chars, self._bytes = self._chars + chars, self._bytes + len(part.data)
        # The parts of a large file go at once, so that only one file is ever unfinished.
        if part.offset_bytes or not part.last:
            self._unfinished = part.path
            await self.flush()
            if part.last:
                self._unfinished = None

    async def flush(self) -> None:
        batch, self._batch, self._chars, self._bytes = self._batch, [], 0, 0
        if batch:
            await self._guest.put(self._upload, [part for part, _ in batch])
        for _, on_written in batch:
            if on_written is not None:
                on_written()

    async def aclose(self) -> None:
        if self._unfinished is not None:
            await self._guest.discard(self._upload, self._unfinished)


async def read_parts(read: Read) -> AsyncIterator[tuple[int, bytes, bool]]:
    """Each with its offset, and whether it is the last."""
    offset_bytes, data = 0, await read(MAX_BATCH_BYTES)
    while more := await read(MAX_BATCH_BYTES) if len(data) == MAX_BATCH_BYTES else b"":
        yield offset_bytes, data, False
        offset_bytes, data = offset_bytes + len(data), more
    yield offset_bytes, data, True


async def upload_file(guest: GuestTree, path: str, chunks: AsyncIterator[bytes]) -> int:
    """Return its size."""
    upload, stream = token_hex(8), LimitedReader(chunks)
    try:
        async for piece in read_parts(stream.read):
            await guest.write(upload, path, *piece)
    except BaseException:
        await guest.discard(upload, path)
        raise
    return stream.taken_bytes


async def open_file(guest: GuestTree, path: str) -> tuple[int, AsyncGenerator[bytes]]:
    """Its size, and its bytes."""
    found = await guest.status(path)
    if found.entry is None:
        raise FirecellError("not_found", "There is no such `path` in the machine.")
    first = await first_piece(guest, found.path) if found.entry.kind == "file" else None
    if first is None or first.problem is not None:
        raise FirecellError(
            "invalid_argument", "`path` must be a regular file that this `user` can read."
        )
    if first.size_bytes > MAX_COPY_BYTES:
        raise FirecellError("limit_reached", f"The file is over {MAX_COPY_BYTES} bytes. Split it.")
    return first.size_bytes, whole_file(guest, found.path, first)


async def first_piece(guest: GuestTree, path: str) -> Piece:
    (piece,) = await guest.get([Span(path=path, length_bytes=MAX_BATCH_BYTES)])
    return piece


async def whole_file(guest: GuestTree, path: str, first: Piece) -> AsyncGenerator[bytes]:
    """Exactly `first.size_bytes` of one version of the file, or an error."""
    piece = first
    for offset_bytes in range(0, first.size_bytes, MAX_BATCH_BYTES):
        length_bytes = min(MAX_BATCH_BYTES, first.size_bytes - offset_bytes)
        if offset_bytes:
            span = Span(path=path, offset_bytes=offset_bytes, length_bytes=length_bytes)
            (piece,) = await guest.get([span])
        if (piece.problem, piece.version, len(piece.data)) != (None, first.version, length_bytes):
            raise changed_meanwhile()
        yield piece.data


def kinds_differ() -> FirecellError:
    return FirecellError(
        "invalid_argument",
        "One of `source` and `destination` is a directory, and the other is not. "
        "`destination` is the path that `source` gets, so end it with the new name.",
    )


def changed_meanwhile(path: Parts = ()) -> FirecellError:
    message = "A file changed during the copy. Stop what writes it or `exclude` it, and copy again."
    if path:
        quoted = json.dumps(clean_line(joined(path), MAX_LISTED_PATH_CHARS)[0], ensure_ascii=False)
        message += f" Its name, which is untrusted: {quoted}"
    return FirecellError("not_ready", message)
