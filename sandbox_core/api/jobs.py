"""Running commands."""

import re
from typing import Annotated, Any, Generic, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from sandbox_core.api.base import (
    Data,
    GuestPath,
    MachineRequest,
    Name,
    NoNul,
    RequestId,
    Result,
    ResultT,
    User,
    at_most_bytes,
)
from sandbox_core.api.catalog import MACHINE, route, tool

JobStatus = Literal["exited", "running", "timed_out", "killed", "lost", "not_started"]
Signal = Literal["INT", "TERM", "KILL", "HUP", "QUIT", "USR1", "USR2"]
Rollback = Literal["never", "on_failure", "always"]

# The agent holds this much for a job that has yet to read it.
MAX_STDIN_BYTES = 1024 * 1024
# Linux passes at most 128 KiB in one argument or variable.
MAX_TOOL_COMMAND_BYTES = 100_000
_MAX_ENV_BYTES = 50_000
MAX_WAIT_S = 3600
_MAX_CREDENTIALS = 8


def _check_env(env: dict[str, str]) -> dict[str, str]:
    if not all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) for name in env):
        raise ValueError(
            "a name must be letters, digits and underscores, and not start with a digit"
        )
    if sum(len(name) + len(value.encode()) + 2 for name, value in env.items()) > _MAX_ENV_BYTES:
        raise ValueError(f"it is over {_MAX_ENV_BYTES} bytes; put large values in a file")
    return env


Env = Annotated[dict[str, Annotated[str, NoNul]], AfterValidator(_check_env)]
Credentials = Annotated[list[Name], Field(max_length=_MAX_CREDENTIALS)]
_Stdin = Annotated[str, at_most_bytes(MAX_STDIN_BYTES, "use write_file")]
_JobName = Annotated[Name, Field(description="From exec's result.")]


class FileChanges(BaseModel):
    """A line is a path, or a directory with a count. Each `more_` is the sum of those counts."""

    added: list[str] = []
    modified: list[str] = []
    deleted: list[str] = []
    more_added: int = 0
    more_modified: int = 0
    more_deleted: int = 0


class Denial(BaseModel):
    host: str
    rule: str
    remedy: str


class Traffic(BaseModel):
    """Stored, so fields can only be added. Each `more_` counts the hosts that are not listed."""

    model_config = ConfigDict(frozen=True)

    hosts_reached: list[str] = []
    hosts_denied: list[str] = []
    # Allowed, yet they could not be used. Each with the cause.
    hosts_failed: list[str] = []
    denials: list[Denial] = []
    more_hosts_reached: int = 0
    more_hosts_denied: int = 0
    more_hosts_failed: int = 0
    credentials_used: list[str] = []


NO_TRAFFIC = Traffic()


class Effects(Traffic):
    files: FileChanges = FileChanges()
    processes_left: list[str] = []
    more_processes_left: int = 0


class Gap(BaseModel):
    """Output that a result leaves out. All but `dropped_bytes` of it can be read from `offset`."""

    offset: int
    size_bytes: int
    dropped_bytes: int


class CellError(BaseModel):
    name: str
    value: str
    traceback: str


class Picture(BaseModel):
    media_type: str
    data: Data


class JobResult(Result):
    untrusted = ("stdout", "stderr", "result", "error", "effects")

    job: str
    status: JobStatus
    exit_code: int | None
    duration_ms: int
    stdout: str
    stderr: str
    next_stdout_offset: int
    next_stderr_offset: int
    stdout_gap: Gap | None = None
    stderr_gap: Gap | None = None
    sanitized: dict[str, int]
    effects: Effects
    rolled_back: bool
    # The rest is for a cell that has ended.
    execution_count: int | None = None
    result: str | None = None
    """Its last value, as text."""
    error: CellError | None = None
    images: list[Picture] = []
    context_lost: bool = False
    """Whether the state from earlier cells is gone."""


