"""Files to and from a machine, a batch at a time, with nothing kept on the host."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from secrets import token_hex

from policies.output import clean_line
from sandbox_core.api.trees import MAX_BATCH_BYTES, Piece, Span
from sandbox_core.errors import FirecellError, invalid_argument, limit_reached, not_found, not_ready
from sandbox_core.workspace.guest_tree import GuestTree
from sandbox_core.workspace.limits import MAX_COPY_BYTES
from sandbox_core.workspace.paths import Parts, joined
from sandbox_core.workspace.summary import MAX_LISTED_PATH_CHARS

# By the words of the guest's C library.
_REASONS = {
    "Is a directory": "is_directory",
    "Permission denied": "not_permitted",
    "Operation not permitted": "not_permitted",
}

Chunks = AsyncGenerator[bytes]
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
                raise limit_reached(
                    f"The upload is over {MAX_COPY_BYTES} bytes. Send less at once."
                )
        data = bytes(self._held[:size_bytes])
        del self._held[:size_bytes]
        return data


async def read_parts(read: Read) -> AsyncIterator[tuple[int, bytes, bool]]:
    """Each with its offset, and whether it is the last."""
    offset_bytes, data = 0, await read(MAX_BATCH_BYTES)
    while more := await read(MAX_BATCH_BYTES) if len(data) == MAX_BATCH_BYTES else b"":
        yield offset_bytes, data, False
        offset_bytes, data = offset_bytes + len(data), more
    yield offset_bytes, data, True


async def upload_file(guest: GuestTree, path: str, chunks: AsyncIterator[bytes]) -> int:
    """A whole copy. Returns the file's size."""
    upload, stream = token_hex(8), LimitedReader(chunks)
    async with guest.copying("copy_in", "", path, "file"):
        try:
            async for offset, data, last in read_parts(stream.read):
                await guest.write(data, upload=upload, path=path, offset_bytes=offset, last=last)
        except BaseException:
            await guest.discard(upload, path)
            raise
    return stream.taken_bytes


@asynccontextmanager
async def download_file(guest: GuestTree, path: str) -> AsyncIterator[tuple[int, Chunks]]:
    """A whole copy. Gives the file's size, and its bytes."""
    async with guest.copying("copy_out", path, "", "file"):
        found = await guest.status(path)
        if found.entry is None:
            raise not_found("There is no such `path` in the machine.", "no_such_file")
        first = await first_piece(guest, found.path)
        if first.problem is not None:
            raise invalid_argument(
                "`path` must be a regular file that this `user` can read.",
                _REASONS.get(first.problem, "bad_path"),
            )
        # Files in /proc claim to be empty, and those in /sys to be of one page.
        if max(first.size_bytes, len(first.data)) < MAX_BATCH_BYTES:
            first = first.model_copy(update={"size_bytes": len(first.data)})
        elif not first.size_bytes:
            raise limit_reached("The file is long, and does not say its size. Read it with `cat`.")
        if first.size_bytes > MAX_COPY_BYTES:
            raise limit_reached(f"The file is over {MAX_COPY_BYTES} bytes. Split it.")
        async with aclosing(whole_file(guest, found.path, first)) as chunks:
            yield first.size_bytes, chunks


async def first_piece(guest: GuestTree, path: str) -> Piece:
    (piece,) = await guest.get([Span(path=path, length_bytes=MAX_BATCH_BYTES)])
    return piece


async def whole_file(guest: GuestTree, path: str, first: Piece) -> Chunks:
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
    return invalid_argument(
        "One of `source` and `destination` is a directory, and the other is not. "
        "`destination` is the path that `source` gets, so end it with the new name."
    )


def changed_meanwhile(path: Parts = ()) -> FirecellError:
    message = "A file changed during the copy. Stop what writes it or `exclude` it, and copy again."
    if path:
        quoted = json.dumps(clean_line(joined(path), MAX_LISTED_PATH_CHARS)[0], ensure_ascii=False)
        message += f" Its name, which is untrusted: {quoted}"
    return not_ready(message)
