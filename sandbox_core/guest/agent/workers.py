"""Processes that do the work on files.

A worker is a fork of the agent that has entered the user's root and become the user for good. So
the kernel checks its permissions, and a file that never answers holds up only the worker.
"""

import os
import resource
import select
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from . import files, libc, paths
from .accounts import Account, look_up
from .codec import SYNC, Decoder, Frame, Marker, encode
from .loop import Loop, Timer
from .protocol import RefusedError
from .root import Root
from .transport import HostRequest

_MAX_WORKERS = 4
_IDLE_S = 30
_WRITING = (
    "make_directory",
    "move_path",
    "put_files",
    "remove_files",
    "remove_path",
    "set_attributes",
    "write_file",
)
_RECEIVE_BYTES = 1024 * 1024


def frames(decoder: Decoder, data: bytes) -> list[Frame]:
    decoder.feed(data)
    return [each for each in iter(decoder.next_event, Marker.NEED_DATA) if isinstance(each, Frame)]


class UserProcess:
    """A fork that does `work` as the user, with the other end of `connection`."""

    def __init__(self, root: Root, user: Account, work: Callable[[socket.socket], None]) -> None:
        self.connection, theirs = socket.socketpair()
        for each in (self.connection, theirs):
            each.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * _RECEIVE_BYTES)
        with theirs:
            if (pid := os.fork()) == 0:
                try:
                    _become(root, user, theirs.fileno())
                    work(theirs)
                finally:
                    os._exit(0)
        self._process = os.pidfd_open(pid)
        self.connection.setblocking(False)

    def end(self) -> None:
        self.connection.close()
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._process, signal.SIGKILL)
        os.close(self._process)


def _become(root: Root, user: Account, kept_descriptor: int) -> None:
    root.enter()
    os.closerange(0, kept_descriptor)
    os.closerange(kept_descriptor + 1, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    os.setgroups(user.groups)
    os.setresgid(user.gid, user.gid, user.gid)
    os.setresuid(user.uid, user.uid, user.uid)
    _go_home(user)


def _go_home(user: Account) -> None:
    try:
        os.chdir(user.home)
    except OSError:
        os.chdir("/")


def _serve(user: Account, connection: socket.socket) -> None:
    decoder = Decoder()
    while data := connection.recv(_RECEIVE_BYTES):
        for frame in frames(decoder, data):
            connection.sendall(SYNC + encode(_carry_out(frame, user)))


def _carry_out(frame: Frame, user: Account) -> Frame:
    try:
        _go_home(user)  # It may have been made anew.
        name = frame.fields["action"]
        action = getattr(paths, name, None) or getattr(files, name)
        answer: Frame = action(frame.fields, frame.payload)
        if frame.fields["durable"] and name in _WRITING:
            libc.sync_filesystem("/")
    except RefusedError as error:
        return Frame({"refused": (error.reason, error.detail)})
    except Exception as error:
        return Frame({"refused": ("fault", repr(error))})
    return Frame({"ok": answer.fields}, answer.payload)


class _Worker:
    def __init__(
        self, loop: Loop, root: Root, user: Account, on_change: Callable[[], None]
    ) -> None:
        self._loop = loop
        self._on_change = on_change
        self.user = user
        self.request: HostRequest | None = None
        self.ended = False
        self._decoder = Decoder()
        self._unsent = memoryview(b"")
        self._timer: Timer | None = None
        self._process = UserProcess(root, user, partial(_serve, user))
        self._connection = self._process.connection
        events = select.EPOLLIN | select.EPOLLOUT | select.EPOLLET
        loop.watch(self._connection.fileno(), events, self._on_ready)

    def give(self, request: HostRequest, timeout_s: float) -> None:
        self.request = request
        self._unsent = memoryview(SYNC + encode(Frame(request.fields, request.payload)))
        self._end_after(timeout_s, "too_slow")
        self._on_ready()

    def _end_after(self, delay_s: float, reason: str) -> None:
        self._loop.cancel(self._timer)
        self._timer = self._loop.call_later(delay_s, lambda: self.end(reason))

    def _on_ready(self) -> None:
        try:
            with suppress(BlockingIOError):
                while self._unsent:
                    self._unsent = self._unsent[self._connection.send(self._unsent) :]
            while data := self._connection.recv(_RECEIVE_BYTES):
                for frame in frames(self._decoder, data):
                    self._answer(frame)
        except BlockingIOError:
            return
        except OSError:
            pass
        self.end("worker_killed")

    def _answer(self, frame: Frame) -> None:
        request, self.request = self.request, None
        assert request is not None
        if "ok" in frame.fields:
            request.answer(frame.fields["ok"], frame.payload)
        else:
            request.refuse(RefusedError(*frame.fields["refused"]))
        self._end_after(_IDLE_S, "idle")
        self._loop.call_later(0, self._on_change)

    def end(self, reason: str) -> None:
        self.ended = True
        self._loop.cancel(self._timer)
        self._loop.unwatch(self._connection.fileno())
        self._process.end()
        if self.request is not None:
            self.request.refuse(RefusedError(reason))
        self._loop.call_later(0, self._on_change)


class Workers:
    def __init__(self, loop: Loop, root: Root) -> None:
        self._loop = loop
        self._root = root
        self._workers: list[_Worker] = []
        self._waiting: deque[tuple[HostRequest, Timer]] = deque()

    def submit(self, request: HostRequest) -> None:
        """Its deadline runs from now, also while it waits its turn."""

        def give_up() -> None:
            self._waiting.remove((request, timer))
            request.refuse(RefusedError("too_slow"))

        timer = self._loop.call_later(request.fields["timeout_s"], give_up)
        self._waiting.append((request, timer))
        self._hand_out()

    def _hand_out(self) -> None:
        while True:
            self._workers = [worker for worker in self._workers if not worker.ended]
            idle = [worker for worker in self._workers if worker.request is None]
            if not self._waiting or len(self._workers) - len(idle) >= _MAX_WORKERS:
                return
            request, timer = self._waiting.popleft()
            self._loop.cancel(timer)
            try:
                user = look_up(self._root, request.fields["user"])
                worker = next((worker for worker in idle if worker.user == user), None)
                if worker is None:
                    worker = _Worker(self._loop, self._root, user, self._hand_out)
                    self._workers.append(worker)
            except RefusedError as error:
                request.refuse(error)
            except OSError as error:
                request.refuse(RefusedError("fault", repr(error)))
            else:
                worker.give(request, timer.due - time.monotonic())
