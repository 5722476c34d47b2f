"""What is known of a job, as it is stored and as it is shown."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from policies.output import Capture, Mask, Page, clean_line, show_streams
from sandbox_core.api.jobs import NO_TRAFFIC, Effects, Gap, JobResult, JobStatus, Traffic
from sandbox_core.guest.client import JobEnd, JobReport
from sandbox_core.machines.jobs.cells import show_cell, text_size_chars
from sandbox_core.machines.jobs.hints import hints
from sandbox_core.machines.sanitizing import INCOMPLETE, sanitize_in_thread, show_changes
from sandbox_core.store.tables import JobRow

Offsets = tuple[int | None, int | None]

_NOTHING = Capture(b"", b"", 0)
_NO_LEFTOVERS: dict[str, Any] = {
    "processes_left": [],
    "processes_left_count": 0,
    "left_running": False,
}
# Up to this size, cleaning is too quick to be worth a thread.
_INLINE_BYTES = 512

_EXHAUSTED = {
    "memory": "The machine ran out of memory, and the kernel killed a process. Use less, or "
    "create a machine with more memory_mib.",
    "processes": "The command reached the limit on processes, as a fork bomb does, and was killed.",
    "processes_in_background": "What an earlier command left running reached the limit on "
    "processes, as a fork bomb does, and was killed.",
    "disk": "The machine's disk is full, or has too many files. Delete some, or create a machine "
    "with more disk_gib and, for many files, memory_mib.",
}
# It names no host, since a guest chooses those and notes are the host's own words.
_DENIED = (
    "firecell denied some network access; this is no outage. effects.denials gives the rule and "
    "what would allow it. Allow a host only if the task needs it."
)


@dataclass(frozen=True)
class Outcome:
    """Stored, so fields can only be added."""

    status: JobStatus
    end: JobEnd | None = None
    duration_ms: int = 0
    stdout: Capture = _NOTHING
    stderr: Capture = _NOTHING
    note: str | None = None
    rolled_back: bool = False
    traffic: Traffic = NO_TRAFFIC
    more_notes: tuple[str, ...] = ()

    @property
    def succeeded(self) -> bool:
        return self.status == "exited" and self.end is not None and self.end.exit_code == 0

    @property
    def left_running(self) -> bool:
        return self.end is not None and self.end.left_running and not self.rolled_back

    @classmethod
    def of(cls, report: JobReport) -> "Outcome":
        status: JobStatus = report.end.status if report.end else "running"
        return cls(status, report.end, report.duration_ms, report.stdout, report.stderr)

    @classmethod
    def stored_in(cls, row: JobRow) -> "Outcome | None":
        if row.outcome is None:
            return None
        outcome = cls.load(row.outcome, row.output)
        return outcome if row.left_running else outcome.without_leftovers()

    def with_leftovers(self, report: JobReport) -> "Outcome":
        """With the output and the processes of a later report, and all else as it was."""
        if self.end is None or report.end is None:
            return self.without_leftovers()
        end = self.end.model_copy(update=report.end.model_dump(include=set(_NO_LEFTOVERS)))
        return replace(self, end=end, stdout=report.stdout, stderr=report.stderr)

    def without_leftovers(self) -> "Outcome":
        """For when the guest has lost them."""
        if self.end is None or not self.left_running:
            return self
        return replace(self, end=self.end.model_copy(update=_NO_LEFTOVERS))

    def without_text(self) -> "Outcome":
        """With none of the guest's words. Its output counts as dropped."""
        end = self.end and self.end.model_copy(
            update={"processes_left": [], "files": type(self.end.files)(), "cell": None}
        )
        stdout, stderr = (Capture(b"", b"", s.size_bytes) for s in (self.stdout, self.stderr))
        return replace(self, end=end, stdout=stdout, stderr=stderr)

    async def masked(self, secrets: Sequence[str]) -> "Outcome":
        """Fit to be stored, with every offset as it was."""
        return await sanitize_in_thread(self._masked, secrets) if secrets else self

    def _masked(self, secrets: Sequence[str]) -> "Outcome":
        mask = Mask(secrets)
        end = self.end and JobEnd.model_validate(mask.texts(self.end.model_dump()))
        stdout, stderr = mask.capture(self.stdout), mask.capture(self.stderr)
        return replace(self, end=end, stdout=stdout, stderr=stderr)

    async def summary(self, secrets: Sequence[str]) -> dict[str, Any]:
        """For the audit log, so with none of its output."""
        fields: dict[str, Any] = {
            "status": self.status,
            "exit_code": self.end.exit_code if self.end else None,
            "duration_ms": self.duration_ms,
            "rolled_back": self.rolled_back or None,
        }
        if self.end is not None:
            fields["processes_left"] = self.end.processes_left_count or None
            lines = self.end.files.model_dump(exclude={"complete"})
            if any(lines.values()):
                files, _ = await sanitize_in_thread(show_changes, lines, secrets)
                fields["files"] = files.model_dump(exclude_defaults=True)
        return fields

    def dump(self) -> tuple[str, bytes]:
        """Its output goes apart, and the rest has the bytes in each head, tail and stream."""
        fields = dict(vars(self))
        streams = fields.pop("stdout"), fields.pop("stderr")
        fields["sizes"] = [(len(each.head), len(each.tail), each.size_bytes) for each in streams]
        return to_json(fields).decode(), b"".join(each.head + each.tail for each in streams)

    @classmethod
    def load(cls, text: str, output: bytes | None) -> "Outcome":
        kept = io.BytesIO(output or b"")  # Once it has been pruned, all of it counts as dropped.
        stdout, stderr = (
            Capture(kept.read(head_bytes), kept.read(tail_bytes), size_bytes)
            for head_bytes, tail_bytes, size_bytes in from_json(text)["sizes"]
        )
        return replace(_OUTCOMES.validate_json(text), stdout=stdout, stderr=stderr)

    async def result(self, job: str, offsets: Offsets, secrets: Sequence[str]) -> JobResult:
        """The one way from a job's raw output to a caller."""
        size_bytes = self.stdout.size_bytes + self.stderr.size_bytes
        if self.end is not None and self.end.cell is not None:
            size_bytes += text_size_chars(self.end.cell)
        if size_bytes <= _INLINE_BYTES and not secrets:
            return self._result(job, offsets, secrets)
        return await sanitize_in_thread(self._result, job, offsets, secrets)

    def _result(self, job: str, offsets: Offsets, secrets: Sequence[str]) -> JobResult:
        stdout, stderr = show_streams(
            self.stdout,
            self.stderr,
            stdout_offset_bytes=offsets[0],
            stderr_offset_bytes=offsets[1],
            finished=self.status != "running" and not self.left_running,
            secrets=secrets,
        )
        report = stdout.report + stderr.report
        notes = [self.note] if self.note else []
        notes += self.more_notes
        notes += [_DENIED] if self.traffic.hosts_denied else []
        effects = dict(self.traffic)
        of_cell: dict[str, Any] = {}
        if self.end is not None and self.end.cell is not None:
            of_cell, more_notes, changes = show_cell(self.end.cell, secrets)
            notes, report = notes + more_notes, report + changes
        if self.end is not None:
            notes += [_EXHAUSTED[resource] for resource in dict.fromkeys(self.end.exhausted)]
            notes += hints(self.end.exit_code, self.stdout, self.stderr)
            left = []
            for pid, command in self.end.processes_left:
                line, changes = clean_line(command, 120, secrets=secrets)
                left.append(f"{pid} {line}")
                report += changes
            more = max(0, self.end.processes_left_count - len(left))
            files, changes = show_changes(self.end.files.model_dump(exclude={"complete"}), secrets)
            report += changes
            notes += [] if self.end.files.complete else [INCOMPLETE]
            effects.update(files=files, processes_left=left, more_processes_left=more)
        return JobResult(
            job=job,
            status=self.status,
            exit_code=self.end.exit_code if self.end else None,
            duration_ms=self.duration_ms,
            stdout=stdout.text,
            stderr=stderr.text,
            next_stdout_offset=stdout.next_offset_bytes,
            next_stderr_offset=stderr.next_offset_bytes,
            stdout_gap=_gap(stdout, self.stdout),
            stderr_gap=_gap(stderr, self.stderr),
            sanitized=report.as_dict(),
            effects=Effects(**effects),
            rolled_back=self.rolled_back,
            notes=notes,
            **of_cell,
        )


_OUTCOMES = TypeAdapter(Outcome)


def gap_in(capture: Capture, start: int, end: int) -> Gap:
    dropped = min(end, capture.size_bytes - len(capture.tail)) - max(start, len(capture.head))
    return Gap(offset=start, size_bytes=end - start, dropped_bytes=max(0, dropped))


def _gap(page: Page, capture: Capture) -> Gap | None:
    """The middle that a page leaves out, or else all that follows it."""
    offset, gap = page.next_offset_bytes, page.gap
    if offset < capture.size_bytes and (gap is None or gap.size_bytes == gap.dropped_bytes):
        return gap_in(capture, offset, capture.size_bytes)
    if gap is None:
        return None
    return Gap(offset=gap.offset_bytes, size_bytes=gap.size_bytes, dropped_bytes=gap.dropped_bytes)