class RunCommand(MachineRequest[ResultT], Generic[ResultT]):
    """What every request has that starts a job."""

    command: Annotated[
        str, NoNul, at_most_bytes(MAX_TOOL_COMMAND_BYTES, "put it in a file and run that")
    ] = Field(min_length=1, description="Run by `bash -c`. May have many lines.")
    cwd: GuestPath | None = Field(None, description="Default: the user's home, or the shell's.")
    env: Env = Field({}, description="Variables to add.")
    stdin: _Stdin = Field(
        "", description="Input for it. Default: none, so it cannot hang on a read."
    )
    user: User = Field(
        "agent", description="Default: agent. There is no sudo; name root or any account here."
    )
    shell: str | None = Field(
        None,
        min_length=1,
        max_length=64,
        description="Any name. Commands in one shell share a directory and exported variables.",
    )
    interactive: bool = Field(
        False, description="Give it a terminal for send_to_job, and return when it waits for input."
    )
    timeout_s: float = Field(
        600, gt=0, le=86400, description="Kill it and all its children after this. Default 600."
    )
    wait_s: float = Field(
        45, ge=0, le=MAX_WAIT_S, description="Default 45. Clients may give up after 60."
    )
    credentials: Credentials = Field(
        [],
        description="Names from list_machines. Each sets its variables to a placeholder that works "
        "as the secret toward its hosts until this command ends. git needs no set-up.",
    )
    rollback: Rollback = Field(
        "never",
        description="on_failure: undo all that it did if it fails or times out. always: a dry run. "
        "You still get its output and effects. Needs no other job to be running.",
    )
    request_id: RequestId | None = None

    def script(self) -> str:
        return self.command


AnyCommand = RunCommand[Any]


@tool("Run a command", "destructive", "open_world")
@route("POST", f"{MACHINE}/exec")
class Exec(RunCommand[JobResult], operation="exec"):
    """Run a bash command in a machine. A command that fails is a normal result: check `status`
    and `exit_code`. `effects` lists the files that changed and the hosts reached or denied.
    One that outlasts `wait_s` returns `running` and goes on: follow it with
    read_job. Long output is cut to its head and tail, and read_job pages through the gap. Start a
    server with `&`: it stays under this `job`.
    """


@tool("Read a job", "read_only", "idempotent")
@route("GET", f"{MACHINE}/jobs/{{job}}")
class ReadJob(MachineRequest[JobResult], operation="read_job"):
    """Wait for a job to end, and get its result. Without offsets, you get the head and tail of its
    output. With them, one page from there: pass the last `next_stdout_offset` for what is new, or
    a gap's `offset` for what was left out. Also gives the output of what a job left running.
    """

    job: _JobName
    wait_s: float = Field(45, ge=0, le=MAX_WAIT_S, description="Default 45; 0 looks at once.")
    stdout_offset: int | None = Field(None, ge=0, lt=2**53, description="In bytes.")
    stderr_offset: int | None = Field(None, ge=0, lt=2**53, description="In bytes.")


@tool("Send to a job", "destructive", "open_world")
@route("POST", f"{MACHINE}/jobs/{{job}}")
class SendToJob(MachineRequest[JobResult], operation="send_to_job"):
    """Type into an interactive job and get what it prints in reply, or signal any job. A signal
    also reaches what a finished job left running.
    """

    job: _JobName
    stdin: _Stdin = Field("", description="End a line with a newline.")
    close_stdin: bool = Field(False, description="Then end its input, as Ctrl-D does.")
    signal: Signal | None = Field(
        None, description="INT is Ctrl-C. KILL ends it and all its children."
    )

    @field_validator("signal", mode="before")
    @classmethod
    def _in_any_spelling(cls, signal: object) -> object:
        return signal.upper().removeprefix("SIG") if isinstance(signal, str) else signal

    @model_validator(mode="after")
    def _sends_something(self) -> Self:
        if not (self.stdin or self.close_stdin or self.signal):
            raise ValueError("give `stdin`, `close_stdin` or `signal`, or use read_job")
        return self
