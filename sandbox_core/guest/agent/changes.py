"""Keeps the journal of changed files up to date, a little at a time.

The kernel reports each name that changes on the writable disk. Those are compared with what was
last seen there, so a command that changes nothing costs nothing, however much is on the disk.
"""

import os
import select
import time
from collections import deque
from collections.abc import Callable, Iterator

from .codec import Fields
from .fanotify import Fanotify
from .inotify import Inotify
from .journal import Journal
from .loop import Loop, Timer
from .protocol import MAX_EFFECT_LINES
from .root import IMAGE, MERGED, UPPER
from .summary import classify, fold_git, summarize
from .tree import Tree

# Events wait this long, so that the kernel can merge the many that one file causes.
_GATHER_S = 0.25
_SLICE_S = 0.05
_BEFORE_JOB_S = 3
_CATCH_UP_S = 10
# An entry takes some 400 bytes, so this keeps the journal to a twentieth of the memory.
_MEMORY_BYTES_PER_ENTRY = 8192


class Changes:
    def __init__(self, loop: Loop, *, is_gvisor: bool) -> None:
        self._loop = loop
        self.journal = Journal()
        self._watcher = Inotify() if is_gvisor else Fanotify(UPPER)
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        max_entries = memory_bytes // _MEMORY_BYTES_PER_ENTRY
        self._tree = Tree(self.journal, IMAGE, UPPER, MERGED, max_entries, self._watcher.handle)
        self._work: deque[Iterator[None]] = deque([self._tree.compare_upper()])
        self._timer: Timer | None = None
        self._run_slice()

    def when_caught_up(self, callback: Callable[[], None]) -> None:
        """Call back once all that has changed so far is in the journal."""
        self._take_events()
        if self._work:
            self._work.append(_calling(callback))
            self._run_after(0)
        else:
            callback()

    def mark(self, name: str) -> None:
        """For a job that is about to start. What it changes must not pass for earlier work."""
        self._take_events()
        if self._work:
            self._run_slice(_BEFORE_JOB_S)
        self.journal.mark(name)
        if self._work:
            # From here on the two cannot be told apart.
            self.journal.record_omission()

    def summarize_and_unmark(self, name: str, callback: Callable[[Fields], None]) -> None:
        """Call back once with the changes since a mark, or with those found by a deadline."""
        self._take_events()
        if not self._work:
            summary = self._summary(name, caught_up=True)
            self.journal.unmark(name)
            callback(summary)
            return
        waiting = True

        def report(caught_up: bool) -> None:
            nonlocal waiting
            if waiting:
                waiting = False
                self._loop.cancel(deadline)
                callback(self._summary(name, caught_up))
            if caught_up:
                self.journal.unmark(name)

        deadline = self._loop.call_later(_CATCH_UP_S, lambda: report(False))
        self.when_caught_up(lambda: report(True))

    def _summary(self, name: str, caught_up: bool) -> Fields:
        before, after, complete = self.journal.since(name)
        summary: Fields = {"complete": complete and caught_up}
        if after:
            for kind, paths in fold_git(classify(before, after)).items():
                summary[kind] = [(printable(p), n) for p, n in summarize(paths, MAX_EFFECT_LINES)]
        return summary

    def _take_events(self) -> None:
        for chunk in self._watcher.take():
            self._work.append(self._compare(chunk))

    def _compare(self, chunk: bytes) -> Iterator[None]:
        for event in dict.fromkeys(self._watcher.events(chunk)):
            yield from self._tree.compare_name(*event) if event else self._tree.compare_all()

    def _run_after(self, delay_s: float) -> None:
        self._loop.unwatch(self._watcher.descriptor)
        self._loop.cancel(self._timer)
        self._timer = self._loop.call_later(delay_s, self._run_slice)

    def _run_slice(self, length_s: float = _SLICE_S) -> None:
        end = time.monotonic() + length_s
        try:
            if not self._work:  # Meanwhile the kernel's queue, which is bounded, holds the rest.
                self._take_events()
            while self._work:
                for _ in self._work[0]:
                    if time.monotonic() > end:
                        return
                self._work.popleft()
        finally:
            if self._work:
                self._run_after(0)
            else:
                self._loop.cancel(self._timer)
                self._loop.unwatch(self._watcher.descriptor)
                self._loop.watch(
                    self._watcher.descriptor, select.EPOLLIN, lambda: self._run_after(_GATHER_S)
                )


def _calling(callback: Callable[[], None]) -> Iterator[None]:
    callback()
    yield from ()


def printable(path: str) -> str:
    """A name that is not UTF-8 cannot go into JSON as it is."""
    return os.fsencode(path).decode(errors="backslashreplace")
