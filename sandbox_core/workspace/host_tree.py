"""The workspace's files. Everything here blocks.

A path that a caller gives is resolved once, by `locate`. From then on each path is opened one
name at a time from the workspace's descriptor, and no link is followed. So a link that appears
after a check makes an open fail, and cannot redirect it.
"""

import errno
import os
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO

from anyio import from_thread

from sandbox_core.api.trees import MAX_BATCH_BYTES
from sandbox_core.errors import policy_denied
from sandbox_core.workspace.compare.three_way import content_fingerprint, link_fingerprint
from sandbox_core.workspace.paths import Parts, is_within

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# Without O_NONBLOCK, opening a pipe waits for a writer.
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


class HostTree:
    def __init__(self, path: Path, protected: Sequence[Path]) -> None:
        self.path = path
        self.protected = protected
        self._made: list[Parts] = []
        self._root = os.open(path, _DIRECTORY)

    def close(self) -> None:
        os.close(self._root)

    def locate(self, given: str, argument: str) -> Parts:
        """Where a caller's path leads. It need not exist."""
        path = self.resolve(given)
        if path is None:
            raise policy_denied(
                f"`{argument}` leads outside the workspace. Give a path within {self.path}."
            )
        if self.is_firecells(path):
            raise policy_denied(f"`{argument}` is in firecell's own directories. Use another path.")
        return path

    def resolve(self, path: str | Path) -> Parts | None:
        """With links followed, or None if that ends outside the workspace."""
        try:
            real = Path(os.path.realpath(self.path / path))
        except RecursionError:  # Before Python 3.13, on a chain of a thousand links.
            return None
        # At a loop of links `realpath` gives up, and what it returns may lead anywhere.
        if not real.is_relative_to(self.path) or os.path.islink(real):
            return None
        return real.relative_to(self.path).parts

    def is_firecells(self, path: Parts) -> bool:
        return any(is_within(self.path.parts + path, each.parts) for each in self.protected)

    @contextmanager
    def directory(self, path: Parts, make: bool = False) -> Iterator[int]:
        """Raises NotADirectoryError if there is a file or a link on the way."""
        descriptor = os.open(".", _DIRECTORY, dir_fd=self._root)
        try:
            for depth, name in enumerate(path, 1):
                if make:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=descriptor)
                        self._made.append(path[:depth])
                parent, descriptor = descriptor, os.open(name, _DIRECTORY, dir_fd=descriptor)
                os.close(parent)
            yield descriptor
        finally:
            os.close(descriptor)

    def remove_empty_directories(self) -> None:
        """Of those made through this object."""
        for path in reversed(self._made):
            with suppress(OSError), self.directory(path[:-1]) as parent:
                os.rmdir(path[-1], dir_fd=parent)

    def status(self, path: Parts) -> os.stat_result | None:
        try:
            with self.directory(path[:-1]) as parent:
                return os.stat(path[-1] if path else ".", dir_fd=parent, follow_symlinks=False)
        except FileNotFoundError:
            return None

    def mode(self, path: Parts) -> int:
        """0 for whatever cannot be reached."""
        with suppress(OSError):
            if status := self.status(path):
                return status.st_mode
        return 0

    def lacks(self, path: Parts) -> bool:
        """Whether nothing is there. What may not be looked at is not known to be gone."""
        try:
            return self.status(path) is None
        except OSError as error:
            return error.errno == errno.ENOTDIR

    def names(self, path: Parts) -> list[str]:
        with self.directory(path) as descriptor:
            return sorted(os.listdir(descriptor))

    def target(self, path: Parts) -> str:
        with self.directory(path[:-1]) as parent:
            return os.readlink(path[-1], dir_fd=parent)

    def open(self, path: Parts) -> BinaryIO:
        with self.directory(path[:-1]) as parent:
            descriptor = os.open(path[-1], _FILE, dir_fd=parent)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise OSError(errno.EINVAL, "Not a regular file")
        return os.fdopen(descriptor, "rb")

    def fingerprint(self, path: Parts, mode: int) -> str:
        """Of the file or link that has this `mode`."""
        if stat.S_ISLNK(mode):
            return link_fingerprint(self.target(path))
        with self.open(path) as file:
            return content_fingerprint(pieces(file), bool(mode & stat.S_IXUSR))

    def read_if_there(self, path: Parts, max_bytes: int) -> bytes:
        with suppress(OSError), self.open(path) as file:
            return file.read(max_bytes)
        return b""

    def free_bytes(self, path: Parts) -> int:
        """On the filesystem that has `path`, or would have it."""
        with self._nearest_directory(path) as descriptor:
            space = os.fstatvfs(descriptor)
        return space.f_bavail * space.f_frsize

    def nameless_file(self, near: Parts) -> IO[bytes]:
        with self._nearest_directory(near) as descriptor:
            return tempfile.TemporaryFile(prefix=".firecell-", dir=f"/proc/self/fd/{descriptor}/.")

    def _nearest_directory(self, path: Parts) -> AbstractContextManager[int]:
        while path and not stat.S_ISDIR(self.mode(path)):
            path = path[:-1]
        return self.directory(path)


def pieces(file: IO[bytes]) -> Iterator[bytes]:
    while piece := file.read(MAX_BATCH_BYTES):
        from_thread.check_cancelled()
        yield piece


def version(status: os.stat_result | None) -> tuple[int, ...] | None:
    """Differs once a file has been written, replaced, made or removed."""
    return status and (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
