"""The agent's operations as typed calls. No answer is used before it has been validated."""

import json
import secrets
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, TypeVar

from anyio.abc import ByteStream
from pydantic import BaseModel, Field, ValidationError, model_validator

from policies.output import Capture
from sandbox_core.concurrency.clock import real_seconds
from sandbox_core.guest.agent import protocol
from sandbox_core.guest.agent.codec import Fields, Frame, ProtocolError
from sandbox_core.guest.channel import Channel

# How long an agent may take, beyond any wait that it was asked to make.
ANSWER_TIMEOUT_S = 15
_CATCH_UP_TIMEOUT_S = 60
_SEED_BYTES = 64
_MAX_CLOCK_ERROR_S = 0.5

Count = Annotated[int, Field(ge=0, lt=2**53)]
_Text = Annotated[str, Field(max_length=8192)]
_Path = Annotated[str, Field(pattern="^/", max_length=4 * 4096)]
_Kept = tuple[
    Annotated[int, Field(ge=0, le=protocol.KEPT_HEAD_BYTES)],
    Annotated[int, Field(ge=0, le=protocol.KEPT_TAIL_BYTES)],
    Count,
]
_Model = TypeVar("_Model", bound=BaseModel)
_Lines = Annotated[list[tuple[_Path, Count]], Field(max_length=protocol.MAX_EFFECT_LINES)]
_Signature = Annotated[int, Field(ge=-(2**63), lt=2**63)] | None


class FileSummary(BaseModel):
    """Lines as `agent.summary.summarize` makes them."""

    added: _Lines = []
    modified: _Lines = []
    deleted: _Lines = []
    complete: bool = True


class ChangesPage(BaseModel):
    changes: list[tuple[_Path, _Signature, _Signature]] = Field(
        max_length=protocol.MAX_CHANGES_PER_ANSWER
    )
    complete: bool
    more: bool


class _Frozen(BaseModel):
    jobs: list[_Text] = Field(max_length=4 * protocol.MAX_RUNNING_JOBS)


class _Refreshed(BaseModel):
    # The agent of release 0.1.0 knows nothing of it.
    allow_root: bool | None = None


_CellText = Annotated[str, Field(max_length=protocol.MAX_CELL_TEXT_CHARS)]


class _Raised(BaseModel):
    name: _CellText
    value: _CellText
    traceback: _CellText


class CellEnd(BaseModel):
    # None if it never began.
    execution_count: Count | None
    result: _CellText | None
    error: _Raised | None
    picture_sizes: list[Count] = Field(max_length=protocol.MAX_PICTURES)
    pictures_left_out: Count
    context_lost: bool
    context_was_lost: bool

    @model_validator(mode="after")
    def _has_few_bytes_of_pictures(self) -> Self:
        if sum(self.picture_sizes) > protocol.MAX_PICTURE_BYTES:
            raise ValueError("too large pictures")
        return self


class JobEnd(BaseModel):
    """How a job ended, by the guest's own account. Its text is not sanitized."""

    status: Literal["exited", "timed_out", "killed"]
    exit_code: int = Field(ge=0, le=255)
    exhausted: list[Literal["memory", "processes", "processes_in_background", "disk"]] = Field(
        max_length=4
    )
    processes_left: list[tuple[Count, _Text]] = Field(max_length=protocol.MAX_LISTED_PROCESSES)
    processes_left_count: Count
    # Whether the agent goes on keeping their output. That of release 0.1.0 never does.
    left_running: bool = False
    files: FileSummary = FileSummary()
    cell: CellEnd | None = None


class _JobAnswer(BaseModel):
    end: JobEnd | None
    duration_ms: Count
    stdout: _Kept
    stderr: _Kept
    quiet: bool = False
    pid: Count | None = None


class RunningJobs(BaseModel):
    """For each, its name, pid and label, and the sizes of its stdout and stderr."""

    jobs: list[tuple[_Text, Count, _Text, Count, Count]] = Field(
        max_length=4 * protocol.MAX_RUNNING_JOBS
    )


@dataclass(frozen=True)
class OutputChunk:
    """For stdout and stderr, an offset and the bytes from there. `ended` if they are the last."""

    streams: Sequence[tuple[int, bytes]] = field(repr=False)
    ended: bool


class _OutputAnswer(BaseModel):
    # The agent of release 0.1.0 leaves out nothing, and so does not say.
    starts: tuple[Count, Count] | None = None
    stdout_bytes: Count
    ended: bool


