"""Files to and from a machine, a batch at a time, with nothing kept on the host."""

import hashlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from functools import partial
from secrets import token_hex

from policies.output import clean_line
from sandbox_core.api import trees
from sandbox_core.api.trees import MAX_BATCH_BYTES, Part, Piece, Span
from sandbox_core.errors import FirecellError
from sandbox_core.workspace.guest_tree import GuestTree
from sandbox_core.workspace.limits import MAX_COPY_BYTES
from sandbox_core.workspace.paths import Parts, joined
from sandbox_core.workspace.summary import MAX_LISTED_PATH_CHARS

Read = Callable[[int], Awaitable[bytes]]
"""Gives as many bytes as it is asked for, and fewer only at the end."""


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
    """Gathers small parts into batches. Each file appears whole or not at all."""

    def __init__(self, guest: GuestTree) -> None:
        self._guest = guest
        self._upload = token_hex(8)
        self._batch: list[tuple[Part, Callable[[], None]]] = []
        self._chars = self._bytes = 0

    async def add(self, part: Part, on_written: Callable[[], None] = lambda: None) -> None:
        chars = len(part.path) + len(part.target)
        if (
            len(self._batch) == trees.MAX_BATCH_PATHS
            or self._chars + chars >= trees.MAX_BATCH_PATH_CHARS
            or self._bytes + len(part.data) > MAX_BATCH_BYTES
        ):
            await self.flush()
        self._batch.append((part, on_written))
        self._chars, self._bytes = self._chars + chars, self._bytes + len(part.data)

    async def add_file(
        self, like: Part, read: Read, on_written: Callable[[str, int], None]
    ) -> None:
        """`on_written` is given the file's SHA-256 and its size."""
        digest, size_bytes = hashlib.sha256(), 0
        try:
            async for offset_bytes, data, last in _pieces(read):
                digest.update(data)
                size_bytes += len(data)
                part = like.model_copy(
                    update={"data": data, "offset_bytes": offset_bytes, "last": last}
                )
                if last:
                    await self.add(part, partial(on_written, digest.hexdigest(), size_bytes))
                else:
                    await self.add(part)
                if offset_bytes or not last:
                    await self.flush()
        except BaseException:
            is_large = size_bytes >= MAX_BATCH_BYTES
            await self._guest.give_up(self._upload, like.path if is_large else None)
            raise

    async def flush(self) -> None:
        batch, self._batch, self._chars, self._bytes = self._batch, [], 0, 0
        if batch:
            await self._guest.put(self._upload, [part for part, _ in batch])
        for _, on_written in batch:
            on_written()


async def _pieces(read: Read) -> AsyncIterator[tuple[int, bytes, bool]]:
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
        async for piece in _pieces(stream.read):
            await guest.write(upload, path, *piece)
    except BaseException:
        await guest.give_up(upload, path)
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


def changed_meanwhile(path: Parts = ()) -> FirecellError:
    message = "A file changed during the copy. Stop what writes it or `exclude` it, and copy again."
    if path:
        quoted = json.dumps(clean_line(joined(path), MAX_LISTED_PATH_CHARS)[0], ensure_ascii=False)
        message += f" Its name, which is untrusted: {quoted}"
    return FirecellError("not_ready", message)
