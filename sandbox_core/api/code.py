"""Running Python and JavaScript in contexts that keep their state. A cell is a job.

A context is known by its user, its language and its name. The first cell that names one makes it.
"""

from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Annotated, Any, Generic, Literal

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError

from sandbox_core.api.base import (
    Data,
    GuestPath,
    MachineRequest,
    NoNul,
    RequestId,
    Result,
    ResultT,
    User,
    at_most_bytes,
)
from sandbox_core.api.catalog import MACHINE, route, tool
from sandbox_core.api.jobs import (
    MAX_TOOL_COMMAND_BYTES,
    MAX_WAIT_S,
    CellError,
    Credentials,
    Env,
    Exec,
    JobResult,
)
from sandbox_core.api.streams import (
    MAX_COMMAND_BYTES,
    MAX_READ_WAIT_S,
    MAX_TIMEOUT_S,
    Reader,
    StartedJob,
    StartJob,
    Unread,
)
from sandbox_core.errors import FirecellError

DEFAULT_CONTEXT = "default"
# The media type of a pandas DataFrame's values: a list for each column.
TABLE = "application/vnd.firecell.table+json"
# That of a matplotlib figure's data, in the form of E2B's `chart`.
CHART = "application/vnd.firecell.chart+json"
# As the guest agent has them.
MAX_EVENT_BYTES = 8 * 1024 * 1024
MAX_CONTEXTS = 16

_CONTEXT = f"{MACHINE}/contexts/{{language}}/{{context}}"
_SPELLINGS = {"py": "python", "python3": "python", "js": "javascript", "node": "javascript"}


def _in_any_spelling(language: object) -> object:
    return (
        _SPELLINGS.get(language.lower(), language.lower())
        if isinstance(language, str)
        else language
    )


Language = Annotated[Literal["python", "javascript"], BeforeValidator(_in_any_spelling)]
_ContextName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]


class _InContext(MachineRequest[ResultT], Generic[ResultT]):
    language: Language = Field("python", description="Default: python.")
    context: _ContextName = Field(DEFAULT_CONTEXT, description="Any name, for separate state.")

    def tool_needed(self) -> str:
        return RunCode.operation


@tool("Run code", "destructive", "open_world")
@route("POST", f"{MACHINE}/code")
class RunCode(_InContext[JobResult], operation="run_code"):
    """Run a notebook cell in a machine. Variables stay between calls, and `await` works. `result`
    is the last value, and plots come as images. Image `data` has pandas and matplotlib. It is a
    job, as in exec.
    """

    code: Annotated[str, NoNul, at_most_bytes(MAX_TOOL_COMMAND_BYTES, "put it in a file")] = Field(
        min_length=1, description="Python has IPython's `!` and `%pip`."
    )
    timeout_s: float = Field(
        600, gt=0, le=86400, description="Then interrupt it. State is kept. Default 600."
    )
    wait_s: float = Field(45, ge=0, le=MAX_WAIT_S, description="Default 45.")
    credentials: Credentials = Field([], description="As in exec, for this cell.")

    def script(self) -> str:
        return self.code


@route("POST", f"{MACHINE}/cells", status=HTTPStatus.CREATED)
class StartCell(_InContext[StartedJob], operation="start_cell"):
    """Start a cell for a program, as start_job starts a command. Its stdout has one JSON object on
    each line, for each event in order. It waits for earlier cells in its context. The signal INT
    interrupts it. KILL and its timeout do too, and end its context if that fails. Needs the tool
    run_code.
    """

    code: Annotated[str, NoNul, at_most_bytes(MAX_COMMAND_BYTES, "put it in a file")]
    cwd: GuestPath | None = Field(None, description="For the context, if this cell makes it.")
    env: Env = Field({}, description="Variables for this cell alone.")
    user: User = "agent"
    timeout_s: float = Field(600, gt=0, le=MAX_TIMEOUT_S, description="Default 600.")
    wait_s: float = Field(
        0, ge=0, le=MAX_READ_WAIT_S, description="For its first output, or its end. Default 0."
    )
    credentials: Credentials = Field([], description="For this cell alone.")
    charts: bool = Field(False, description=f"Give a plot's data too, as {CHART}.")
    reader: Reader = None
    unread: Unread = Field("drop", description="As for start_job. hang_up interrupts it.")
    label: str = Field("", max_length=2048, description="As for start_job.")
    request_id: RequestId | None = None

    def script(self) -> str:
        return self.code


