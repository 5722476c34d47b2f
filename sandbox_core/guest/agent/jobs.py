"""The table of jobs, and the reaping of every process, which falls to a first process."""

import os
import select
import signal
from collections.abc import Callable
from typing import TypeVar

from . import libc
from .cgroups import Cgroup, JobCgroups
from .changes import Changes
from .codec import Fields
from .commands import Child, make_spare_pipes
from .job import GuestJob
from .loop import Loop, Timer
from .protocol import MAX_LEFTOVERS, MAX_RUNNING_JOBS, RefusedError

# The host says when it has stored a result. This bounds what a host that died leaves behind.
_MAX_ENDED_JOBS = 64
# Under systemd it is not we who reap orphans, so nothing tells us of their end.
_LOOK_S = 1

_Job = TypeVar("_Job", bound=GuestJob)


class GuestJobs:
    def __init__(self, loop: Loop, cgroups: JobCgroups, changes: Changes) -> None:
        self._loop = loop
        self._cgroups = cgroups
        self._changes = changes
        self.by_name: dict[str, GuestJob] = {}
        # By pid, who is to be told a child's wait status.
        self.on_exit: dict[int, Callable[[int], None]] = {}
        # Ended jobs whose children live on. They can still be signalled.
        self._lingering: dict[str, GuestJob] = {}
        self._next_look: Timer | None = None
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})
        self._child_signals = libc.signalfd(signal.SIGCHLD)
        loop.watch(self._child_signals, select.EPOLLIN, self._reap)

    def get(self, name: str) -> GuestJob:
        if name not in self.by_name:
            raise RefusedError("unknown_job")
        return self.by_name[name]

    @property
    def running(self) -> list[GuestJob]:
        return [job for job in self.by_name.values() if job.end is None]

    def add(self, name: str, make: Callable[[], _Job]) -> _Job:
        if len(self.running) >= MAX_RUNNING_JOBS:
            raise RefusedError("too_many_jobs")
        if len(self.by_name) >= _MAX_ENDED_JOBS + MAX_RUNNING_JOBS + MAX_LEFTOVERS:
            self.forget(
                next(n for n, job in self.by_name.items() if job.end and not job.left_running)
            )
        self._changes.mark(name)
        try:
            job = self.by_name[name] = make()
        except BaseException:
            self._changes.summarize_and_unmark(name, lambda _: None)
            raise
        return job

    def start(self, fields: Fields, spawn: Callable[[Cgroup], Child]) -> GuestJob:
        """Add a job that has a process of its own."""

        def make() -> GuestJob:
            cgroup = self._cgroups.take()
            try:
                child = spawn(cgroup)
            except BaseException:
                self._cgroups.give_back(cgroup)
                raise
            return GuestJob(self._loop, self._cgroups, self._changes, cgroup, child, fields)

        job = self.add(fields["job"], make)
        self.on_exit[job.pid] = job.on_exit
        job.listeners.append(lambda: self._on_change(fields["job"], job))
        return job

    def send(self, name: str, number: int) -> None:
        job = self._lingering.get(name) or self.by_name.get(name)
        if job is not None and (job.end is None or name in self._lingering):
            job.send(number)

    def forget(self, name: str) -> None:
        job = self.by_name.get(name)
        if job is not None and job.end is not None:
            del self.by_name[name]
            job.left_running = False
            job.stdout.free()
            job.stderr.free()

    def _on_change(self, name: str, job: GuestJob) -> None:
        if job.end is None:
            return
        self._loop.call_later(0, make_spare_pipes)
        has_room = sum(each.left_running for each in self._lingering.values()) < MAX_LEFTOVERS
        job.left_running = job.end["processes_left_count"] > 0 and has_room
        if not job.left_running:
            job.discard_later_output()
        if job.end["processes_left_count"] or job.cgroup.killed:
            self._lingering[name] = job
            self._release_empty_cgroups()
        else:
            self._cgroups.give_back(job.cgroup)

    def _release_empty_cgroups(self) -> None:
        for name, job in tuple(self._lingering.items()):
            if job.cgroup.task_count() == 0:
                del self._lingering[name]
                job.on_leftovers_gone()
                self._cgroups.give_back(job.cgroup)
        self._loop.cancel(self._next_look)
        if self._lingering and self._cgroups.has_systemd:
            self._next_look = self._loop.call_later(_LOOK_S, self._release_empty_cgroups)

    def _reap(self) -> None:
        exited = []
        try:
            os.read(self._child_signals, 4096)
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] in self.on_exit:
                    exited.append(child)
        except (BlockingIOError, ChildProcessError):
            pass
        for pid, status in exited:
            self.on_exit.pop(pid)(status)
        self._release_empty_cgroups()
