"""One cgroup for each job, so that it can be ended whole, and limits that protect the agent.

The agent stays in the root cgroup. All jobs together get the memory that it does not need, and
compete with it for the CPU as one.
"""

import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from .codec import Fields
from .file_limit import FileLimit
from .loop import Loop
from .memory import KernelLimit, PolledLimit
from .procfs import field, read, write
from .protocol import MAX_LISTED_PROCESSES
from .root import CGROUPS

_JOBS = f"{CGROUPS}/jobs"
# A job meets its limit of processes before that many small ones could use up the memory.
_BYTES_PER_PROCESS = 2 * 1024 * 1024
_MAX_COMMAND_BYTES = 200
_SAMPLE_S = 0.1


def _nested_pid(pid: int) -> int:
    words = read(f"/proc/{pid}/status").rpartition(b"\nNSpid:")[2].split()
    return int(words[1])


def describe_processes(pids: list[int], *, nested: bool) -> Fields:
    """The first few, each with its command, and how many there are.

    If commands are `nested` in a pid namespace, the ids are those that they see.
    """
    listed = []
    for pid in pids[:MAX_LISTED_PROCESSES]:
        with suppress(OSError):
            command = read(f"/proc/{pid}/cmdline", _MAX_COMMAND_BYTES).replace(b"\0", b" ")
            command = command or read(f"/proc/{pid}/comm")
            shown = _nested_pid(pid) if nested else pid
            listed.append((shown, command.decode(errors="replace").strip()))
    return {"processes_left": listed, "processes_left_count": len(pids)}


class Cgroup:
    def __init__(self, loop: Loop, path: str, max_processes: int) -> None:
        os.mkdir(path)
        write(f"{path}/pids.max", str(max_processes))
        self._loop = loop
        self._path = path
        self.descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self._count = os.open(f"{path}/pids.current", os.O_RDONLY)
        self._refusals = os.open(f"{path}/pids.events", os.O_RDONLY)
        self.killed = False
        # It is told "processes" or "disk".
        self.on_exhausted: Callable[[str], None] = lambda _: None

    def watch_limit(self) -> None:
        self._loop.watch(self._refusals, select.EPOLLPRI, self.check_limit)

    def check_limit(self) -> None:
        if field(os.pread(self._refusals, 256, 0), b"max") > 0:
            self._loop.unwatch(self._refusals)
            self.on_exhausted("processes")

    def task_count(self) -> int:
        return int(os.pread(self._count, 32, 0))

    def cpu_time_us(self) -> int:
        return field(read(f"{self._path}/cpu.stat"), b"usage_usec")

    def pids(self) -> list[int]:
        return [int(word) for word in read(f"{self._path}/cgroup.procs").split()]

    def send(self, number: int) -> None:
        if number == signal.SIGKILL:
            self.killed = True
            write(f"{self._path}/cgroup.kill", "1")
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
    def __init__(self, loop: Loop, *, is_gvisor: bool) -> None:
        self._loop = loop
        write(f"{CGROUPS}/cgroup.subtree_control", "+cpu +memory +pids")
        os.mkdir(_JOBS)
        # gVisor counts a cgroup's time only if it has that controller.
        write(f"{_JOBS}/cgroup.subtree_control", "+cpu +pids" if is_gvisor else "+pids")
        self._is_gvisor = is_gvisor
        self._in_use: set[Cgroup] = set()
        self.memory = (
            PolledLimit(loop, _JOBS, self._check_limits) if is_gvisor else KernelLimit(loop, _JOBS)
        )
        memory_bytes = field(read("/proc/meminfo"), b"MemTotal:") * 1024
        self.max_processes = max(128, memory_bytes // _BYTES_PER_PROCESS)
        if (
            is_gvisor
        ):  # Each process takes threads of the host, of which it is allowed only so many.
            write(f"{_JOBS}/pids.max", str(2 * self.max_processes))
        self._files = FileLimit(memory_bytes)
        self._made = 0
        self._frozen = False
        self._spare: Cgroup | None = None
        self.has_systemd = False
        # Set when that happens to what a finished job left behind, until the next job reports it.
        self.too_many_in_background = False

    def make_for_systemd(self) -> str:
        """Return the path of a cgroup in which it has every controller."""
        available = read(f"{CGROUPS}/cgroup.controllers").decode().split()
        for parent in (CGROUPS, _JOBS):
            write(f"{parent}/cgroup.subtree_control", " ".join(f"+{name}" for name in available))
        os.mkdir(f"{_JOBS}/system")
        self.has_systemd = True
        return f"{_JOBS}/system"

    def set_frozen(self, frozen: bool) -> None:
        if frozen != self._frozen:
            write(f"{_JOBS}/cgroup.freeze", str(int(frozen)))
            self._frozen = frozen

    def task_count(self) -> int:
        return int(read(f"{_JOBS}/pids.current"))

    def take(self) -> Cgroup:
        self.memory.on_start()
        cgroup, self._spare = self._spare, None
        if cgroup is None:
            self._made += 1
            cgroup = Cgroup(self._loop, f"{_JOBS}/{self._made}", self.max_processes)
            if not self._is_gvisor:  # Which has no such event.
                cgroup.watch_limit()
        self._in_use.add(cgroup)
        return cgroup

    def _check_limits(self) -> bool:
        """Returns whether processes are being killed."""
        for cgroup in tuple(self._in_use):
            cgroup.check_limit()
        if self._files.is_being_passed():
            before_us = {each: each.cpu_time_us() for each in self._in_use}
            time.sleep(_SAMPLE_S)
            busiest = max(before_us, key=lambda each: each.cpu_time_us() - before_us[each])
            busiest.on_exhausted("disk")
        return any(each.killed and each.task_count() for each in self._in_use)

    def give_back(self, cgroup: Cgroup) -> None:
        """Take back an empty cgroup. One is kept, which saves the next job from making its own."""
        self._in_use.discard(cgroup)
        # Some kernels kill any process that is born into a cgroup that was once killed.
        if self._spare is None and not cgroup.killed:
            self._spare = cgroup
        else:
            cgroup.remove()
