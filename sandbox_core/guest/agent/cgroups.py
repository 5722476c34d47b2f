"""One cgroup for each job, so that it can be ended whole, and limits that protect the agent.

The agent stays in the root cgroup. All jobs together get the memory that it does not need, and
compete with it for the CPU as one.
"""

import os
import select
import signal
from collections.abc import Callable
from contextlib import suppress

from .loop import Loop
from .protocol import MAX_LISTED_PROCESSES
from .root import CGROUPS

_JOBS = f"{CGROUPS}/jobs"
_RESERVED_BYTES = 40 * 1024 * 1024
# A job meets its limit of processes before that many small ones could use up the memory.
_BYTES_PER_PROCESS = 2 * 1024 * 1024
_MAX_COMMAND_BYTES = 200
_SCANT_CACHE_BYTES = 4 * 1024 * 1024
_THRASH_S = 1
_THRASH_REFAULTS = 100


def _write(path: str, text: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())


def _read(path: str, max_bytes: int = -1) -> bytes:
    with open(path, "rb") as file:
        return file.read(max_bytes)


def _field(content: bytes, name: bytes) -> int:
    words = content.split()
    return int(words[words.index(name) + 1])


def _nested_pid(pid: int) -> int:
    words = _read(f"/proc/{pid}/status").rpartition(b"\nNSpid:")[2].split()
    return int(words[1])


class Cgroup:
    def __init__(self, loop: Loop, path: str, max_processes: int) -> None:
        os.mkdir(path)
        _write(f"{path}/pids.max", str(max_processes))
        self._loop = loop
        self._path = path
        self.descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self._count = os.open(f"{path}/pids.current", os.O_RDONLY)
        self._refusals = os.open(f"{path}/pids.events", os.O_RDONLY)
        self.killed = False
        self.on_too_many_processes: Callable[[], None] = lambda: None
        loop.watch(self._refusals, select.EPOLLPRI, self.check_limit)

    def check_limit(self) -> None:
        if _field(os.pread(self._refusals, 256, 0), b"max") > 0:
            self._loop.unwatch(self._refusals)
            self.on_too_many_processes()

    def task_count(self) -> int:
        return int(os.pread(self._count, 32, 0))

    def cpu_time_us(self) -> int:
        return _field(_read(f"{self._path}/cpu.stat"), b"usage_usec")

    def pids(self) -> list[int]:
        return [int(word) for word in _read(f"{self._path}/cgroup.procs").split()]

    def describe(self, *, nested: bool) -> tuple[list[tuple[int, str]], int]:
        """The first few processes, each with its command, and how many there are.

        If commands are `nested` in a pid namespace, the ids are those that they see.
        """
        pids = self.pids()
        listed = []
        for pid in pids[:MAX_LISTED_PROCESSES]:
            with suppress(OSError):
                command = _read(f"/proc/{pid}/cmdline", _MAX_COMMAND_BYTES).replace(b"\0", b" ")
                command = command or _read(f"/proc/{pid}/comm")
                shown = _nested_pid(pid) if nested else pid
                listed.append((shown, command.decode(errors="replace").strip()))
        return listed, len(pids)

    def send(self, number: int) -> None:
        if number == signal.SIGKILL:
            self.killed = True
            _write(f"{self._path}/cgroup.kill", "1")
            return
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def remove(self) -> None:
        self._loop.unwatch(self._refusals)
        for descriptor in (self.descriptor, self._count, self._refusals):
            os.close(descriptor)
        with suppress(OSError):
            os.rmdir(self._path)


class JobCgroups:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        _write(f"{CGROUPS}/cgroup.subtree_control", "+cpu +memory +pids")
        os.mkdir(_JOBS)
        _write(f"{_JOBS}/cgroup.subtree_control", "+pids")
        memory = _read("/proc/meminfo")
        max_bytes = self._max_bytes = _field(memory, b"MemAvailable:") * 1024 - _RESERVED_BYTES
        _write(f"{_JOBS}/memory.max", str(max_bytes))
        self._scant_cache_bytes = max(_SCANT_CACHE_BYTES, max_bytes // 50)
        self._watching_memory = False
        self.max_processes = max(128, _field(memory, b"MemTotal:") * 1024 // _BYTES_PER_PROCESS)
        self._memory_events = os.open(f"{_JOBS}/memory.events", os.O_RDONLY)
        self._made = 0
        self._frozen = False
        self._spare: Cgroup | None = None
        self.oom_kills = 0
        self.has_systemd = False
        # Set when that happens to what a finished job left behind, until the next job reports it.
        self.too_many_in_background = False
        loop.watch(self._memory_events, select.EPOLLPRI, self._on_memory_event)

    def make_for_systemd(self) -> str:
        """Return the path of a cgroup in which it has every controller."""
        available = _read(f"{CGROUPS}/cgroup.controllers").decode().split()
        for parent in (CGROUPS, _JOBS):
            _write(f"{parent}/cgroup.subtree_control", " ".join(f"+{name}" for name in available))
        os.mkdir(f"{_JOBS}/system")
        self.has_systemd = True
        return f"{_JOBS}/system"

    def _on_memory_event(self) -> None:
        self.count_oom_kills()
        if not self._watching_memory:
            self._watching_memory = True
            refaults = _field(_read(f"{_JOBS}/memory.stat"), b"workingset_refault_file")
            self._loop.call_later(_THRASH_S, lambda: self._end_thrashing(refaults))

    def _end_thrashing(self, refaults_before: int) -> None:
        """The kernel kills nothing while it can still drop a program's code and read it again.

        That can go on for minutes, in which nothing gets done, so it is told to kill now.
        """
        self._watching_memory = False
        memory = _read(f"{_JOBS}/memory.stat")
        cache_bytes = _field(memory, b"active_file") + _field(memory, b"inactive_file")
        refaults = _field(memory, b"workingset_refault_file") - refaults_before
        is_full = int(_read(f"{_JOBS}/memory.current")) > self._max_bytes - self._scant_cache_bytes
        if is_full and cache_bytes < self._scant_cache_bytes and refaults > _THRASH_REFAULTS:
            _write("/proc/sysrq-trigger", "f")

    def count_oom_kills(self) -> None:
        self.oom_kills = _field(os.pread(self._memory_events, 512, 0), b"oom_kill")

    def set_frozen(self, frozen: bool) -> None:
        if frozen != self._frozen:
            _write(f"{_JOBS}/cgroup.freeze", str(int(frozen)))
            self._frozen = frozen

    def are_empty(self) -> bool:
        return int(_read(f"{_JOBS}/pids.current")) == 0

    def take(self) -> Cgroup:
        spare, self._spare = self._spare, None
        if spare is not None:
            return spare
        self._made += 1
        return Cgroup(self._loop, f"{_JOBS}/{self._made}", self.max_processes)

    def give_back(self, cgroup: Cgroup) -> None:
        """Take back an empty cgroup. One is kept, which saves the next job from making its own."""
        # Some kernels kill any process that is born into a cgroup that was once killed.
        if self._spare is None and not cgroup.killed:
            self._spare = cgroup
        else:
            cgroup.remove()
