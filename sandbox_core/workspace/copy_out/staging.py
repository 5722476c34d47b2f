"""Putting a file or link in place whole or not at all, or removing one. Everything here blocks."""

import ctypes
import errno
import hashlib
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from secrets import token_hex
from typing import IO

from sandbox_core.workspace.compare.three_way import file_fingerprint, link_fingerprint
from sandbox_core.workspace.host_tree import HostTree, pieces, version
from sandbox_core.workspace.paths import Parts

# So that of two copies to one path, the second sees what the first has done.
_REPLACING = threading.Lock()
_RENAME_NOREPLACE, _RENAME_EXCHANGE = 1, 2
_libc = ctypes.CDLL(None, use_errno=True)
Status = os.stat_result | None


def place_file(
    tree: HostTree, path: Parts, content: IO[bytes], executable: bool, expected: Status
) -> str | None:
    """Returns its fingerprint, or None if what has the name is no longer as `expected`.

    The file has no name until it is whole, so that even SIGKILL leaves nothing behind. Where the
    filesystem cannot do that, it has a temporary one.
    """
    mode, digest = 0o777 if executable else 0o666, hashlib.sha256()
    with _draft_beside(tree, path) as (parent, draft):
        try:
            descriptor = os.open(".", os.O_TMPFILE | os.O_WRONLY, mode, dir_fd=parent)
            is_named = False
        except OSError:
            descriptor = os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode, dir_fd=parent)
            is_named = True
        with os.fdopen(descriptor, "wb") as file:
            for data in pieces(content):
                digest.update(data)
                file.write(data)
            file.flush()
            if expected is not None and stat.S_ISREG(expected.st_mode):
                _inherit(descriptor, expected, executable)
            if not is_named:
                os.link(f"/proc/self/fd/{descriptor}", draft, dst_dir_fd=parent)
        fingerprint = file_fingerprint(digest.hexdigest(), executable)
        return fingerprint if _replace(parent, draft, path[-1], expected) else None


def _inherit(descriptor: int, old: os.stat_result, executable: bool) -> None:
    """The guest decides whether a file is executable, and nothing else about access to it."""
    mode = old.st_mode & 0o777
    if executable != bool(mode & stat.S_IXUSR):
        mode = mode | (mode & 0o444) >> 2 if executable else mode & 0o666
    with suppress(PermissionError):  # Only root may keep another user's ownership.
        os.fchown(descriptor, old.st_uid, old.st_gid)
    os.fchmod(descriptor, mode)


def place_link(tree: HostTree, path: Parts, target: str, expected: Status) -> str | None:
    with _draft_beside(tree, path) as (parent, draft):
        os.symlink(target, draft, dir_fd=parent)
        return link_fingerprint(target) if _replace(parent, draft, path[-1], expected) else None


def remove(tree: HostTree, path: Parts, expected: os.stat_result) -> bool:
    """False if what has the name is no longer as `expected`, and so stays."""
    aside = f".firecell-{token_hex(8)}"
    with _REPLACING, suppress(FileNotFoundError), tree.directory(path[:-1]) as parent:
        if version(os.stat(path[-1], dir_fd=parent, follow_symlinks=False)) != version(expected):
            return False
        # Moved aside first, to keep what the user has saved in the instant since that look.
        os.rename(path[-1], aside, src_dir_fd=parent, dst_dir_fd=parent)
        if not _is_still(parent, aside, expected):
            os.rename(aside, path[-1], src_dir_fd=parent, dst_dir_fd=parent)
            return False
        os.unlink(aside, dir_fd=parent)
    return True


@contextmanager
def _draft_beside(tree: HostTree, path: Parts) -> Iterator[tuple[int, str]]:
    """Its directory, and a name in it that is removed afterwards."""
    name = f".firecell-{token_hex(8)}"
    with tree.directory(path[:-1], make=True) as parent:
        try:
            yield parent, name
        finally:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=parent)


def _replace(parent: int, draft: str, name: str, expected: Status) -> bool:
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


def _swap(parent: int, draft: str, name: str, expected: Status) -> bool:
    """Keeps what the user has saved in the instant since the last look."""
    if expected is None:
        _rename(parent, draft, name, _RENAME_NOREPLACE)
        return True
    _rename(parent, draft, name, _RENAME_EXCHANGE)
    if _is_still(parent, draft, expected):
        return True
    _rename(parent, draft, name, _RENAME_EXCHANGE)
    return False


def _is_still(parent: int, name: str, expected: os.stat_result) -> bool:
    """Not by `version`, since renaming has changed its ctime."""
    now = os.stat(name, dir_fd=parent, follow_symlinks=False)
    return all(
        getattr(now, x) == getattr(expected, x) for x in ("st_ino", "st_size", "st_mtime_ns")
    )


def _rename(parent: int, old: str, new: str, flags: int) -> None:
    if _libc.renameat2(parent, os.fsencode(old), parent, os.fsencode(new), flags) != 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
