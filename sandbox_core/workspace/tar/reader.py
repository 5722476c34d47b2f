"""Reading a stranger's tar stream, plain or gzipped.

`tarfile` parses each header. Its own reader is not used, since that blocks, keeps every member,
and reads an extended header of any size into memory.
"""

import tarfile
import zlib
from collections.abc import AsyncIterator
from contextlib import suppress
from tarfile import BLOCKSIZE, TarInfo

import anyio.lowlevel

from sandbox_core.errors import FirecellError, invalid_argument
from sandbox_core.workspace.streaming import LimitedReader

MAX_EXTENDED_BYTES = 64 * 1024
_MAX_EXTENDED_HEADERS = 4
_CHUNK_BYTES = 256 * 1024
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_WBITS = 16 + zlib.MAX_WBITS
_LONG_TEXTS = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}


def _bad(why: str) -> FirecellError:
    return invalid_argument(
        f"The upload {why}. Send a whole tar archive, plain or gzipped, as the body. Files from "
        "before that point may have been written."
    )


class TarReader:
    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._stream = LimitedReader(_unpacked(LimitedReader(chunks)))
        self._unread_bytes = self._padding_bytes = 0

    async def next_member(self) -> TarInfo | None:
        """Whatever has not been read of the last one is passed over."""
        extended: dict[str, str] = {}
        for _ in range(_MAX_EXTENDED_HEADERS):
            member = await self._header()
            if member is None:
                return None
            if member.type not in (tarfile.XHDTYPE, tarfile.XGLTYPE, *_LONG_TEXTS):
                return self._begin(member, extended)
            if member.size > MAX_EXTENDED_BYTES:
                raise _bad(f"has a header of over {MAX_EXTENDED_BYTES} bytes")
            self._expect(member.size)
            data = await self.read(member.size)
            if member.type in _LONG_TEXTS:
                extended[_LONG_TEXTS[member.type]] = _text(data.partition(b"\0")[0])
            elif member.type == tarfile.XHDTYPE:
                extended |= _pax_fields(data)
        raise _bad("has too many headers for one file")

    async def read(self, size_bytes: int) -> bytes:
        """Of the current member."""
        data = await self._exactly(min(size_bytes, self._unread_bytes))
        self._unread_bytes -= len(data)
        return data

    async def _header(self) -> TarInfo | None:
        while await self.read(_CHUNK_BYTES):
            pass
        await self._exactly(self._padding_bytes)
        self._padding_bytes = 0
        block = await self._exactly(BLOCKSIZE)
        if not any(block):
            while rest := await self._stream.read(_CHUNK_BYTES):
                if rest.count(0) < len(rest):
                    raise _bad("goes on after its end, so it is damaged")
            return None
        with suppress(tarfile.TarError, ValueError):
            member = TarInfo.frombuf(block, "utf-8", "surrogateescape")
            if member.size >= 0:
                return member
        raise _bad("is not a tar archive")

    def _begin(self, member: TarInfo, extended: dict[str, str]) -> TarInfo:
        if member.issparse() or any(name.startswith("GNU.sparse") for name in extended):
            raise _bad("has a sparse file, so leave out --sparse")
        if extended.get("size", str(member.size)) != str(member.size):
            raise _bad("has a file that is too large")
        member.name = extended.get("path", member.name)
        member.linkname = extended.get("linkpath", member.linkname)
        has_data = member.isreg() or member.type not in tarfile.SUPPORTED_TYPES
        self._expect(member.size if has_data else 0)
        return member

    def _expect(self, size_bytes: int) -> None:
        self._unread_bytes, self._padding_bytes = size_bytes, -size_bytes % BLOCKSIZE

    async def _exactly(self, size_bytes: int) -> bytes:
        data = await self._stream.read(size_bytes)
        if len(data) < size_bytes:
            raise _bad("ends too soon")
        return data


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _pax_fields(data: bytes) -> dict[str, str]:
    """Each is `LENGTH NAME=VALUE` and a newline, where the length counts all of that."""
    fields = {}
    while data:
        digits = data[:8].partition(b" ")[0]
        if not digits.isdigit() or not len(digits) + 2 < int(digits) <= len(data):
            raise _bad("has a malformed header")
        name, _, value = data[len(digits) + 1 : int(digits) - 1].partition(b"=")
        fields[_text(name)], data = _text(value), data[int(digits) :]
    return fields


async def _unpacked(stream: LimitedReader) -> AsyncIterator[bytes]:
    data = await stream.read(_CHUNK_BYTES)
    if not data.startswith(_GZIP_MAGIC):
        while data:
            yield data
            data = await stream.read(_CHUNK_BYTES)
        return
    # As pigz, bgzip and `cat` make them, one file can hold many members.
    gzip = zlib.decompressobj(wbits=_GZIP_WBITS)
    while data or not gzip.eof:
        await anyio.lowlevel.checkpoint()
        if gzip.eof:
            if not (data := data.lstrip(b"\0")):  # Tapes and `tar -z` to a pipe pad.
                data = await stream.read(_CHUNK_BYTES)
                continue
            gzip = zlib.decompressobj(wbits=_GZIP_WBITS)
        try:
            plain = gzip.decompress(data, _CHUNK_BYTES)
        except zlib.error:
            raise _bad("is damaged") from None
        if not (data or plain or gzip.eof):
            raise _bad("ends too soon")
        yield plain
        rest = gzip.unused_data if gzip.eof else gzip.unconsumed_tail
        data = rest or await stream.read(_CHUNK_BYTES)
