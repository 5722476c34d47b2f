"""The agent's operations as typed calls. No answer is used before it has been validated."""

import secrets
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, TypeVar

from anyio.abc import ByteStream
from pydantic import BaseModel, Field, ValidationError

from policies.output import Capture
from sandbox_core.deadlines import scaled
from sandbox_core.guest.agent import protocol
from sandbox_core.guest.agent.codec import Fields, Frame, ProtocolError
from sandbox_core.guest.channel import Channel

# How long an agent may take, beyond any wait that it was asked to make.
ANSWER_TIMEOUT_S = 15
_SYNC_TIMEOUT_S = 60
_SEED_BYTES = 64

Count = Annotated[int, Field(ge=0, lt=2**53)]
_Text = Annotated[str, Field(max_length=8192)]
_Kept = tuple[
    Annotated[int, Field(ge=0, le=protocol.KEPT_HEAD_BYTES)],
    Annotated[int, Field(ge=0, le=protocol.KEPT_TAIL_BYTES)],
    Count,
]
_Model = TypeVar("_Model", bound=BaseModel)


class JobEnd(BaseModel):
    """How a job ended, by the guest's own account. Its text is not sanitized."""

    status: Literal["exited", "timed_out", "killed"]
    exit_code: int = Field(ge=0, le=255)
    exhausted: list[Literal["memory", "processes", "processes_in_background", "disk"]] = Field(
        max_length=4
    )
    processes_left: list[tuple[Count, _Text]] = Field(max_length=protocol.MAX_LISTED_PROCESSES)
    processes_left_count: Count


class _JobAnswer(BaseModel):
    end: JobEnd | None
    duration_ms: Count
    stdout: _Kept
    stderr: _Kept
    quiet: bool = False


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


class Agent:
    """Each call raises RefusedError, or one of the errors of `Channel.ask`."""

    def __init__(self, connect: Callable[[], Awaitable[ByteStream]]) -> None:
        self._channel = Channel(connect)
        self._to_forget: list[str] = []

    async def ping(self, timeout_s: float = ANSWER_TIMEOUT_S) -> None:
        await self._ask({"op": "ping"}, timeout_s=timeout_s)

    async def sync(self) -> None:
        await self._ask({"op": "sync"}, timeout_s=_SYNC_TIMEOUT_S)

    async def refresh(self, hostname: str | None) -> None:
        """Set the clock and reseed the kernel. With a hostname, the guest becomes a new machine."""
        identity = hostname and {
            "hostname": hostname,
            "machine_id": secrets.token_hex(16),
            "boot_id": str(uuid.uuid4()),
        }
        answer = await self._channel.ask(
            lambda: {"op": "refresh", "identity": identity, "time_ns": time.time_ns()},
            secrets.token_bytes(_SEED_BYTES),
            timeout_s=scaled(ANSWER_TIMEOUT_S),
        )
        _accepted(answer)

    async def start(self, job: str, command: Command, wait_s: float) -> JobReport:
        """Start the job unless it exists, then as `wait`."""
        forget, self._to_forget = self._to_forget, []
        fields = {
            "op": "start",
            "job": job,
            "command": command.command,
            "user": command.user,
            "cwd": command.cwd,
            "env": command.env or {},
            "shell": command.shell,
            "interactive": command.interactive,
            "timeout_s": command.timeout_s,
            "wait_s": wait_s,
            "forget": forget,
        }
        return _report(await self._ask(fields, command.stdin, wait_s=wait_s))

    async def wait(
        self, job: str, wait_s: float, quiet_after_bytes: int | None = None
    ) -> JobReport:
        """The report has output only if the job has ended."""
        fields = {
            "op": "wait",
            "job": job,
            "wait_s": wait_s,
            "quiet_after_bytes": quiet_after_bytes,
        }
        return _report(await self._ask(fields, wait_s=wait_s))

    async def read(self, job: str) -> JobReport:
        return _report(await self._ask({"op": "read", "job": job}))

    async def signal(self, job: str, signal: str, once: str | None = None) -> None:
        await self._ask({"op": "signal", "job": job, "signal": signal, "once": once})

    async def write_stdin(self, job: str, data: bytes, close: bool, once: str) -> None:
        await self._ask({"op": "write_stdin", "job": job, "close": close, "once": once}, data)

    async def files(self, fields: Fields, payload: bytes, timeout_s: float) -> Frame:
        """The answer is the caller's to validate."""
        fields = {**fields, "op": "files", "timeout_s": scaled(timeout_s)}
        return await self._ask(fields, payload, wait_s=scaled(timeout_s))

    def forget(self, job: str) -> None:
        """Let the agent drop an ended job. Word goes with the next start, which saves a trip."""
        self._to_forget.append(job)

    async def aclose(self) -> None:
        await self._channel.aclose()

    async def _ask(
        self,
        fields: Fields,
        payload: bytes = b"",
        *,
        wait_s: float = 0,
        timeout_s: float = ANSWER_TIMEOUT_S,
    ) -> Frame:
        timeout_s = wait_s + scaled(timeout_s)
        return _accepted(await self._channel.ask(lambda: fields, payload, timeout_s=timeout_s))


def new_once() -> str:
    """Make it before the first attempt, and use it for each repeat."""
    return secrets.token_hex(8)


def _accepted(answer: Frame) -> Frame:
    if "refused" in answer.fields:
        refusal = validate(_Refusal, answer.fields["refused"])
        raise protocol.RefusedError(refusal.reason, refusal.detail)
    if not isinstance(answer.fields.get("ok"), dict):
        raise ProtocolError("an answer that is neither yes nor no")
    return Frame(answer.fields["ok"], answer.payload)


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
    return JobReport(fields.end, fields.duration_ms, captures[0], captures[1], fields.quiet)
