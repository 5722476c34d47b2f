"""The directories that the host is watching, and the events that it has yet to read."""

import itertools
import select
import time
from collections import deque
from contextlib import suppress
from functools import partial

from .accounts import look_up
from .codec import Decoder, Fields
from .loop import Loop, Timer
from .protocol import MAX_WATCHES, WATCH_LEASE_S, RefusedError
from .root import Root
from .transport import HostRequest
from .watcher import watch_directory
from .workers import UserProcess, frames

ACTIONS = ("create_watch", "read_watch", "remove_watch")
# Of each watch. Beyond either, its oldest events are dropped.
_MAX_KEPT_EVENTS = 10_000
_MAX_KEPT_CHARS = 1024 * 1024
_MAX_ANSWER_EVENTS = 1000
_MAX_ANSWER_CHARS = 32 * 1024
_RECEIVE_BYTES = 256 * 1024


class _Watch:
    def __init__(self, loop: Loop, root: Root, request: HostRequest) -> None:
        self._loop = loop
        self._creating: HostRequest | None = request
        self._events: deque[tuple[str, str]] = deque()
        # Offsets: that of the first event that is kept, and the end of the furthest answer.
        self._first = self._given = 0
        self._kept_chars = 0
        self._readers: dict[HostRequest, Timer] = {}
        self._decoder = Decoder()
        self.read_at = time.monotonic()
        self.has_ended = self.has_failed = False
        user = look_up(root, request.fields["user"])
        self._process = UserProcess(root, user, partial(watch_directory, request.fields))
        self._timer = loop.call_later(request.fields["timeout_s"], lambda: self.end("too_slow"))
        loop.watch(self._process.connection.fileno(), select.EPOLLIN, self._on_ready)

    def _on_ready(self) -> None:
        try:
            data = self._process.connection.recv(_RECEIVE_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        for frame in frames(self._decoder, data):
            self._take(frame.fields)
        if not data:
            self.end("worker_killed")
        self._answer_readers()

    def _take(self, message: Fields) -> None:
        if "refused" in message:
            self.end(*message["refused"])
            return
        if self._creating is not None:
            self._loop.cancel(self._timer)
            self._creating.answer()
            self._creating = None
        for kind, name in message["events"]:
            self._events.append((kind, name))
            self._kept_chars += len(name)
        while len(self._events) > _MAX_KEPT_EVENTS or self._kept_chars > _MAX_KEPT_CHARS:
            self._kept_chars -= len(self._events.popleft()[1])
            self._first += 1

    def read(self, request: HostRequest) -> None:
        self.read_at = time.monotonic()
        wait_s = request.fields["wait_s"]
        self._readers[request] = self._loop.call_later(wait_s, lambda: self._answer(request))
        self._answer_readers()

    def _offset(self, request: HostRequest) -> int:
        offset: int | None = request.fields["offset"]
        return self._given if offset is None else offset

    def _answer_readers(self) -> None:
        for request in list(self._readers):
            if self.has_ended or self._offset(request) != self._first + len(self._events):
                self._answer(request)

    def _answer(self, request: HostRequest) -> None:
        self._loop.cancel(self._readers.pop(request))
        asked, end = self._offset(request), self._first + len(self._events)
        # A reader is beyond the end once the machine has been restored.
        start = min(max(asked, self._first), end)
        page, chars = [], 0
        for kind, name in itertools.islice(self._events, start - self._first, None):
            page.append({"kind": kind, "name": name})
            chars += len(name)
            if len(page) == _MAX_ANSWER_EVENTS or chars > _MAX_ANSWER_CHARS:
                break
        events, next_offset = [each for each in page if each["kind"] != "lost"], start + len(page)
        self._given = max(self._given, next_offset)
        request.answer(
            {
                "events": events,
                "next_offset": next_offset,
                "overflowed": start != asked or len(events) < len(page),
                "ended": self.has_ended and next_offset == end,
            }
        )

    def end(self, reason: str = "no_such_watch", detail: str = "") -> None:
        """The reason is for its creator, if that is still waiting."""
        if self.has_ended:
            return
        self.has_ended, self.has_failed = True, self._creating is not None
        self._loop.cancel(self._timer)
        self._loop.unwatch(self._process.connection.fileno())
        self._process.end()
        if self._creating is not None:
            self._creating.refuse(RefusedError(reason, detail))
        self._answer_readers()


class Watches:
    """They are saved and restored with the machine. Each of `ACTIONS` is a method."""

    def __init__(self, loop: Loop, root: Root) -> None:
        self._loop = loop
        self._root = root
        self._watches: dict[str, _Watch] = {}

    def create_watch(self, request: HostRequest) -> None:
        self._watches = {name: each for name, each in self._watches.items() if not each.has_failed}
        if len(self._watches) >= MAX_WATCHES:
            name = min(self._watches, key=lambda name: self._watches[name].read_at)
            if time.monotonic() - self._watches[name].read_at < WATCH_LEASE_S:
                raise RefusedError("too_many_watches")
            self._watches.pop(name).end()
        self._watches[request.fields["watch"]] = _Watch(self._loop, self._root, request)

    def read_watch(self, request: HostRequest) -> None:
        self._get(request).read(request)

    def remove_watch(self, request: HostRequest) -> None:
        self._get(request).end()
        del self._watches[request.fields["watch"]]
        request.answer()

    def _get(self, request: HostRequest) -> _Watch:
        with suppress(KeyError):
            return self._watches[request.fields["watch"]]
        raise RefusedError("no_such_watch")
