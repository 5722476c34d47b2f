"""Requests that wait for a job."""

from .job import GuestJob
from .loop import Loop, Timer
from .transport import HostRequest

_LOOK_S = 0.15
_QUIET_LOOKS = 2
# Less than this between two looks is a program that only ticks over.
_BUSY_US = 5000


class Wait:
    """Answers when the job has ended, with its output, or after `wait_s`, without.

    With `quiet_after_bytes`, it also answers once the job has printed at least that much and has
    then neither printed nor computed for a moment, as a program does that waits for input.
    """

    def __init__(self, loop: Loop, request: HostRequest, job: GuestJob) -> None:
        self._loop = loop
        self._request = request
        self._job = job
        self._quiet_after_bytes: int | None = request.fields.get("quiet_after_bytes")
        self._seen = (-1, 0)
        self._quiet_looks = 0
        self._next_look: Timer | None = None
        self._deadline = loop.call_later(request.fields["wait_s"], self._answer)
        job.listeners.append(self._on_change)
        if job.end is not None:
            self._answer()
        elif self._quiet_after_bytes is not None:
            self._look()

    def _on_change(self) -> None:
        if self._job.end is not None:
            self._answer()

    def _look(self) -> None:
        assert self._quiet_after_bytes is not None
        size_bytes, cpu_us = self._job.stdout.size_bytes, self._job.cgroup.cpu_time_us()
        still = size_bytes == self._seen[0] and cpu_us - self._seen[1] < _BUSY_US
        self._seen = (size_bytes, cpu_us)
        self._quiet_looks = self._quiet_looks + 1 if still else 0
        if self._quiet_looks >= _QUIET_LOOKS and size_bytes >= self._quiet_after_bytes:
            self._answer(quiet=True)
        else:
            self._next_look = self._loop.call_later(_LOOK_S, self._look)

    def _answer(self, *, quiet: bool = False) -> None:
        self._loop.cancel(self._deadline)
        self._loop.cancel(self._next_look)
        self._job.listeners.remove(self._on_change)
        fields, payload = self._job.report(with_output=self._job.end is not None)
        self._request.answer({**fields, "quiet": quiet}, payload)


class WaitForLeftovers:
    """Answers when all that an ended job left running has ended, with its output, or else without.

    That is after `wait_s`, or once its two streams together have more than `seen_bytes`.
    """

    def __init__(self, loop: Loop, request: HostRequest, job: GuestJob) -> None:
        self._loop = loop
        self._request = request
        self._job = job
        self._deadline = loop.call_later(request.fields["wait_s"], self._answer)
        job.leftover_listeners.append(self._on_change)
        self._on_change()

    def _on_change(self) -> None:
        job, seen_bytes = self._job, self._request.fields["seen_bytes"]
        size_bytes = job.stdout.size_bytes + job.stderr.size_bytes
        if not job.left_running or (seen_bytes is not None and size_bytes > seen_bytes):
            self._answer()

    def _answer(self) -> None:
        self._loop.cancel(self._deadline)
        self._job.leftover_listeners.remove(self._on_change)
        self._request.answer(*self._job.report(with_output=not self._job.left_running))
