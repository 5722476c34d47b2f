"""The process that holds a context's state, and runs its cells one at a time.

It runs one of `guest/interpreters`, and has these descriptors beyond its standard streams:

    3  its source
    4  requests: a line of JSON for each cell
    5  replies: lines of a letter and JSON. R is ready, D a display, and E a cell's end and error
    6  receipts: a byte for each display, which it waits for, so that later output comes later
    7  interrupts, for JavaScript: a line with the cell's number. Python gets a signal

A cell's code can write to any of them, so a reply that makes no sense only ends the process.
"""

import json
import os
import signal
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Protocol

from .cgroups import Cgroup, JobCgroups
from .codec import Fields
from .commands import Child
from .loop import Loop
from .protocol import MAX_EVENT_BYTES
from .streams import JobInput, JobOutput

_SOURCES = os.path.join(os.path.dirname(os.path.dirname(__file__)), "interpreters")
_SOURCE, _REQUESTS, _REPLIES, _RECEIPTS, _INTERRUPTS = range(3, 8)
# The file of its source, and the command that runs that.
_LANGUAGES = {
    "python": (
        "python.py",
        """exec python3 -c 'exec(compile(open(3).read(), "<interpreter>", "exec"), """
        """{"__name__": "interpreter"})'""",
    ),
    "javascript": (
        "javascript.js",
        # Terminating a cell leaves Node's stack of callbacks uneven, at which it would abort.
        """exec node --no-force-async-hooks-checks -e '(0, eval)(fs.readFileSync(3, "utf8"))'""",
    ),
}
_RELEASE_POLL_S = 0.05

_Spawn = Callable[[Cgroup, str, Mapping[int, int]], Child]
"""Starts a command in a cgroup, with more descriptors."""


class Cell(Protocol):
    def begin(self, number: int) -> Fields:
        """Return its request."""

    def on_written(self, stream: str, data: bytes) -> None: ...

    def on_display(self, event: bytes) -> None: ...

    def on_end(self, error: Fields | None) -> None: ...

    def on_exit(self, wait_status: int) -> None: ...

    def on_exhausted(self, what: str) -> None: ...


class _Forwarded(JobOutput):
    def __init__(self, loop: Loop, descriptor: int | None, take: Callable[[bytes], None]) -> None:
        super().__init__(loop, descriptor, lambda: None)
        self._take = take

    def _keep(self, data: bytes) -> None:
        self.size_bytes += len(data)
        self._take(data)


