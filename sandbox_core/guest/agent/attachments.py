"""A job's streams, as programs read and write them: whole, and as they flow.

Both directions go by offset, so a request can be repeated. The job waits for its slowest reader.
A reader that says nothing for a while has left, as each one has in a fork.
"""

import signal
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .codec import Fields
from .job import GuestJob
from .jobs import GuestJobs
from .kept import Kept, read_from
from .loop import Loop, Timer
from .protocol import (
    ATTACHMENT_LEASE_S,
    FIRST_READER_WAIT_S,
    KEPT_TAIL_BYTES,
    MAX_CHUNK_BYTES,
    MAX_READERS,
    RefusedError,
)
from .transport import HostRequest

_MAX_WRITERS = 256
# Ended jobs that have more for a reader than their result holds.
_MAX_ENDED = 16
# Stands for the first reader until that has come.
_EXPECTED = ""


class _Ended(NamedTuple):
    head: bytes
    tail: bytes
    size_bytes: int


class _Waiters:
    """Requests that are answered once `is_ready` says so, or when their time is up."""

    def __init__(
        self,
        loop: Loop,
        is_ready: Callable[[HostRequest], bool],
        answer: Callable[[HostRequest], None],
    ) -> None:
        self._loop = loop
        self._is_ready = is_ready
        self._answer = answer
        self._waiting: dict[HostRequest, Timer] = {}

    def add(self, request: HostRequest) -> None:
        wait_s = request.fields["wait_s"]
        self._waiting[request] = self._loop.call_later(wait_s, lambda: self._wake(request))
        self.look()

    def look(self) -> None:
        for request in list(filter(self._is_ready, self._waiting)):
            self._wake(request)

    def _wake(self, request: HostRequest) -> None:
        self._loop.cancel(self._waiting.pop(request))
        self._answer(request)