class InputState(BaseModel):
    ready: bool
    open: bool


class _Refusal(BaseModel):
    reason: _Text
    detail: _Text


@dataclass(frozen=True)
class JobReport:
    end: JobEnd | None
    duration_ms: int
    stdout: Capture
    stderr: Capture
    quiet: bool
    pid: int | None = None


GuestSetup = Mapping[str, str]
"""The text of each file that `agent.setup` knows."""


@dataclass(frozen=True)
class Command:
    command: str
    user: str = "agent"
    cwd: str | None = None
    env: Mapping[str, str] | None = None
    stdin: bytes = b""
    interactive: bool = False
    timeout_s: float = 600
    shell: str | None = None
    setup: GuestSetup | None = None
    # Variables that no named shell may keep.
    leased: Mapping[str, str] | None = field(default=None, repr=False)
    # Those of them of which it may keep no copy either.
    secret_variables: Sequence[str] = ()
    # Whether its streams are for `read_attached` and `write_attached`.
    attached: bool = False
    # The rows and columns of an interactive job's terminal.
    size: tuple[int, int] | None = None
    open_stdin: bool = False
    reader: str | None = None
    unread: str = "drop"
    label: str = ""
    undoable: bool = False
    # For a cell, whose code is the command.
    language: str | None = None
    context: str | None = None
    charts: bool = False

    @property
    def needs_recent_agent(self) -> bool:
        """That of release 0.1.0 ignores what it does not know."""
        is_as_then = (self.unread, self.open_stdin, self.stdin) == ("hang_up", True, b"")
        is_long = len(self.command.encode()) > protocol.MAX_ARGUMENT_BYTES
        return is_long or self.user not in protocol.USER_IDS or (self.attached and not is_as_then)


