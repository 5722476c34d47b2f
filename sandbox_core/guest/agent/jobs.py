"""The table of jobs, and the reaping of every process, which falls to a first process."""

import os
import select
import signal
from collections.abc import Callable

from . import libc
from .cgroups import Cgroup, JobCgroups
from .changes import Changes
from .commands import Child, make_spare_pipes
from .job import GuestJob
from .loop import Loop
from .protocol import MAX_RUNNING_JOBS, RefusedError

# The host says when it has stored a result. This bounds what a host that died leaves behind.
_MAX_ENDED_JOBS = 64


class GuestJobs:
    def __init__(self, loop: Loop, cgroups: JobCgroups, changes: Changes) -> None:
        self._loop = loop
        self._cgroups = cgroups
        self._changes = changes
        self._jobs: dict[str, GuestJob] = {}
        self._by_pid: dict[int, GuestJob] = {}
        # Ended jobs whose children live on. They can still be signalled.
        self._lingering: dict[str, GuestJob] = {}
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})
        self._child_signals = libc.signalfd(signal.SIGCHLD)
        loop.watch(self._child_signals, select.EPOLLIN, self._reap)

    def names(self) -> list[str]:
        return list(self._jobs)

    def running(self) -> list[GuestJob]:
        return list(self._by_pid.values())

    def find(self, name: str) -> GuestJob | None:
        return self._jobs.get(name)

    def get(self, name: str) -> GuestJob:
        if name not in self._jobs:
            raise RefusedError("unknown_job")
        return self._jobs[name]

    def start(
        self, name: str, spawn: Callable[[Cgroup], Child], *, timeout_s: float, interactive: bool
    ) -> GuestJob:
        if len(self._by_pid) >= MAX_RUNNING_JOBS:
            raise RefusedError("too_many_jobs")
        if len(self._jobs) >= _MAX_ENDED_JOBS + MAX_RUNNING_JOBS:
            self.forget(next(old for old, job in self._jobs.items() if job.end))
        cgroup = self._cgroups.take()
        self._changes.mark(name)
        try:
            child = spawn(cgroup)
        except BaseException:
            self._cgroups.give_back(cgroup)
            self._changes.summarize_and_unmark(name, lambda _: None)
            raise
        job = GuestJob(
            self._loop,
            self._cgroups,
            cgroup,
            child,
            changes=self._changes,
            mark=name,
            timeout_s=timeout_s,
            interactive=interactive,
        )
        self._jobs[name] = self._by_pid[child.pid] = job
        job.listeners.append(lambda: self._on_change(name, job))
        return job

    def send(self, name: str, number: int) -> None:
        job = self._lingering.get(name) or self._jobs.get(name)
        if job is not None and (job.end is None or name in self._lingering):
            job.send(number)

    def forget(self, name: str) -> None:
        job = self._jobs.get(name)
        if job is not None and job.end is not None:
            del self._jobs[name]
            job.stdout.free()
            job.stderr.free()

    def _on_change(self, name: str, job: GuestJob) -> None:
        if job.end is None:
            return
        self._loop.call_later(0, make_spare_pipes)
        if job.end["processes_left_count"] or job.cgroup.killed:
            self._lingering[name] = job
            self._release_empty_cgroups()
        else:
            self._cgroups.give_back(job.cgroup)

    def _release_empty_cgroups(self) -> None:
        for name, job in tuple(self._lingering.items()):
            if job.cgroup.task_count() == 0:
                del self._lingering[name]
                self._cgroups.give_back(job.cgroup)

    def _reap(self) -> None:
        exited = []
        try:
            os.read(self._child_signals, 4096)
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] in self._by_pid:
                    exited.append(child)
        except (BlockingIOError, ChildProcessError):
            pass
        for pid, status in exited:
            self._by_pid.pop(pid).on_exit(status)
        self._release_empty_cgroups()
