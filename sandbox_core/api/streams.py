"""Jobs for programs, whose streams flow whole and unchanged. These are not tools."""

import shlex
from http import HTTPStatus
from typing import Annotated, Generic, Literal, Self

from pydantic import BaseModel, Field, model_validator

from sandbox_core.api.base import Data, MachineRequest, Name, NoNul, Result, ResultT
from sandbox_core.api.catalog import MACHINE, route
from sandbox_core.api.jobs import Effects, Exec, JobStatus, ReadJob, RunCommand, SendToJob, Signal

MAX_INPUT_BYTES = 256 * 1024
# Linux passes 2 MiB to a new program, with its variables.
MAX_COMMAND_BYTES = 1536 * 1024
MAX_TIMEOUT_S = 366 * 86400
MAX_READ_WAIT_S = 30
_MAX_ARGUMENTS = 4000

_Cells = Annotated[int, Field(ge=0, lt=2**16)]
_Offset = Annotated[int, Field(ge=0, lt=2**53, description="In bytes. Default 0.")]
_Id = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
Reader = Annotated[
    _Id | None,
    Field(description="Any id for yourself. The job then waits for you, so that you miss nothing."),
]
TerminalSize = tuple[_Cells, _Cells]
"""Rows and columns."""
Unread = Literal["drop", "wait", "hang_up"]


class JobEnding(BaseModel):
    status: JobStatus
    exit_code: int | None
    duration_ms: int
    effects: Effects
    rolled_back: bool


class JobOutput(Result):
    """Its bytes are a guest's own, and are not sanitized."""

    job: str
    stdout: Data = b""
    stderr: Data = b""
    next_stdout_offset: int
    next_stderr_offset: int
    missed_bytes: int = 0
    """Output before this that is no longer kept, of both streams together."""
    end: JobEnding | None = None
    """Set once the job has ended, and this is the last of its output."""


class StartedJob(JobOutput):
    pid: int | None


@route("POST", f"{MACHINE}/jobs", status=HTTPStatus.CREATED)
class StartJob(RunCommand[StartedJob], operation="start_job"):
    """Start a command for a program, and get its first output. Follow it with read_output until
    that has an `end`. Needs the tool exec.
    """

    command: Annotated[str, NoNul] = Field("", description="Run by `bash -c`.")
    argv: list[Annotated[str, NoNul]] = Field(
        [],
        max_length=_MAX_ARGUMENTS,
        description="Instead of command: a program and its arguments.",
    )
    timeout_s: float = Field(
        600, gt=0, le=MAX_TIMEOUT_S, description="Kill it and its children after this. Default 600."
    )
    wait_s: float = Field(
        0, ge=0, le=MAX_READ_WAIT_S, description="For its first output, or its end. Default 0."
    )
    interactive: bool = Field(False, description="Give it a terminal, which has only stdout.")
    size: TerminalSize | None = Field(None, description="The terminal's rows and columns.")
    open_stdin: bool = Field(False, description="Keep its input open for write_input.")
    reader: Reader = None
    unread: Unread = Field(
        "drop",
        description="While it has no reader. drop: it runs on, and only the start and the end of "
        "its output are kept. wait: it waits for one. hang_up: it gets SIGHUP.",
    )
    label: str = Field("", max_length=2048, description="Any text, which list_jobs gives back.")
    lasting_credentials: bool = Field(
        False,
        description="For the operator only. Its placeholders last as long as it runs: through a "
        "restart of the daemon, and through a restore or a fork that the operator makes.",
    )

    @model_validator(mode="after")
    def _has_one_command(self) -> Self:
        if bool(self.command) == bool(self.argv):
            raise ValueError("give either `command` or `argv`")
        if len(self.script().encode()) + len(self.stdin.encode()) > MAX_COMMAND_BYTES:
            raise ValueError(
                f"the command and `stdin` are over {MAX_COMMAND_BYTES} bytes; put them in files"
            )
        return self

    def script(self) -> str:
        return self.command or f"exec -- {shlex.join(self.argv)}"

    def tool_needed(self) -> str:
        return Exec.operation


class ListedJob(BaseModel):
    job: str
    command: str
    # These are the guest's word, and are not sanitized.
    pid: int
    label: str
    stdout_bytes: int
    stderr_bytes: int


class JobList(Result):
    jobs: list[ListedJob]


@route("GET", f"{MACHINE}/jobs")
class ListJobs(MachineRequest[JobList], operation="list_jobs"):
    """The jobs that are running. Needs the tool read_job."""

    audited = False

    def tool_needed(self) -> str:
        return ReadJob.operation


class _Step(MachineRequest[ResultT], Generic[ResultT]):
    """Safe to repeat. The job's own records are in the audit log."""

    audited = False

    job: Name = Field(description="From start_job or exec.")

    def tool_needed(self) -> str:
        return ReadJob.operation


@route("GET", f"{MACHINE}/jobs/{{job}}/output")
class ReadOutput(_Step[JobOutput], operation="read_output"):
    """Wait for any job's exact output from these offsets on. A suspended job stays so. Needs the
    tool read_job.
    """

    stdout_offset: _Offset = 0
    stderr_offset: _Offset = 0
    reader: Reader = None
    wait_s: float = Field(5, ge=0, le=MAX_READ_WAIT_S, description="For any output. Default 5.")


class InputWritten(Result):
    ready: bool
    """If not, the job has yet to read it: repeat the request before sending more."""
    open: bool


@route("POST", f"{MACHINE}/jobs/{{job}}/input", takes_bytes=True)
class WriteInput(_Step[InputWritten], operation="write_input"):
    """Send the body, of up to 256 KiB, to a job's input. Needs the tool send_to_job."""

    data: Annotated[Data, Field(max_length=MAX_INPUT_BYTES)] = b""
    writer: _Id = Field(description="Any id for yourself.")
    offset: _Offset = Field(0, description="How many bytes this writer has sent before.")
    close: bool = Field(False, description="Then end its input.")

    def tool_needed(self) -> str:
        return SendToJob.operation


@route("PATCH", f"{MACHINE}/jobs/{{job}}")
class TendJob(_Step[Result], operation="tend_job"):
    """Resize a job's terminal, or tell it that a reader is still there, or has left. A reader that
    says nothing for two minutes has left.
    """

    size: TerminalSize | None = Field(None, description="Rows and columns.")
    reader: Reader = None
    leave: bool = Field(False, description="The reader has left.")

    def tool_needed(self) -> str:
        return (SendToJob if self.size else ReadJob).operation


@route("POST", f"{MACHINE}/jobs/{{job}}/signal")
class SignalJob(MachineRequest[Result], operation="signal_job"):
    """Signal a job and its children, and return at once. Needs the tool send_to_job."""

    job: Name = Field(description="From start_job or exec.")
    signal: Signal = Field(description="INT is Ctrl-C. KILL ends it and all its children.")

    def tool_needed(self) -> str:
        return SendToJob.operation
