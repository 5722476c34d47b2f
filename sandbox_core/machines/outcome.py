"""What is known of a job, as it is stored and as it is shown."""

from dataclasses import dataclass

from anyio import to_thread
from pydantic import BaseModel

from policies.output import Capture, clean_line, show_streams
from sandbox_core.api.jobs import Effects, JobResult, JobStatus
from sandbox_core.guest.client import JobEnd, JobReport

_NOTHING = Capture(b"", b"", 0)
# Up to this size, cleaning is too quick to be worth a thread.
_INLINE_BYTES = 512

_EXHAUSTED = {
    "memory": "The machine ran out of memory, and the kernel killed a process. Use less, or "
    "create a machine with more memory_mib.",
    "processes": "The command reached the limit on processes, as a fork bomb does, and was killed.",
    "disk": "The machine's disk is full. Delete files, or create a machine with more disk_gib.",
}


class _Stored(BaseModel):
    """Stored, so fields can only be added."""

    status: JobStatus
    end: JobEnd | None
    duration_ms: int
    note: str | None
    # For stdout and then stderr: the bytes in its head, in its tail, and in all.
    sizes: list[tuple[int, int, int]]


@dataclass(frozen=True)
class Outcome:
    status: JobStatus
    end: JobEnd | None = None
    duration_ms: int = 0
    stdout: Capture = _NOTHING
    stderr: Capture = _NOTHING
    note: str | None = None

    @classmethod
    def of(cls, report: JobReport) -> "Outcome":
        status: JobStatus = report.end.status if report.end else "running"
        return cls(status, report.end, report.duration_ms, report.stdout, report.stderr)

    def dump(self) -> tuple[str, bytes]:
        streams = (self.stdout, self.stderr)
        stored = _Stored(
            status=self.status,
            end=self.end,
            duration_ms=self.duration_ms,
            note=self.note,
            sizes=[(len(each.head), len(each.tail), each.size_bytes) for each in streams],
        )
        return stored.model_dump_json(), b"".join(each.head + each.tail for each in streams)

    async def result(self, job: str) -> JobResult:
        """The one way from a job's raw output to a caller."""
        if self.stdout.size_bytes + self.stderr.size_bytes <= _INLINE_BYTES:
            return self._result(job)
        return await to_thread.run_sync(self._result, job)

    def _result(self, job: str) -> JobResult:
        stdout, stderr = show_streams(
            self.stdout,
            self.stderr,
            stdout_offset_bytes=None,
            stderr_offset_bytes=None,
            finished=self.status != "running",
        )
        report = stdout.report + stderr.report
        notes = [self.note] if self.note else []
        effects = Effects()
        if self.end is not None:
            notes += [_EXHAUSTED[resource] for resource in dict.fromkeys(self.end.exhausted)]
            left = []
            for pid, command in self.end.processes_left:
                line, changes = clean_line(command, 120)
                left.append(f"{pid} {line}")
                report += changes
            more = max(0, self.end.processes_left_count - len(left))
            effects = Effects(processes_left=left, more_processes_left=more)
        return JobResult(
            job=job,
            status=self.status,
            exit_code=self.end.exit_code if self.end else None,
            duration_ms=self.duration_ms,
            stdout=stdout.text,
            stderr=stderr.text,
            sanitized=report.as_dict(),
            effects=effects,
            notes=notes,
        )
