"""Ends the largest processes when jobs have used up the memory, so that the machine survives."""

import os
import select
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from .loop import Loop, Timer
from .procfs import field, read, write

_RESERVED_BYTES = 40 * 1024 * 1024
_SCANT_CACHE_BYTES = 4 * 1024 * 1024
_THRASH_S = 1
_THRASH_REFAULTS = 100
# It looks again before taking memory at this rate could have used up the rest.
_FASTEST_BYTES_PER_S = 8 * 1024**3
_MIN_GAP_S = 0.01
_MAX_GAP_S = 0.25
# gVisor gives a dead process's memory back in the background.
_RELEASE_S = 0.5


def _set_limit(cgroup: str) -> int:
    """Runtimes also read this, to size their heaps."""
    max_bytes = field(read("/proc/meminfo"), b"MemAvailable:") * 1024 - _RESERVED_BYTES
    write(f"{cgroup}/memory.max", str(max_bytes))
    return max_bytes


def _spare_bytes() -> int:
    """On gVisor, /proc/meminfo looks at every page, and this does not."""
    return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") - _RESERVED_BYTES


class KernelLimit:
    """Linux enforces a cgroup's limit by itself."""

    def __init__(self, loop: Loop, cgroup: str) -> None:
        self._loop = loop
        self._cgroup = cgroup
        self._max_bytes = _set_limit(cgroup)
        self._scant_cache_bytes = max(_SCANT_CACHE_BYTES, self._max_bytes // 50)
        self._is_watching = False
        self._events = os.open(f"{cgroup}/memory.events", os.O_RDONLY)
        self.kills = 0
        loop.watch(self._events, select.EPOLLPRI, self._on_event)

    def on_start(self) -> None:
        pass

    def count_kills(self) -> None:
        self.kills = field(os.pread(self._events, 512, 0), b"oom_kill")

    def _on_event(self) -> None:
        self.count_kills()
        if not self._is_watching:
            self._is_watching = True
            refaults = field(read(f"{self._cgroup}/memory.stat"), b"workingset_refault_file")
            self._loop.call_later(_THRASH_S, lambda: self._end_thrashing(refaults))

    def _end_thrashing(self, refaults_before: int) -> None:
        """The kernel kills nothing while it can still drop a program's code and read it again.

        That can go on for minutes, in which nothing gets done, so it is told to kill now.
        """
        self._is_watching = False
        memory = read(f"{self._cgroup}/memory.stat")
        cache_bytes = field(memory, b"active_file") + field(memory, b"inactive_file")
        refaults = field(memory, b"workingset_refault_file") - refaults_before
        used_bytes = int(read(f"{self._cgroup}/memory.current"))
        is_full = used_bytes > self._max_bytes - self._scant_cache_bytes
        if is_full and cache_bytes < self._scant_cache_bytes and refaults > _THRASH_REFAULTS:
            write("/proc/sysrq-trigger", "f")


class PolledLimit:
    """gVisor enforces no limit, so the agent watches for as long as any job has a process.

    The host allows a guest more than its size, which covers what is taken between two looks.
    """

    def __init__(self, loop: Loop, cgroup: str, on_look: Callable[[], bool]) -> None:
        """`on_look` says whether memory is about to be freed anyway."""
        self._loop = loop
        self._cgroup = cgroup
        self._on_look = on_look
        self._timer: Timer | None = None
        self._freed_at = 0.0
        self.kills = 0
        _set_limit(cgroup)

    def on_start(self) -> None:
        if self._timer is None:
            self._timer = self._loop.call_later(_MIN_GAP_S, self._look)

    def count_kills(self) -> None:
        pass

    def _look(self) -> None:
        self._timer = None
        if int(read(f"{self._cgroup}/pids.current")) == 0:
            return
        spare_bytes = _spare_bytes()
        gap_s = min(_MAX_GAP_S, max(_MIN_GAP_S, spare_bytes / _FASTEST_BYTES_PER_S))
        self._timer = self._loop.call_later(gap_s, self._look)
        if self._on_look():
            self._freed_at = time.monotonic() + _RELEASE_S
        if spare_bytes < 0 and time.monotonic() > self._freed_at:
            # Or the rest of a parallel build would grow, and starve the agent, while one dies.
            with self._frozen():
                self._kill_largest()
                deadline = time.monotonic() + _RELEASE_S
                while _spare_bytes() < 0 and time.monotonic() < deadline:
                    time.sleep(_MIN_GAP_S)

    def _kill_largest(self) -> None:
        # What is spare stops at a floor, so it cannot tell how far past the limit they are.
        memory = read("/proc/meminfo")
        past_bytes = (field(memory, b"AnonPages:") - field(memory, b"MemTotal:")) * 1024
        for size_bytes, pid in sorted(self._processes(), reverse=True):
            self.kills += 1
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            if (past_bytes := past_bytes - size_bytes) < -_RESERVED_BYTES:
                return

    @contextmanager
    def _frozen(self) -> Iterator[None]:
        before = read(f"{self._cgroup}/cgroup.freeze").decode().strip()
        write(f"{self._cgroup}/cgroup.freeze", "1")
        try:
            yield
        finally:
            write(f"{self._cgroup}/cgroup.freeze", before)

    def _processes(self) -> Iterator[tuple[int, int]]:
        """The size and the id of each."""
        for name in os.listdir(self._cgroup):
            with suppress(OSError):  # It is not a job's cgroup, or its processes are ending.
                for pid in map(int, read(f"{self._cgroup}/{name}/cgroup.procs").split()):
                    with suppress(OSError):
                        pages = int(read(f"/proc/{pid}/statm").split()[1])
                        yield pages * os.sysconf("SC_PAGE_SIZE"), pid
