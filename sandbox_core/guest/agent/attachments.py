"""Attached jobs, whose streams a person's program reads and writes whole, as they flow.

Both directions go by offset, so a request can be repeated. The job waits for a slow reader. If the
reader goes away, as it always has in a fork, the job is hung up on.
"""

import signal
from collections.abc import Callable

from .job import GuestJob
from .loop import Loop, Timer
from .protocol import ATTACHMENT_LEASE_S, MAX_UNREAD_BYTES, RefusedError
from .streams import JobOutput
from .transport import HostRequest


class _Unread:
    def __init__(self, output: JobOutput) -> None:
        self._output = output
        self._offset = 0
        self.data = bytearray()
        output.on_data = self._add

    def _add(self, data: bytes) -> None:
        self.data += data
        self._output.hold(len(self.data) >= MAX_UNREAD_BYTES)

    def drop_before(self, offset: int) -> None:
        if not 0 <= offset - self._offset <= len(self.data):
            raise RefusedError("not_attached")  # The machine has gone back in time.
        del self.data[: offset - self._offset]
        self._offset = offset
        self._output.hold(len(self.data) >= MAX_UNREAD_BYTES)

    def detach(self) -> None:
        self._output.on_data = None
        self._output.hold(False)


class _Waiting:
    """At most one request, which is answered when `wake` is called or its time is up."""

    def __init__(self, loop: Loop, answer: Callable[[HostRequest], None]) -> None:
        self._loop = loop
        self._answer = answer
        self._waiting: tuple[HostRequest, Timer] | None = None

    def hold(self, request: HostRequest) -> None:
        self.wake()
        self._waiting = request, self._loop.call_later(request.fields["wait_s"], self.wake)

    def wake(self) -> None:
        if self._waiting is not None:
            (request, timer), self._waiting = self._waiting, None
            self._loop.cancel(timer)
            self._answer(request)


class JobAttachment:
    """It outlives its job, until the reader has had the last of its output."""

    def __init__(self, loop: Loop, job: GuestJob, on_detached: Callable[[], object]) -> None:
        self._loop = loop
        self.job = job
        self._on_detached = on_detached
        self._unread = (_Unread(job.stdout), _Unread(job.stderr))
        self._written_bytes = 0
        self._reader = _Waiting(loop, self._answer_reader)
        self._writer = _Waiting(loop, self._answer_writer)
        self._lease: Timer | None = None
        job.listeners.append(self._wake_reader_if_news)
        job.stdin.on_empty = self._writer.wake
        self.renew()

    def hold_lease(self) -> None:
        self._loop.cancel(self._lease)

    def renew(self) -> None:
        self.hold_lease()
        self._lease = self._loop.call_later(ATTACHMENT_LEASE_S, self._detach)

    def read(self, request: HostRequest) -> None:
        for unread, offset in zip(self._unread, request.fields["offsets"], strict=True):
            unread.drop_before(offset)
        self._reader.hold(request)
        self._wake_reader_if_news()

    def _wake_reader_if_news(self) -> None:
        if self.job.end is not None or any(unread.data for unread in self._unread):
            self._reader.wake()

    def _answer_reader(self, request: HostRequest) -> None:
        stdout, stderr = (unread.data[:MAX_UNREAD_BYTES] for unread in self._unread)
        is_all = len(stdout + stderr) == sum(len(unread.data) for unread in self._unread)
        fields = {"stdout_bytes": len(stdout), "ended": is_all and self.job.end is not None}
        request.answer(fields, bytes(stdout + stderr))

    def write(self, request: HostRequest) -> None:
        """The answer says whether the job is ready for more. If not, repeat the request."""
        fields, stdin = request.fields, self.job.stdin
        if fields["offset"] > self._written_bytes:
            raise RefusedError("not_attached")
        if fields["offset"] == self._written_bytes and stdin.is_open:
            stdin.write(request.payload, close=fields["close"])
        self._written_bytes = max(self._written_bytes, fields["offset"] + len(request.payload))
        self._writer.hold(request)
        if stdin.is_empty:
            self._writer.wake()

    def _answer_writer(self, request: HostRequest) -> None:
        request.answer({"ready": self.job.stdin.is_empty, "open": self.job.stdin.is_open})

    def _detach(self) -> None:
        self._on_detached()
        self.job.listeners.remove(self._wake_reader_if_news)
        for unread in self._unread:
            unread.detach()
        if self.job.end is None:
            self.job.stdin.close()
            self.job.send(signal.SIGHUP)
