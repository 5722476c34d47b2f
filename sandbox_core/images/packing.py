"""Turning a hostile tar stream into a read-only disk. Only a jailed `sqfstar` acts on it."""

import os
import shutil
import tarfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import anyio
from anyio import to_thread

from policies.output import clean_line
from sandbox_core.concurrency.tasks import finish_in_thread
from sandbox_core.errors import FirecellError, invalid_argument, limit_reached, not_ready
from sandbox_core.images.debian import SQFSTAR_OPTIONS
from sandbox_core.system.files import require_room, sync_path
from sandbox_core.system.jail_users import jail_owner
from sandbox_core.system.jailed import FILE_TOO_LARGE, Jail, Jailed, jailed

# For sqfstar to take one piece of the stream, or to finish.
STALL_TIMEOUT_S = 600
_MAX_PAX_BYTES = 256 * 1024
_OUTPUT = "/disk"
# Nothing is compressed, and each thread's stack counts against the jail's memory.
_COMMAND = ("sqfstar", *SQFSTAR_OPTIONS, "-processors", "2", "-force", _OUTPUT)
# sqfstar says this, leaves the file out, and still succeeds.
_LOST_LINK = "Could not resolve hardlink"


@asynccontextmanager
async def packing(disk: Path, max_bytes: int) -> AsyncIterator[Callable[[bytes], Awaitable[None]]]:
    """Yield a function that takes the stream piece by piece. `disk` appears whole or not at all.

    `max_bytes` limits both the stream and the disk. An OSError in the block counts as the disk's.
    """
    try:
        # The directory is private, so nobody can run the draft whatever mode sqfstar gives it.
        staging = Path(await anyio.mkdtemp(prefix=".packing-", dir=str(disk.parent)))
        try:
            draft = staging / "disk"
            await to_thread.run_sync(_create, draft)
            jail = Jail(max_file_bytes=max_bytes, writable={_OUTPUT: draft})
            async with jailed(jail, _COMMAND, on_line=_refuse_loss) as sqfstar:
                feed = _Feed(sqfstar, draft, max_bytes)
                yield feed.write
                await feed.finish()
            await to_thread.run_sync(_seal, draft)
            await to_thread.run_sync(_publish, draft, disk)
        finally:
            await finish_in_thread(shutil.rmtree, staging)
    except OSError as error:
        raise not_ready(
            f"Could not write the image in {disk.parent}: {error.strerror or error}. See that it "
            "is writable and has room, then try again."
        ) from error


class _Feed:
    def __init__(self, sqfstar: Jailed, draft: Path, max_bytes: int) -> None:
        self._sqfstar = sqfstar
        self._draft = draft
        self._max_bytes = max_bytes
        self._taken_bytes = 0
        self._links = _LongLinks()

    async def write(self, data: bytes) -> None:
        self._taken_bytes += len(data)
        if self._taken_bytes > self._max_bytes:
            raise self._too_large()
        try:
            with _deadline():
                await self._sqfstar.stdin.send(await to_thread.run_sync(self._links.mend, data))
        except (anyio.BrokenResourceError, anyio.ClosedResourceError, ConnectionError):
            # Not always a failure: it reads nothing of the padding after the archive's end.
            await self.finish()

    async def finish(self) -> None:
        if self._taken_bytes > self._max_bytes:
            raise self._too_large()
        with _deadline():
            status = await self._sqfstar.wait()
        if status == 0:
            return
        if status == FILE_TOO_LARGE:
            raise self._too_large()
        await to_thread.run_sync(require_room, self._draft, 0)
        raise _unusable(" ".join(list(self._sqfstar.lines)[-2:]) or f"status {status}")

    def _too_large(self) -> FirecellError:
        return limit_reached(
            f"The image's files take more than {self._max_bytes:,} bytes. Use a smaller image."
        )


class _LongLinks:
    """Repeats each long symlink target in GNU's own kind of header.

    sqfstar 4.5 drops the leading "/" or "../" of a target in a pax header, but not of one in
    GNU's, and `tar --xattrs` writes only pax. Nothing is judged here: a stream that misleads this
    only changes what goes into the jail, which it chooses anyway.
    """

    def __init__(self) -> None:
        self._held = bytearray()
        self._content_bytes = 0
        self._pax: dict[bytes, bytes] = {}

    def mend(self, data: bytes) -> bytes:
        """What can be passed on so far. An incomplete header is held back."""
        self._held += data
        mended = bytearray()
        while self._held:
            if self._content_bytes:
                count = min(self._content_bytes, len(self._held))
                self._content_bytes -= count
            else:
                kind, size = self._held[156:157], _number(self._held[124:136], 8)
                is_pax = kind == tarfile.XHDTYPE and size <= _MAX_PAX_BYTES
                count = tarfile.BLOCKSIZE + (_padded(size) if is_pax else 0)
                if len(self._held) < count:
                    break
                if is_pax:
                    self._pax = _records(bytes(self._held[tarfile.BLOCKSIZE : count]))
                else:
                    if kind == tarfile.SYMTYPE and b"linkpath" in self._pax:
                        mended += _long_link(self._pax[b"linkpath"])
                    self._content_bytes = _padded(_number(self._pax.get(b"size", b""), 10) or size)
                    self._pax = {}
            mended += self._held[:count]
            del self._held[:count]
        return bytes(mended)


def _number(text: bytes | bytearray, base: int) -> int:
    with suppress(ValueError):
        return max(0, int(text.strip(b"\0"), base))
    return 0


def _padded(size_bytes: int) -> int:
    return size_bytes + -size_bytes % tarfile.BLOCKSIZE


def _records(pax: bytes) -> dict[bytes, bytes]:
    """Each is "LENGTH KEY=VALUE\\n", and its length counts all of that."""
    records, start = {}, 0
    while length := _number(pax[start : start + 20].partition(b" ")[0], 10):
        key, _, value = pax[start : start + length - 1].partition(b" ")[2].partition(b"=")
        records[key] = value
        start += length
    return records


def _long_link(target: bytes) -> bytes:
    header = tarfile.TarInfo("././@LongLink")
    header.type, header.size = tarfile.GNUTYPE_LONGLINK, len(target) + 1
    return header.tobuf(tarfile.GNU_FORMAT) + target.ljust(_padded(header.size), b"\0")


@contextmanager
def _deadline() -> Iterator[None]:
    with anyio.move_on_after(STALL_TIMEOUT_S) as deadline:
        yield
    if deadline.cancelled_caught:
        raise limit_reached(
            f"Packing the image stalled for {STALL_TIMEOUT_S} s. Remove any huge sparse files "
            "from it, then try again."
        )


async def _refuse_loss(line: str) -> None:
    if line.startswith(_LOST_LINK):
        raise _unusable(line)


def _unusable(reason: str) -> FirecellError:
    return invalid_argument(
        f"The image's files could not be packed: {clean_line(reason)[0]}\nTry again, and if that "
        "fails too, rebuild the image."
    )


def _create(draft: Path) -> None:
    draft.touch(0o600)
    os.chown(draft, *jail_owner())


def _seal(draft: Path) -> None:
    os.chown(draft, os.geteuid(), os.getegid())
    draft.chmod(0o444)
    sync_path(draft)


def _publish(draft: Path, disk: Path) -> None:
    draft.rename(disk)
    try:
        sync_path(disk.parent)
    except OSError:
        disk.unlink()
        raise
