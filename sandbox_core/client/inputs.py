"""Whatever a program gives as input, in pieces that fit a request."""

import io
import os
import stat
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from typing import IO, Any

import anyio
from anyio import to_thread

from sandbox_core.api.streams import MAX_INPUT_BYTES
from sandbox_core.errors import invalid_argument

Input = bytes | str | IO[bytes] | Iterable[bytes] | AsyncIterable[bytes]


async def pieces_of(source: Input) -> AsyncIterator[bytes]:
    async for part in _parts(source):
        try:
            whole = memoryview(part.encode() if isinstance(part, str) else part).cast("B")
        except (TypeError, UnicodeError):
            raise invalid_argument(
                "Input must be bytes, valid text, a binary file, or an iterable of bytes."
            ) from None
        for start in range(0, len(whole), MAX_INPUT_BYTES):
            yield bytes(whole[start : start + MAX_INPUT_BYTES])


async def _parts(source: Any) -> AsyncIterator[Any]:
    if isinstance(source, AsyncIterable):
        async for part in source:
            yield part
    elif isinstance(source, bytes | bytearray | memoryview | str) or not isinstance(
        source, Iterable
    ):
        yield source
    elif _is_pipe_or_terminal(source):
        async for part in _as_it_comes(source):
            yield part
    else:
        # read1 gives what there is, without waiting for more.
        read = getattr(source, "read1", None) or getattr(source, "read", None)
        parts = iter(lambda: read(MAX_INPUT_BYTES) or None, None) if read else iter(source)
        while (
            part := await to_thread.run_sync(next, parts, None, abandon_on_cancel=True)
        ) is not None:
            yield part


def _is_pipe_or_terminal(source: Any) -> bool:
    raw = source.raw if isinstance(source, io.BufferedReader) else source
    if os.name != "posix" or not isinstance(raw, io.FileIO):
        return False
    mode = os.fstat(raw.fileno()).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or raw.isatty()


async def _as_it_comes(file: Any) -> AsyncIterator[bytes]:
    """With no thread. One left waiting on sys.stdin makes Python hang or abort at its exit."""
    descriptor, read = file.fileno(), getattr(file, "read1", file.read)
    was_blocking = os.get_blocking(descriptor)
    os.set_blocking(descriptor, False)
    try:  # Its descriptor does not tell of what Python has read ahead.
        buffered = read(len(file.peek())) if isinstance(file, io.BufferedReader) else b""
    finally:
        os.set_blocking(descriptor, was_blocking)
    yield buffered
    while True:
        await anyio.wait_readable(descriptor)
        if not (part := read(MAX_INPUT_BYTES)):
            return
        yield part