class JobAttachment:
    def __init__(self, loop: Loop, job: GuestJob, unread: str) -> None:
        """`unread` says what the job does once it has no reader."""
        self._loop = loop
        self.job = job
        self._unread = unread
        self._streams: Sequence[Kept] = (job.stdout, job.stderr)
        self._offsets: dict[str, Sequence[int]] = {}
        self._leases: dict[str, Timer] = {}
        self._written_bytes: dict[str, int] = {}
        self._closed_at: tuple[str, int] | None = None
        self._reads = _Waiters(loop, self._has_news, self._answer_read)
        self._writes = _Waiters(loop, lambda _: job.stdin.is_empty, self._answer_write)
        if job.end is None:
            job.listeners.append(self._on_change)
            job.stdin.on_empty = self._writes.look

    @property
    def is_needed(self) -> bool:
        """The host has the start and the end of an ended job's output."""
        return self.job.end is None or any(
            stream.size_bytes - max(offset, len(stream.head)) > KEPT_TAIL_BYTES
            for offsets in self._offsets.values()
            for stream, offset in zip(self._streams, offsets, strict=True)
        )

    def expect(self, reader: str | None) -> None:
        self._move(reader or _EXPECTED, (0, 0))

    def hold_leases(self) -> None:
        for lease in self._leases.values():
            self._loop.cancel(lease)

    def renew_leases(self) -> None:
        for reader in list(self._leases):
            self.renew(reader)

    def renew(self, reader: str) -> None:
        self._loop.cancel(self._leases.pop(reader, None))
        if reader in self._offsets and (reader, self._unread) != (_EXPECTED, "wait"):
            lease_s = FIRST_READER_WAIT_S if reader == _EXPECTED else ATTACHMENT_LEASE_S
            self._leases[reader] = self._loop.call_later(lease_s, lambda: self.leave(reader))

    def leave(self, reader: str) -> None:
        if (offsets := self._forget(reader)) is None:
            return
        if not self._offsets and self._unread == "wait":
            self._move(_EXPECTED, offsets)
        self._hold_for_the_slowest()
        if not self._offsets and self._unread == "hang_up" and self.job.end is None:
            self.job.stdin.close()
            self.job.send(signal.SIGHUP)

    def _forget(self, reader: str) -> Sequence[int] | None:
        self._loop.cancel(self._leases.pop(reader, None))
        return self._offsets.pop(reader, None)

    def _move(self, reader: str, offsets: Sequence[int]) -> None:
        self._forget(_EXPECTED)
        if reader not in self._offsets and len(self._offsets) >= MAX_READERS:
            raise RefusedError("too_many_readers")
        self._offsets[reader] = offsets
        self.renew(reader)
        self._hold_for_the_slowest()

    def _hold_for_the_slowest(self) -> None:
        readers = self._offsets.values() if self.job.end is None else ()
        for at, output in enumerate((self.job.stdout, self.job.stderr)):
            output.keep_from(min((offsets[at] for offsets in readers), default=None))

    def _on_change(self) -> None:
        if self.job.end is not None:  # What it has left running must not wait for its readers.
            self._streams = [
                _Ended(bytes(each.head), bytes(each.tail), each.size_bytes)
                for each in self._streams
            ]
            self._hold_for_the_slowest()
        self._reads.look()

    def _places(self, request: HostRequest) -> list[tuple[Kept, int]]:
        return list(zip(self._streams, request.fields["offsets"], strict=True))

    def read(self, request: HostRequest) -> None:
        if any(offset > stream.size_bytes for stream, offset in self._places(request)):
            raise RefusedError("not_attached")  # The machine has gone back in time.
        if (reader := request.fields["reader"]) is not None:
            self._move(reader, request.fields["offsets"])
        self._reads.add(request)

    def _has_news(self, request: HostRequest) -> bool:
        is_more = any(offset < stream.size_bytes for stream, offset in self._places(request))
        return is_more or self.job.end is not None

    def _answer_read(self, request: HostRequest) -> None:
        chunks = [read_from(*place, MAX_CHUNK_BYTES) for place in self._places(request)]
        is_all = [at + len(data) for at, data in chunks] == [s.size_bytes for s in self._streams]
        starts, (stdout, stderr) = zip(*chunks, strict=True)
        ended = is_all and self.job.end is not None
        fields = {"starts": starts, "stdout_bytes": len(stdout), "ended": ended}
        request.answer(fields, stdout + stderr)

    def write(self, request: HostRequest) -> None:
        """The answer says whether the job is ready for more. If not, repeat the request."""
        fields, stdin = request.fields, self.job.stdin
        written_bytes = self._written_bytes.get(fields["writer"], 0)
        if fields["offset"] > written_bytes:
            raise RefusedError("input_out_of_order")
        # A repeat, or an overlap, brings nothing twice.
        data = request.payload[written_bytes - fields["offset"] :]
        place = fields["writer"], written_bytes + len(data)
        closes = fields["close"] and place != self._closed_at  # A terminal can be closed again.
        if stdin.is_open and (data or closes):
            self.job.write(data, close=closes)
        self._closed_at = place if closes else self._closed_at
        self._written_bytes.pop(fields["writer"], None)
        self._written_bytes[fields["writer"]] = written_bytes + len(data)
        if len(self._written_bytes) > _MAX_WRITERS:
            del self._written_bytes[next(iter(self._written_bytes))]
        self._writes.add(request)

    def _answer_write(self, request: HostRequest) -> None:
        request.answer({"ready": self.job.stdin.is_empty, "open": self.job.stdin.is_open})


class Attachments:
    """Any job gets one when it is first asked for."""

    def __init__(self, loop: Loop, jobs: GuestJobs) -> None:
        self._loop = loop
        self._jobs = jobs
        self.by_job: dict[str, JobAttachment] = {}

    def start(self, job: GuestJob, fields: Fields) -> None:
        if fields["undoable"]:
            job.stdout.stay_within_the_tail()
            job.stderr.stay_within_the_tail()
        self._add(fields["job"], job, fields["unread"]).expect(fields["reader"])

    def get(self, name: str) -> JobAttachment:
        return self.by_job.get(name) or self._add(name, self._jobs.get(name), "drop")

    def _add(self, name: str, job: GuestJob, unread: str) -> JobAttachment:
        attachment = JobAttachment(self._loop, job, unread)
        if job.end is None:
            self.by_job[name] = attachment
            job.listeners.append(lambda: self.prune() if job.end else None)
        return attachment

    def prune(self) -> None:
        ended = [name for name, each in self.by_job.items() if each.job.end is not None]
        kept = [name for name in ended if self.by_job[name].is_needed][-_MAX_ENDED:]
        for name in set(ended) - set(kept):
            self.by_job.pop(name).hold_leases()