class Interpreter:
    def __init__(self, loop: Loop, cgroups: JobCgroups, language: str, spawn: _Spawn) -> None:
        self._loop = loop
        self._cgroups = cgroups
        self._language = language
        self.cgroup = cgroups.take()
        try:
            child, ours = _start(self.cgroup, language, spawn)
        except BaseException:
            cgroups.give_back(self.cgroup)
            raise
        self.pid = child.pid
        self._inputs = {n: JobInput(loop, ours[n]) for n in (_REQUESTS, _RECEIPTS, _INTERRUPTS)}
        self._streams = (
            _Forwarded(loop, child.stdout, lambda data: self._on_written("stdout", data)),
            _Forwarded(loop, child.stderr, lambda data: self._on_written("stderr", data)),
        )
        self._replies = _Forwarded(loop, ours[_REPLIES], self._on_replies)
        self._reply = bytearray()
        # The first is running, once the process is ready.
        self._cells: deque[Cell] = deque()
        self._number = 0
        self._earlier_pids: set[int] = set()
        self.is_ready = False
        self.is_alive = True
        # Whether it has ended with no cell there to report that.
        self.ended_unseen = False

    @property
    def idle_tasks(self) -> int:
        """Its threads, if it is all that is left of its cells."""
        is_idle = self.is_alive and not self._cells and self.cgroup.pids() == [self.pid]
        return self.cgroup.task_count() if is_idle else 0

    def add(self, cell: Cell) -> None:
        self._cells.append(cell)
        self.cgroup.on_exhausted = self._on_exhausted
        if len(self._cells) == 1:
            self._begin_next()

    def withdraw(self, cell: Cell) -> None:
        """One that has yet to begin."""
        self._cells.remove(cell)

    def _begin_next(self) -> None:
        if self._cells and self.is_ready and self.is_alive:
            self._number += 1
            self._earlier_pids = self._pids()
            request = self._cells[0].begin(self._number)
            request |= {"name": f"<cell {self._number}>", "max_bytes": MAX_EVENT_BYTES - 2}
            self._write(_REQUESTS, json.dumps(request).encode() + b"\n")

    def _pids(self) -> set[int]:
        return {self.pid} if self.cgroup.task_count() == 1 else set(self.cgroup.pids())

    def new_pids(self) -> set[int]:
        """The processes that the running cell has started."""
        return self._pids() - self._earlier_pids

    def interrupt(self, *, again: bool = False) -> None:
        """As Ctrl-C would, but what earlier cells have started is spared."""
        if self._language == "python":  # A cell may ignore SIGINT, as `os.system` does.
            self.signal({self.pid}, signal.SIGURG if again else signal.SIGINT)
        else:
            self._write(_INTERRUPTS, b"%d\n" % self._number)
        self.signal(self.new_pids(), signal.SIGINT)

    @staticmethod
    def signal(pids: set[int], number: int) -> None:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill(self) -> None:
        if self.is_alive:
            self.is_alive = False
            self.cgroup.send(signal.SIGKILL)

    def hold(self, held: bool) -> None:
        """Have it wait, for a reader that is behind."""
        for stream in (*self._streams, self._replies):
            stream.hold(held)

    def _write(self, descriptor: int, data: bytes) -> None:
        if self._inputs[descriptor].is_open and self._inputs[descriptor].is_empty:
            self._inputs[descriptor].write(data, close=False)

    def _on_written(self, stream: str, data: bytes) -> None:
        if self._cells:
            self._cells[0].on_written(stream, data)

    def _on_replies(self, data: bytes) -> None:
        *ends, rest = data.split(b"\n")
        try:
            for end in ends:
                line, self._reply = bytes(self._reply + end), bytearray()
                self._on_reply(line[:1], line[1:])
            self._reply += rest
            if len(self._reply) > MAX_EVENT_BYTES:
                raise ValueError("too long a reply")
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            self._reply = bytearray()
            self.kill()

    def _on_reply(self, kind: bytes, body: bytes) -> None:
        self._catch_up()
        if kind == b"R" and not self.is_ready:
            self.is_ready = True
            self._begin_next()
        elif kind == b"D" and self.is_ready:
            if self._cells:
                self._cells[0].on_display(body)
            self._write(_RECEIPTS, b".")
        elif kind == b"E" and self.is_ready and self.is_alive:
            self._cells[0].on_end(json.loads(body))
            self._cells.popleft()
            self.hold(False)
            self._begin_next()
        else:
            raise ValueError("an unknown reply")

    def _catch_up(self) -> None:
        for stream in self._streams:
            stream.catch_up()

    def _on_exhausted(self, what: str) -> None:
        if self._cells:
            self._cells[0].on_exhausted(what)
        self.kill()

    def on_exit(self, wait_status: int) -> None:
        """What it has started ends with it, and so do the cells that were waiting for it."""
        self.cgroup.check_limit()
        self.kill()
        self._catch_up()
        self.ended_unseen = not self._cells
        while self._cells:
            self._cells.popleft().on_exit(wait_status)
        self.hold(False)
        for each in self._inputs.values():
            each.close()
        self._release()

    def _release(self) -> None:
        if self.cgroup.task_count():
            self._loop.call_later(_RELEASE_POLL_S, self._release)
        else:
            self._cgroups.give_back(self.cgroup)


def read_source(name: str) -> bytes:
    with open(os.path.join(_SOURCES, name), "rb") as source:
        return source.read()


def _start(cgroup: Cgroup, language: str, spawn: _Spawn) -> tuple[Child, dict[int, int]]:
    """Also returns the agent's end of each pipe."""
    name, command = _LANGUAGES[language]
    ours: dict[int, int] = {}
    theirs: dict[int, int] = {}
    try:
        theirs[_SOURCE] = os.memfd_create(name)
        os.pwrite(theirs[_SOURCE], read_source(name), 0)
        for number in (_REQUESTS, _REPLIES, _RECEIPTS, _INTERRUPTS):
            ends = os.pipe()
            ours[number], theirs[number] = ends if number == _REPLIES else ends[::-1]
            os.set_blocking(ours[number], False)
        return spawn(cgroup, command, theirs), ours
    except BaseException:
        for descriptor in ours.values():
            os.close(descriptor)
        raise
    finally:
        for descriptor in theirs.values():
            os.close(descriptor)