class CellCommand(Exec):
    """A RunCode, as the jobs of a machine take it."""

    language: Language
    context: str


class StreamedCellCommand(StartJob):
    """A StartCell, as the jobs of a machine take it."""

    language: Language
    context: str
    charts: bool = False


class StreamEvent(BaseModel):
    """What the cell or a child process has written. It may end within a character."""

    type: Literal["stdout", "stderr"]
    data: Data


class DisplayEvent(BaseModel):
    type: Literal["display"]
    data: dict[str, Any]
    """By media type, as in Jupyter, so pictures are base64."""
    is_result: bool
    """Whether it is the cell's last value."""


class EndEvent(BaseModel):
    """The last one, unless the job is lost."""

    type: Literal["end"]
    execution_count: int | None
    error: CellError | None
    context_lost: bool
    """Whether the context's process has ended with this cell, and its state with it."""
    context_was_lost: bool
    """Whether that had happened since the cell before, so that this one began with no state."""


CellEvent = StreamEvent | DisplayEvent | EndEvent
_EVENTS = TypeAdapter[CellEvent](Annotated[CellEvent, Field(discriminator="type")])


class CellEvents:
    """Takes a StartCell's stdout in pieces. Its events are a guest's own, and are not sanitized."""

    def __init__(self, screen: Callable[[bytes], bytes] = bytes) -> None:
        """`screen` sees each line before it is parsed, and may put another in its place."""
        self._screen = screen
        self._line = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[CellEvent, int]]:
        """Each event that is now whole, with its size in bytes. Raises FirecellError."""
        *ends, rest = data.split(b"\n")
        for end in ends:
            line, self._line = bytes(self._line + end), bytearray()
            try:
                yield _EVENTS.validate_json(self._screen(line)), len(line)
            except ValidationError:
                raise _garbled() from None
        self._line += rest
        if len(self._line) > MAX_EVENT_BYTES:
            raise _garbled()


def _garbled() -> FirecellError:
    return FirecellError(
        "machine_failed", "The cell's events make no sense. Restart its context, and run it again."
    )


class ContextInfo(BaseModel):
    """The guest's word. `cwd` is where it starts, and is not sanitized."""

    context: _ContextName
    language: Language
    user: User
    cwd: GuestPath


class ContextList(Result):
    contexts: list[ContextInfo] = Field(max_length=MAX_CONTEXTS)
    """The oldest first."""


@route("GET", f"{MACHINE}/contexts")
class ListContexts(MachineRequest[ContextList], operation="list_contexts"):
    """The contexts that have been created, or have run a cell. Needs the tool run_code."""

    audited = False

    def tool_needed(self) -> str:
        return RunCode.operation


@route("PUT", _CONTEXT)
class CreateContext(_InContext[ContextList], operation="create_context"):
    """Make a context unless it exists, and list it alone. Needs the tool run_code."""

    user: User = "agent"
    cwd: GuestPath | None = Field(None, description="Default: the user's home.")


@route("POST", f"{_CONTEXT}/restart")
class RestartContext(_InContext[Result], operation="restart_context"):
    """End a context's processes and cells, and so empty it. Needs the tool run_code."""

    user: User = "agent"


@route("DELETE", _CONTEXT)
class RemoveContext(_InContext[Result], operation="remove_context"):
    """End a context's processes and cells, and forget it. Needs the tool run_code."""

    user: User = "agent"
