"""What the agent last saw of the user's files, and the comparison of that with what is there.

A directory is read from the image only when something in it changes, so both memory and time
follow the changes. Every comparison is a generator that yields after each entry, because a large
one must not keep the agent from answering.
"""

import filecmp
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress

from .journal import Journal
from .protocol import UPLOAD_PREFIX, WRITE_COUNT_BITS

_NOISE_NAMES = frozenset(("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".cache"))
_NOISE_PATHS = frozenset(
    ("/var/cache", "/var/lib/apt/lists", "/etc/machine-id", "/etc/hosts", "/etc/hostname")
)
_MAX_DEPTH = 100
_MAX_COMPARED_BYTES = 64 * 1024 * 1024


class _Directory:
    __slots__ = ("entries", "handle", "in_image", "signature")

    def __init__(self, signature: int, in_image: bool) -> None:
        self.signature = signature
        self.in_image = in_image
        # Of its part on the writable disk, if it has one.
        self.handle: bytes | None = None
        # An entry that is None is as in the image, and has not been looked at.
        self.entries: dict[str, _Directory | int | None] | None = None if in_image else {}


def _signature(status: os.stat_result) -> int:
    content = () if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns)
    return hash((status.st_mode, status.st_uid, status.st_gid, *content)) & ~WRITE_COUNT_BITS


def _list(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except OSError:
        return []


class Tree:
    """`merged` is the overlay of `image` and `upper`, with nothing else mounted in it.

    `handle_of` gives the name by which events will speak of a directory.
    """

    def __init__(
        self,
        journal: Journal,
        image: str,
        upper: str,
        merged: str,
        max_entries: int,
        handle_of: Callable[[str], bytes | None],
    ) -> None:
        self._journal = journal
        self._image = image
        self._upper = upper
        self._merged = merged
        self._room = max_entries
        self._handle_of = handle_of
        self._root = _Directory(0, in_image=True)
        self._paths: dict[bytes, str] = {}
        self._set_handle(self._root, "", handle_of(upper))

    def compare_upper(self) -> Iterator[None]:
        """For a disk that was written before this boot."""
        for name in _list(self._upper):
            yield from self._compare(self._root, "", name, deep=False)

    def compare_all(self) -> Iterator[None]:
        yield from self._compare_directory(self._root, "", deep=True)

    def compare_name(self, handle: bytes, name: str, written: bool) -> Iterator[None]:
        """A directory that is not known yet is new, and is compared whole for its own event."""
        if (parent := self._paths.get(handle)) is None:
            return
        *parents, name = (parent if name == "." else f"{parent}/{name}").split("/")
        directory = self._root
        for part in parents[1:]:
            found = (directory.entries or {}).get(part)
            if not isinstance(found, _Directory):
                return
            directory = found
        if name:
            yield from self._compare(
                directory, "/".join(parents), name, deep=False, written=written
            )

    def _entries(self, directory: _Directory, path: str) -> "dict[str, _Directory | int | None]":
        if directory.entries is None:
            directory.entries = dict.fromkeys(_list(self._image + path))
        return directory.entries

    def _known(self, directory: _Directory, parent: str, name: str) -> _Directory | int | None:
        entries = self._entries(directory, parent)
        if entries.get(name, 0) is None:
            status = os.lstat(f"{self._image}{parent}/{name}")
            signature = _signature(status)
            entries[name] = (
                _Directory(signature, True) if stat.S_ISDIR(status.st_mode) else signature
            )
        return entries.get(name)

    def _compare(
        self, directory: _Directory, parent: str, name: str, *, deep: bool, written: bool = False
    ) -> Iterator[None]:
        path = f"{parent}/{name}"
        if _is_noise(path, name):
            return
        yield
        old = self._known(directory, parent, name)
        entries = self._entries(directory, parent)
        try:
            status = os.lstat(self._merged + path)
        except (FileNotFoundError, NotADirectoryError):
            status = None
        except OSError:  # Its path is too long, most likely.
            self._journal.record_omission()
            return
        is_directory = status is not None and stat.S_ISDIR(status.st_mode)
        if old is not None and (status is None or is_directory != isinstance(old, _Directory)):
            yield from self._remove(directory, parent, name)
            old = None
        if status is None:
            return
        if old is None:
            if self._room <= 0 or path.count("/") > _MAX_DEPTH:
                self._journal.record_omission()
                return
            self._room -= 1

        new = _signature(status)
        if is_directory:
            before = old.signature if isinstance(old, _Directory) else None
            entries[name] = child = old if isinstance(old, _Directory) else _Directory(new, False)
            child.signature = new
            self._journal.record(path + "/", before, new)
            yield from self._compare_directory(child, path, deep=deep or old is None)
        else:
            assert not isinstance(old, _Directory)
            if old is not None and old & ~WRITE_COUNT_BITS == new:
                written = written and not (old == new and self._is_as_in_image(path, status))
                new |= (old + written) & WRITE_COUNT_BITS
            entries[name] = new
            self._journal.record(path, old, new)

    def _is_as_in_image(self, path: str, status: os.stat_result) -> bool:
        """gVisor reports as a write the copy that it makes when such a file is first opened."""
        with suppress(OSError):
            if stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_COMPARED_BYTES:
                filecmp.clear_cache()  # It would go by size and time.
                return filecmp.cmp(self._image + path, self._merged + path, shallow=False)
        return False

    def _compare_directory(self, directory: _Directory, path: str, *, deep: bool) -> Iterator[None]:
        handle = self._handle_of(self._upper + path)
        if handle == directory.handle and not deep:
            return  # What changes in it has events of its own.
        # When something in a directory of the image is first written, overlayfs makes that
        # directory on the writable disk too. Then only what is there can have changed.
        deep = deep or directory.handle is not None or _hides_image(self._upper + path)
        self._set_handle(directory, path, handle)
        names = _list((self._merged if deep else self._upper) + path)
        if deep:
            names = list({*names, *self._entries(directory, path)})
        for name in names:
            yield from self._compare(directory, path, name, deep=deep)

    def _remove(self, directory: _Directory, parent: str, name: str) -> Iterator[None]:
        path = f"{parent}/{name}"
        if _is_noise(path, name):
            return
        yield
        old = self._known(directory, parent, name)
        if isinstance(old, _Directory):
            for each in list(self._entries(old, path)):
                yield from self._remove(old, path, each)
            self._set_handle(old, path, None)
            self._journal.record(path + "/", old.signature, None)
        else:
            self._journal.record(path, old, None)
        del self._entries(directory, parent)[name]
        self._room += 1

    def _set_handle(self, directory: _Directory, path: str, handle: bytes | None) -> None:
        # If it has moved, its new place may have been seen first.
        if directory.handle is not None and self._paths.get(directory.handle) == path:
            del self._paths[directory.handle]
        directory.handle = handle
        if handle is not None:
            self._paths[handle] = path


def _is_noise(path: str, name: str) -> bool:
    return name in _NOISE_NAMES or path in _NOISE_PATHS or name.startswith(UPLOAD_PREFIX)


def _hides_image(upper: str) -> bool:
    """Whether a directory was made anew, or moved here, in place of the image's."""
    with suppress(OSError):
        names = os.listxattr(upper, follow_symlinks=False)
        return "trusted.overlay.opaque" in names or "trusted.overlay.redirect" in names
    return True
