"""Copying sparse files and making files durable. Everything here blocks."""

import ctypes
import errno
import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PAGE_BYTES = 4096
# A copy never takes the last of a disk, on which running machines and the store depend.
_SPARED_BYTES = 64 * 1024 * 1024
_FICLONE = 0x40049409
# The mode of fallocate(2), with FALLOC_FL_KEEP_SIZE.
PUNCH_HOLE = 0x03

_libc = ctypes.CDLL(None, use_errno=True)


def extents(descriptor: int) -> Iterator[tuple[int, int]]:
    """Yield the start and end offset of each written part of a file."""
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, end


def copy_range(source: int, target: int, start: int, end: int) -> None:
    """To the same offsets."""
    os.lseek(target, start, os.SEEK_SET)
    while start < end:
        # Unlike copy_file_range, this works between filesystems.
        copied = os.sendfile(target, source, start, end - start)
        if copied == 0:
            raise OSError(errno.EIO, "a file shrank while it was being copied")
        start += copied


def write_at(descriptor: int, data: bytes | bytearray | memoryview, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[written:], offset + written


def punch_hole(descriptor: int, offset: int, size_bytes: int) -> None:
    if _libc.fallocate(descriptor, PUNCH_HOLE, ctypes.c_long(offset), ctypes.c_long(size_bytes)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def require_room(path: Path | int, size_bytes: int, spared_bytes: int = _SPARED_BYTES) -> None:
    """Raise ENOSPC now, rather than fill the disk that `path` is on and then raise it."""
    disk = os.statvfs(path)
    if disk.f_bavail * disk.f_frsize < size_bytes + spared_bytes:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None


def clone(source: Path, target: Path) -> None:
    """Make a new, independent copy: by reflink where possible, else of the written parts."""
    with source.open("rb") as reader, target.open("xb") as writer:
        try:
            fcntl.ioctl(writer, _FICLONE, reader.fileno())
        except OSError:
            require_room(writer.fileno(), os.fstat(reader.fileno()).st_blocks * 512)
            _copy_written_parts(reader.fileno(), writer.fileno())


def copy_sparse(source: Path, target: Path) -> None:
    with source.open("rb") as reader, target.open("xb") as writer:
        _copy_written_parts(reader.fileno(), writer.fileno())


def _copy_written_parts(source: int, target: int) -> None:
    os.ftruncate(target, os.fstat(source).st_size)
    for start, end in extents(source):
        copy_range(source, target, start, end)


def create_sparse(path: Path, size_bytes: int) -> None:
    with path.open("xb") as file:
        file.truncate(size_bytes)


def create_once(path: Path, content: bytes) -> None:
    """A private file that appears whole. If another process is first, its content stands."""
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft, suppress(FileExistsError):
        draft.write(content)
        draft.flush()
        os.fsync(draft.fileno())
        os.link(draft.name, path)


def replace_whole(path: Path, content: bytes) -> None:
    """A private file that changes in one step, and survives a power cut."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    sync_path(path.parent)


def tracks_single_pages(directory: Path) -> bool:
    """Whether `extents` reports exactly the pages written to a file in `directory`.

    Filesystems that compress turn a page of zeros into a hole, and those with large records
    round a page up. On either, a sparse file cannot serve as a list of changed pages.
    """
    written = [(page * PAGE_BYTES, (page + 1) * PAGE_BYTES) for page in (3, 5, 600)]
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            file.truncate(1024 * PAGE_BYTES)
            for start, _ in written:
                os.pwrite(file.fileno(), bytes(PAGE_BYTES), start)
            # A list may be read before the kernel has written it out, or after.
            unsynced = list(extents(file.fileno()))
            os.fsync(file.fileno())
            return unsynced == list(extents(file.fileno())) == written
    except OSError:
        return False


@contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    """A descriptor for what `open` cannot take, such as a directory or a socket."""
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync_path(path: Path) -> None:
    with opened(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


def sync_directory(directory: Path) -> None:
    """See that a directory and the files directly in it survive a power cut."""
    for path in directory.iterdir():
        if path.is_file():
            sync_path(path)
    sync_path(directory)
    sync_path(directory.parent)
