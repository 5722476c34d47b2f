"""The process that watches one directory. It has become the user, and so sees only what they may.

It sends a frame when it is watching or cannot, and then one for each batch of events.
"""

import os
import select
import socket
import stat
from collections.abc import Iterator
from contextlib import suppress

from . import libc
from .changes import printable
from .codec import SYNC, Fields, Frame, encode
from .fanotify import OVERFLOW
from .files import refusing
from .inotify import raw_events
from .protocol import MAX_WATCHED_DIRECTORIES, UPLOAD_PREFIX, RefusedError

_MOVED_FROM, _MOVED_TO = 0x40, 0x80
# By their bits in inotify(7).
_KINDS = {
    0x2: "write",
    0x4: "chmod",
    _MOVED_FROM: "rename",
    _MOVED_TO: "create",
    0x100: "create",
    0x200: "remove",
}
_GONE = 0x400 | 0x800  # DELETE_SELF MOVE_SELF
_IGNORED = 0x8000
_IS_DIRECTORY = 0x40000000
_MASK = sum(_KINDS) | _GONE | 0x01000000 | 0x02000000  # ONLYDIR DONT_FOLLOW
_READ_BYTES = 64 * 1024
# So that a frame holds them, however long their paths.
_EVENTS_PER_FRAME = 32

# A kind and a path. The kind `lost` stands for any number that were missed.
_Event = tuple[str, str]
_LOST = ("lost", "")


class _Watcher:
    def __init__(self, path: str, *, recursive: bool) -> None:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECTORY))
        self._top, self._recursive = os.path.realpath(path), recursive
        self.descriptor = libc.inotify()
        # The path from the top of each directory, by its watch.
        self._directories: dict[int, str] = {}
        self._upload_cookie: int | None = None
        self.has_ended = False
        if any(event == _LOST for event in self._add("")) or not self._directories:
            raise RefusedError("too_many_directories")

    def _add(self, top: str) -> Iterator[_Event]:
        """Watch a directory, and tell of what got into it before that."""
        waiting = [top]
        while waiting:
            if len(self._directories) >= MAX_WATCHED_DIRECTORIES:
                yield _LOST
                return
            directory = waiting.pop()
            whole = os.path.join(self._top, directory)
            if (watch := libc.inotify_watch(self.descriptor, whole, _MASK)) is None:
                if os.access(whole, os.R_OK):  # So the kernel has no room.
                    yield _LOST
                continue
            self._directories[watch] = directory
            for name, status in _entries(whole) if self._recursive else ():
                yield "create", (path := os.path.join(directory, name))
                if stat.S_ISDIR(status.st_mode):
                    waiting.append(path)
                elif stat.S_ISREG(status.st_mode) and status.st_size:
                    yield "write", path

    def events(self, chunk: bytes) -> Iterator[_Event]:
        for watch, mask, cookie, name in raw_events(chunk):
            if mask & OVERFLOW:
                yield _LOST
                yield from (each for each in self._add("") if each == _LOST)
            elif (directory := self._directories.get(watch)) is None:
                continue
            elif mask & (_GONE | _IGNORED):
                self.has_ended |= not directory
                if mask & _IGNORED:
                    del self._directories[watch]
            elif name.startswith(UPLOAD_PREFIX):
                if mask & _MOVED_FROM:
                    self._upload_cookie = cookie
            elif name:
                yield from self._on_change(os.path.join(directory, name), mask, cookie)

    def _on_change(self, path: str, mask: int, cookie: int) -> Iterator[_Event]:
        kinds = [kind for bit, kind in _KINDS.items() if mask & bit]
        if mask & _MOVED_TO and cookie == self._upload_cookie:
            kinds += ["write", "chmod"]  # Which happened under another name.
        yield from ((kind, path) for kind in kinds)
        if mask & _IS_DIRECTORY and self._recursive:
            if "create" in kinds:
                yield from self._add(path)
            elif "rename" in kinds:
                for watch, each in list(self._directories.items()):
                    if f"{each}/".startswith(f"{path}/"):
                        del self._directories[watch]


def _entries(directory: str) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(OSError), os.scandir(directory) as found:
        for each in found:
            with suppress(OSError):
                if not each.name.startswith(UPLOAD_PREFIX):
                    yield each.name, each.stat(follow_symlinks=False)


def watch_directory(fields: Fields, connection: socket.socket) -> None:
    def send(message: Fields) -> None:
        connection.sendall(SYNC + encode(Frame(message)))

    try:
        with refusing(fields["path"]):
            watcher = _Watcher(fields["path"], recursive=fields["recursive"])
    except RefusedError as error:
        send({"refused": (error.reason, error.detail)})
        return
    os.chdir("/")  # A directory that is in use is never said to be gone.
    send({"events": []})
    poll = select.poll()
    poll.register(watcher.descriptor, select.POLLIN)
    while not watcher.has_ended and poll.poll():
        found = watcher.events(os.read(watcher.descriptor, _READ_BYTES))
        events = [(kind, printable(path)) for kind, path in found]
        for start in range(0, len(events), _EVENTS_PER_FRAME):
            send({"events": events[start : start + _EVENTS_PER_FRAME]})
