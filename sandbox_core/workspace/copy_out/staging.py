"""Putting a file or link in place whole or not at all. Everything here blocks."""

import ctypes
import errno
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from secrets import token_hex

from sandbox_core.workspace.host_tree import HostTree, version
from sandbox_core.workspace.paths import Parts

# So that of two copies to one path, the second sees what the first has done.
_REPLACING = threading.Lock()
_RENAME_NOREPLACE, _RENAME_EXCHANGE = 1, 2


class StagedFile:
    """A file that has no name until `commit`, so that even SIGKILL leaves nothing behind.

    Where the filesystem cannot do that, it has a temporary name, which `close` removes.
    """

    def __init__(self, tree: HostTree, path: Parts, executable: bool) -> None:
        self._name = path[-1]
        self._executable = executable
        mode = 0o777 if executable else 0o666
        with ExitStack() as stack:
            self._parent = stack.enter_context(tree.directory(path[:-1], make=True))
            self._draft = stack.enter_context(_draft_name(self._parent))
            try:
                descriptor = os.open(".", os.O_TMPFILE | os.O_WRONLY, mode, dir_fd=self._parent)
                self._is_named = False
            except OSError:
                flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY
                descriptor = os.open(self._draft, flags, mode, dir_fd=self._parent)
                self._is_named = True
            self._file = stack.enter_context(os.fdopen(descriptor, "wb"))
            self._resources = stack.pop_all()

    def write(self, data: bytes) -> None:
        self._file.write(data)

    def commit(self, expected: os.stat_result | None) -> bool:
        """Take the name, unless what has it is no longer as `expected`."""
        self._file.flush()
        descriptor = self._file.fileno()
        if expected is not None and stat.S_ISREG(expected.st_mode):
            self._inherit(expected)
        if not self._is_named:
            os.link(f"/proc/self/fd/{descriptor}", self._draft, dst_dir_fd=self._parent)
        return _replace(self._parent, self._draft, self._name, expected)

    def close(self) -> None:
        self._resources.close()

    def _inherit(self, old: os.stat_result) -> None:
        """The guest decides whether a file is executable, and nothing else about access to it."""
        mode = old.st_mode & 0o777
        if self._executable != bool(mode & stat.S_IXUSR):
            mode = mode | (mode & 0o444) >> 2 if self._executable else mode & 0o666
        with suppress(PermissionError):  # Only root may keep another user's ownership.
            os.fchown(self._file.fileno(), old.st_uid, old.st_gid)
        os.fchmod(self._file.fileno(), mode)


def place_link(tree: HostTree, path: Parts, target: str, expected: os.stat_result | None) -> bool:
    with tree.directory(path[:-1], make=True) as parent, _draft_name(parent) as draft:
        os.symlink(target, draft, dir_fd=parent)
        return _replace(parent, draft, path[-1], expected)


@contextmanager
def _draft_name(parent: int) -> Iterator[str]:
    name = f".firecell-{token_hex(8)}"
    try:
        yield name
    finally:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=parent)


def _replace(parent: int, draft: str, name: str, expected: os.stat_result | None) -> bool:
    with _REPLACING:
        current = None
        with suppress(FileNotFoundError):
            current = os.stat(name, dir_fd=parent, follow_symlinks=False)
        if version(current) != version(expected):
            return False
        try:
            return _swap(parent, draft, name, expected)
        except (FileExistsError, FileNotFoundError):
            return False
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        # The filesystem, such as NFS, has no other kind of rename.
        os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
        return True


def _swap(parent: int, draft: str, name: str, expected: os.stat_result | None) -> bool:
    """Keeps what the user has saved in the instant since the last look."""
    if expected is None:
        _rename(parent, draft, name, _RENAME_NOREPLACE)
        return True
    _rename(parent, draft, name, _RENAME_EXCHANGE)
    old = os.stat(draft, dir_fd=parent, follow_symlinks=False)
    # Not `version`, since renaming has changed its ctime.
    if all(getattr(old, x) == getattr(expected, x) for x in ("st_ino", "st_size", "st_mtime_ns")):
        return True
    _rename(parent, draft, name, _RENAME_EXCHANGE)
    return False


def _rename(parent: int, old: str, new: str, flags: int) -> None:
    renameat2 = ctypes.CDLL(None, use_errno=True).renameat2
    if renameat2(parent, os.fsencode(old), parent, os.fsencode(new), flags) != 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
