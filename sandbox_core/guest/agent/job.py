"""One process tree, from its start until its result is known and what it left has ended."""

import os
import signal
import termios
import time
from collections.abc import Callable
from contextlib import suppress

from . import libc
from .cgroups import Cgroup, JobCgroups, describe_processes
from .changes import Changes
from .codec import Fields, Frame
from .commands import Child, resize_terminal
from .loop import Loop, Timer
from .procfs import foreground_group
from .protocol import KEPT_TAIL_BYTES
from .root import DISK
from .streams import JobInput, JobOutput

# After the first process ends, how long others may go on writing: `cmd > >(tee log)` needs it.
_SETTLE_S = 0.1
# A tree that keeps growing is watched this long, so that a fork bomb's own result reports it.
_MAX_SETTLE_S = 20
_MAX_LINE_BYTES = 4000
_KILL_POLL_S = 0.01
_FULL_DISK_BYTES = 1024 * 1024


def _in_pieces(line: bytes) -> bytes:
    return b"\x04".join(
        line[at : at + _MAX_LINE_BYTES] for at in range(0, len(line), _MAX_LINE_BYTES)
    )


class GuestJob:
    def __init__(
        self,
        loop: Loop,
        cgroups: JobCgroups,
        changes: Changes,
        cgroup: Cgroup,
        child: Child,
        fields: Fields,
    ) -> None:
        """`fields` are those of the request that started it."""
        self._loop = loop
        self._cgroups = cgroups
        self._changes = changes
        self._mark = fields["job"]
        self._finishing = False
        self.cgroup = cgroup
        self.pid = child.pid
        self.label = fields["label"]
        self._terminal = child.stdout if fields["interactive"] else None
        self.stdin = JobInput(loop, child.stdin)
        self.stdout = JobOutput(loop, child.stdout, self._on_output)
        self.stderr = JobOutput(loop, child.stderr, self._on_output)
        self._is_durable = fields["durable"]
        self.end: Fields | None = None
        # Told of output until its end, and then of that.
        self.listeners: list[Callable[[], None]] = []
        # Whether it has ended, and the output of its other processes is still being kept.
        self.left_running = False
        # Told of that output, and when the last of them has ended.
        self.leftover_listeners: list[Callable[[], None]] = []

        self._started = time.monotonic()
        self._oom_kills_before = cgroups.memory.kills
        self._ended_by: str | None = None
        self._signalled = False
        self._line_is_open = False
        self._exhausted: list[str] = []
        self._exit_code: int | None = None
        self._exited = 0.0
        self._timeout_s = fields["timeout_s"]
        self._held_at: float | None = None
        self._timer: Timer | None = None
        self.release_timeout()
        cgroup.on_exhausted = self._on_exhausted

    def hold_timeout(self) -> None:
        if self._exit_code is None and self._held_at is None:
            self._held_at = time.monotonic()
            self._loop.cancel(self._timer)

    def release_timeout(self) -> None:
        if self._exit_code is None:
            now = time.monotonic()
            self._started += now - (self._held_at or now)
            self._held_at = None
            self._loop.cancel(self._timer)
            left_s = self._started + self._timeout_s - now
            self._timer = self._loop.call_later(left_s, lambda: self.kill("timed_out"))

    def kill(self, status: str = "killed") -> None:
        self._ended_by = self._ended_by or status
        self.cgroup.send(signal.SIGKILL)

    def send(self, number: int) -> None:
        if number == signal.SIGKILL:
            self.kill()
            return
        self._signalled = True
        if (
            number == signal.SIGINT
            and self._terminal is not None
            and self._exit_code is None
            and not self.stdout.ended
        ):
            # As Ctrl-C would: a shell's background jobs are spared.
            with suppress(OSError):
                if (group := foreground_group(self.pid)) > 0:
                    os.killpg(group, number)
        else:
            self.cgroup.send(number)

    def write(self, data: bytes, *, close: bool) -> None:
        if self._terminal is None or self.stdout.ended:
            self.stdin.write(data, close=close)
            return
        # While a terminal gathers lines it drops the end of a long one, and cannot be closed in
        # one direction. Ctrl-D hands over the line so far, and on an empty line ends the input.
        if data:
            self._line_is_open = not data.endswith((b"\n", b"\r"))
        if termios.tcgetattr(self._terminal)[3] & termios.ICANON:
            data = b"\n".join(map(_in_pieces, data.split(b"\n")))
            data += b"\x04" * (close and self._line_is_open)
        self.stdin.write(data + b"\x04" * close, close=False)

    def resize(self, rows: int, columns: int) -> None:
        if self._terminal is not None and not self.stdout.ended:
            resize_terminal(self._terminal, rows, columns)

    def _on_exhausted(self, what: str) -> None:
        if what not in self._exhausted:
            self._exhausted.append(what)
            self._cgroups.too_many_in_background |= what == "processes" and self.end is not None
            self.kill()

    def _on_output(self) -> None:
        if self.end is None and self._exit_code is not None and self.cgroup.task_count() == 0:
            self._finish()
        else:
            self._notify(self.leftover_listeners if self.end else self.listeners)

    def _notify(self, listeners: list[Callable[[], None]]) -> None:
        for listener in tuple(listeners):
            listener()

    def on_exit(self, wait_status: int) -> None:
        """The first process has ended. Others may be left."""
        code = os.waitstatus_to_exitcode(wait_status)
        if code < 0 and self._signalled:
            self._ended_by = self._ended_by or "killed"
        self._exit_code = code if code >= 0 else 128 - code
        self._exited = time.monotonic()
        self._loop.cancel(self._timer)
        self._settle(0)

    def _settle(self, tasks_before: int) -> None:
        tasks = self.cgroup.task_count()
        if tasks or self._exit_code != 0:
            self.cgroup.check_limit()  # Word of that may not have reached us yet.
        waited_s = time.monotonic() - self._exited
        if tasks == 0 or waited_s > _MAX_SETTLE_S:
            self._finish()
        elif self.cgroup.killed:
            self._timer = self._loop.call_later(_KILL_POLL_S, lambda: self._settle(tasks))
        elif tasks > tasks_before or self.stdout.held or self.stderr.held:
            self._timer = self._loop.call_later(_SETTLE_S, lambda: self._settle(tasks))
        else:
            self._finish()

    def _finish(self) -> None:
        if self._finishing:
            return
        self._finishing = True
        self._loop.cancel(self._timer)
        self.stdin.close()
        self.stdout.catch_up()
        self.stderr.catch_up()
        if self._exit_code != 0:
            # The event that reports this may not have reached us yet.
            self._cgroups.memory.count_kills()
        if self._cgroups.memory.kills > self._oom_kills_before:
            self._exhausted.append("memory")
        if self._cgroups.too_many_in_background:
            self._cgroups.too_many_in_background = False
            self._exhausted.append("processes_in_background")
        if self._is_durable:
            with suppress(OSError):  # The result is still worth having.
                libc.sync_filesystem(DISK)
        disk = os.statvfs(DISK)
        lacks_inodes = disk.f_files > 0 and disk.f_favail == 0  # gVisor does not count them.
        is_full = disk.f_bavail * disk.f_frsize < _FULL_DISK_BYTES or lacks_inodes
        if is_full and "disk" not in self._exhausted:
            self._exhausted.append("disk")
        self._changes.summarize_and_unmark(self._mark, self._end_with)

    def _end_with(self, files: Fields) -> None:
        self.end = {
            "status": self._ended_by or "exited",
            "exit_code": self._exit_code,
            "exhausted": tuple(self._exhausted),
            "files": files,
            **self._details(),
        }
        self._notify(self.listeners)

    def _details(self) -> Fields:
        return self._processes_left()

    def _processes_left(self) -> Fields:
        pids = self.cgroup.pids() if self.cgroup.task_count() else []
        return describe_processes(pids, nested=self._cgroups.has_systemd)

    def discard_later_output(self) -> None:
        self.stdout.discard_the_rest()
        self.stderr.discard_the_rest()

    def on_leftovers_gone(self) -> None:
        """Before its cgroup is given back."""
        if self.left_running and self.end is not None:
            self.left_running = False
            self.end |= self._processes_left()
            self.stdout.catch_up()
            self.stderr.catch_up()
            self.discard_later_output()
            self._notify(self.leftover_listeners)

    def report(self, *, with_output: bool) -> Frame:
        """How the job stands. The payload is the head and tail of stdout, then of stderr."""
        now = self._exited if self.end else time.monotonic()
        end = self.end
        if end is not None and self.left_running:
            end = {**end, **self._processes_left(), "left_running": True}
        fields: Fields = {
            "end": end,
            "duration_ms": int((now - self._started) * 1000),
            "pid": self.pid,
        }
        parts: list[bytearray] = []
        for name, output in (("stdout", self.stdout), ("stderr", self.stderr)):
            kept = (
                (output.head, output.tail[-KEPT_TAIL_BYTES:])
                if with_output
                else (bytearray(), bytearray())
            )
            fields[name] = (len(kept[0]), len(kept[1]), output.size_bytes)
            parts += kept
        return Frame(fields, b"".join(parts))