class Agent:
    """Each call raises RefusedError, or one of the errors of `Channel.ask`."""

    def __init__(self, connect: Callable[[], Awaitable[ByteStream]]) -> None:
        self._connect = connect
        self._channel = Channel(connect)
        self._to_forget: list[str] = []
        self._setup: GuestSetup | None = None
        # While this is set, each request brings the time.
        self.clock_is_wrong = False
        self._epoch_s = _epoch_s()
        # Whether what a job or a write has done must be on the disk before it is reported.
        self.is_durable = False
        self.requests_under_way = 0
        self._is_recent = False

    def successor(self) -> "Agent":
        """For the same guest, on a new connection."""
        agent = Agent(self._connect)
        agent._to_forget, agent.clock_is_wrong = self._to_forget, self.clock_is_wrong
        agent._setup, agent._epoch_s, agent.is_durable = self._setup, self._epoch_s, self.is_durable
        return agent

    def notice_sleep(self) -> bool:
        """Whether the host has slept, or its clock has been set, since this was last asked."""
        if abs((epoch_s := _epoch_s()) - self._epoch_s) < _MAX_CLOCK_ERROR_S:
            return False
        self._epoch_s, self.clock_is_wrong = epoch_s, True
        return True

    async def hold_timeouts(self) -> None:
        """Until the clock is next set. On KVM a guest's own time runs on while it is paused."""
        await self._ask("hold_timeouts")

    async def ping(self, timeout_s: float = ANSWER_TIMEOUT_S) -> None:
        await self._ask("ping", answer_s=timeout_s)

    async def is_idle(self) -> bool:
        """Whether no command has a process left."""
        return (await self._ask("is_idle")).fields.get("idle") is True

    async def freeze(self, mark: str, keep_marks: Sequence[str], *, sync: bool) -> list[str]:
        """Stop every process until `refresh`, mark the journal, and return the jobs' names."""
        answer = await self._ask(
            "freeze", answer_s=_CATCH_UP_TIMEOUT_S, mark=mark, keep_marks=keep_marks, sync=sync
        )
        return validate(_Frozen, answer.fields).jobs

    async def refresh(
        self,
        hostname: str | None,
        *,
        drop_connections: bool = False,
        allow_root: bool | None = None,
    ) -> bool | None:
        """Set the clock and reseed the kernel. With a hostname, the guest becomes a new machine.

        Returns whether setuid programs then work, or None if this agent cannot switch them.
        """
        identity = hostname and {
            "hostname": hostname,
            "machine_id": secrets.token_hex(16),
            "boot_id": str(uuid.uuid4()),
        }
        self.clock_is_wrong = True
        seed = secrets.token_bytes(_SEED_BYTES)
        fields: Fields = {"identity": identity, "drop_connections": drop_connections}
        answer = await self._ask("refresh", seed, allow_root=allow_root, **fields)
        return validate(_Refreshed, answer.fields).allow_root

    async def changes(self, mark: str, skip: int) -> ChangesPage:
        answer = await self._ask("changes", answer_s=_CATCH_UP_TIMEOUT_S, mark=mark, skip=skip)
        return validate(ChangesPage, {**answer.fields, "changes": _loaded(answer.payload)})

    async def start(self, job: str, command: Command, wait_s: float) -> JobReport:
        """Start the job unless it exists, then as `wait`."""
        if command.needs_recent_agent and not self._is_recent:
            await self.list_jobs()
        forget, self._to_forget = self._to_forget, []
        script = command.command.encode()
        long_command = script if len(script) > protocol.MAX_ARGUMENT_BYTES else b""
        answer = await self._ask(
            # An agent that knows no cells must not take the code for a command.
            "start" if command.language is None else "start_cell",
            long_command + command.stdin,
            job=job,
            command="" if long_command else command.command,
            command_bytes=len(long_command),
            open_stdin=command.open_stdin,
            reader=command.reader,
            unread=command.unread,
            label=command.label,
            language=command.language,
            context=command.context,
            charts=command.charts,
            undoable=command.undoable,
            user=command.user,
            cwd=command.cwd,
            env=command.env or {},
            lent=command.leased or {},
            secret_variables=list(command.secret_variables),
            shell=command.shell,
            interactive=command.interactive,
            attached=command.attached,
            size=command.size,
            durable=self.is_durable,
            timeout_s=command.timeout_s,
            wait_s=wait_s,
            forget=forget,
            setup=None if command.setup == self._setup else command.setup,
        )
        self._setup = command.setup
        return _report(answer)

    async def wait(
        self, job: str, wait_s: float, quiet_after_bytes: int | None = None
    ) -> JobReport:
        """The report has output only if the job has ended."""
        answer = await self._ask(
            "wait", job=job, wait_s=wait_s, quiet_after_bytes=quiet_after_bytes
        )
        return _report(answer)

    async def wait_for_leftovers(
        self, job: str, wait_s: float, seen_bytes: int | None = None
    ) -> JobReport:
        """Only after an end with `left_running`. The report has output only if they have ended."""
        answer = await self._ask(
            "wait_for_leftovers", job=job, wait_s=wait_s, seen_bytes=seen_bytes
        )
        return _report(answer)

    async def read(self, job: str) -> JobReport:
        return _report(await self._ask("read", job=job))

    async def signal(self, job: str, signal: str, once: str | None = None) -> None:
        await self._ask("signal", job=job, signal=signal, once=once)

    async def write_stdin(self, job: str, data: bytes, close: bool, once: str) -> None:
        await self._ask("write_stdin", data, job=job, close=close, once=once)

    async def list_jobs(self) -> RunningJobs:
        jobs = _loaded((await self._ask("list_jobs")).payload)
        self._is_recent = True
        return validate(RunningJobs, {"jobs": jobs})

    async def read_attached(
        self, job: str, offsets: tuple[int, int], reader: str | None, wait_s: float
    ) -> OutputChunk:
        # An older agent would take any read for its one reader's, and drop what that has not had.
        if reader is None and not self._is_recent:
            await self.list_jobs()
        answer = await self._ask(
            "read_attached", job=job, offsets=offsets, reader=reader, wait_s=wait_s
        )
        said, data = validate(_OutputAnswer, answer.fields), answer.payload
        starts = said.starts or offsets
        if starts[0] < offsets[0] or starts[1] < offsets[1]:
            raise ProtocolError("output from before its offset")
        streams = [(starts[0], data[: said.stdout_bytes]), (starts[1], data[said.stdout_bytes :])]
        return OutputChunk(streams, said.ended)

    async def write_attached(
        self, job: str, writer: str, offset: int, data: bytes, close: bool, wait_s: float
    ) -> InputState:
        answer = await self._ask(
            "write_attached",
            data,
            job=job,
            writer=writer,
            offset=offset,
            close=close,
            wait_s=wait_s,
        )
        return validate(InputState, answer.fields)

    async def tend_attached(
        self, job: str, size: tuple[int, int] | None, reader: str | None, leave: bool
    ) -> None:
        await self._ask("tend_attached", job=job, size=size, reader=reader, leave=leave)

    async def read_picture(self, job: str, index: int, size_bytes: int) -> bytes:
        data = b""
        for offset in range(0, size_bytes, protocol.PICTURE_CHUNK_BYTES):
            data += (await self._ask("read_picture", job=job, index=index, offset=offset)).payload
        if len(data) != size_bytes:
            raise ProtocolError("a picture of another size than it was said to have")
        return data

    async def list_contexts(self) -> object:
        """The answer is the caller's to validate, as is the next one's."""
        return (await self._ask("list_contexts")).fields.get("contexts")

    async def create_context(self, user: str, language: str, name: str, cwd: str | None) -> object:
        answer = await self._ask(
            "create_context", user=user, language=language, context=name, cwd=cwd
        )
        return answer.fields

    async def end_context(
        self, user: str, language: str, name: str, remove: bool, once: str
    ) -> None:
        await self._ask(
            "end_context", user=user, language=language, context=name, remove=remove, once=once
        )

    async def connect(self, port: int, token: bytes, *, localhost: bool) -> None:
        """Have it join a server to the gateway. With `localhost`, also one that listens there."""
        await self._ask("connect", token, port=port, localhost=localhost)

    async def files(self, fields: Fields, payload: bytes, timeout_s: float) -> Frame:
        """The answer is the caller's to validate."""
        fields = {**fields, "timeout_s": real_seconds(timeout_s), "durable": self.is_durable}
        return await self._ask("files", payload, answer_s=timeout_s + ANSWER_TIMEOUT_S, **fields)

    def forget(self, job: str) -> None:
        """Let the agent drop an ended job. Word goes with the next start, which saves a trip."""
        self._to_forget.append(job)

    async def aclose(self) -> None:
        await self._channel.aclose()

    async def _ask(
        self, op: str, payload: bytes = b"", /, *, answer_s: float = ANSWER_TIMEOUT_S, **fields: Any
    ) -> Frame:
        """The agent has `answer_s` to answer, beyond any `wait_s` among the fields."""
        self.notice_sleep()
        sets_clock = self.clock_is_wrong
        fields["op"] = op
        if "wait_s" in fields:
            answer_s += fields["wait_s"]
            fields["wait_s"] = real_seconds(fields["wait_s"])

        def attempt() -> Fields:
            return {**fields, "time_ns": time.time_ns()} if sets_clock else fields

        self.requests_under_way += 1
        try:
            answer = await self._channel.ask(attempt, payload, timeout_s=answer_s)
        finally:
            self.requests_under_way -= 1
        self.clock_is_wrong &= not sets_clock
        if "refused" in answer.fields:
            refusal = validate(_Refusal, answer.fields["refused"])
            if refusal.reason == "fault" and f"has no attribute '{op}'" in refusal.detail:
                raise protocol.RefusedError("old_agent")
            raise protocol.RefusedError(refusal.reason, refusal.detail)
        if not isinstance(answer.fields.get("ok"), dict):
            raise ProtocolError("an answer that is neither yes nor no")
        return Frame(answer.fields["ok"], answer.payload)


def _loaded(payload: bytes) -> object:
    try:
        return json.loads(payload)
    except (ValueError, RecursionError):
        return None


def _epoch_s() -> float:
    """When the monotonic clock began. Like a guest's, it stands still while the host sleeps."""
    return time.time() - time.monotonic()


def new_once() -> str:
    """Make it before the first attempt, and use it for each repeat."""
    return secrets.token_hex(8)


def validate(model: type[_Model], fields: object) -> _Model:
    try:
        return model.model_validate(fields)
    except ValidationError:
        raise ProtocolError("an answer of the wrong shape") from None


def _report(answer: Frame) -> JobReport:
    fields = validate(_JobAnswer, answer.fields)
    captures = []
    start = 0
    for head_bytes, tail_bytes, size_bytes in (fields.stdout, fields.stderr):
        middle, end = start + head_bytes, start + head_bytes + tail_bytes
        if end - start > size_bytes or end > len(answer.payload):
            raise ProtocolError("output whose sizes do not add up")
        head, tail = answer.payload[start:middle], answer.payload[middle:end]
        captures.append(Capture(head, tail, size_bytes))
        start = end
    return JobReport(
        fields.end, fields.duration_ms, captures[0], captures[1], fields.quiet, fields.pid
    )
