"""The service `process.Process`. A process is a job, and its label holds what E2B lists of it."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from secrets import token_hex
from typing import Literal

import anyio
import pybase64
from pydantic import Base64UrlBytes, Field, ValidationError

from mcp_server.http.e2b.envd import connect
from mcp_server.http.e2b.envd.connect import DeadlineError, Emit, Json, Message
from mcp_server.http.e2b.envd.exchange import E2B_USER, Exchange
from sandbox_core.api import streams
from sandbox_core.errors import invalid_argument, not_found

_BASH = "/bin/bash"
_MAX_LABEL_CHARS = 2048
_MAX_TAG_CHARS = 256
# A short command is over by then, and costs one request. A silent one's pid comes this late.
_FIRST_OUTPUT_S = 0.05
_STALLED_INPUT_S = 60


class _Config(Message):
    cmd: str = ""
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str | None = None


class _Size(Message):
    rows: int = 0
    cols: int = 0


class _Terminal(Message):
    size: _Size = _Size()


class _Start(Message):
    process: _Config = _Config()
    pty: _Terminal | None = None
    tag: str | None = Field(None, max_length=_MAX_TAG_CHARS)
    stdin: bool = True


class _Selector(Message):
    pid: int | None = None
    tag: str | None = None


class _Selection(Message):
    process: _Selector


class _Resize(_Selection):
    pty: _Terminal


class _Signal(_Selection):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM", 9, 15]


class _Bytes(Message):
    # This takes both of base64's alphabets, as protobuf's JSON does.
    stdin: Base64UrlBytes = b""
    pty: Base64UrlBytes = b""


class _Input(Message):
    input: _Bytes = _Bytes()


class _SendInput(_Selection, _Input):
    pass


class _InputEvent(Message):
    start: _Selection | None = None
    data: _Input | None = None


async def _start(exchange: Exchange, message: _Start, emit: Emit) -> None:
    config, reader = message.process, token_hex(8)
    has_cwd = config.cwd or exchange.e2b_user == E2B_USER
    started = await exchange.call(
        streams.StartJob,
        **_command(config),
        user=exchange.user,
        cwd=exchange.path(config.cwd or "") if has_cwd else None,
        env=exchange.variables | config.envs,
        timeout_s=connect.timeout_s(exchange),
        wait_s=_FIRST_OUTPUT_S,
        interactive=message.pty is not None,
        size=message.pty and (message.pty.size.rows, message.pty.size.cols),
        open_stdin=message.stdin or message.pty is not None,
        reader=reader,
        label=_label(message),
    )
    await _follow(exchange, started, reader, started.pid or 0, message, emit)


def _command(config: _Config) -> Json:
    """With no login shell: firecell applies profiles, and Debian's would discard our PATH."""
    if not config.cmd:
        raise invalid_argument("Give the program to run as `process.cmd`.")
    if config.cmd == _BASH:
        match config.args:
            case ["-l", "-c", command]:
                return {"command": command or ":"}
            case ["-i", "-l"]:
                return {"argv": [_BASH, "-i"]}
    return {"argv": [config.cmd, *config.args]}


def _label(message: _Start) -> str:
    left_out: set[str] = set()
    for field in ("envs", "args", "cwd", "cmd"):
        label = message.model_dump_json(exclude={"process": left_out}, exclude_defaults=True)
        if len(label) <= _MAX_LABEL_CHARS:
            return label
        left_out.add(field)
    return message.model_dump_json(exclude={"process"}, exclude_defaults=True)


def _as_started(job: streams.ListedJob) -> _Start:
    try:
        return _Start.model_validate_json(job.label)
    except ValidationError:  # It was not started through this service.
        return _Start(process=_Config(cmd=_BASH, args=["-c", job.command]))


async def _connect(exchange: Exchange, message: _Selection, emit: Emit) -> None:
    """As with E2B, the output starts from now."""
    job = await _find(exchange, message)
    output = streams.JobOutput(
        job=job.job, next_stdout_offset=job.stdout_bytes, next_stderr_offset=job.stderr_bytes
    )
    await _follow(exchange, output, token_hex(8), job.pid, _as_started(job), emit)


async def _follow(
    exchange: Exchange, first: streams.JobOutput, reader: str, pid: int, how: _Start, emit: Emit
) -> None:
    events: list[Json] = [{"start": {"pid": pid}}]
    async with aclosing(exchange.follow(first, reader)) as outputs:
        async for output in outputs:
            events += _events(output, "pty" if how.pty else "stdout")
            await emit(*({"event": event} for event in events or [{"keepalive": {}}]))
            events.clear()
            if output.end is not None and output.end.status == "timed_out":
                raise DeadlineError


def _events(output: streams.JobOutput, first_stream: str) -> list[Json]:
    events: list[Json] = [
        {"data": {name: pybase64.b64encode_as_string(data)}}
        for name, data in ((first_stream, output.stdout), ("stderr", output.stderr))
        if data
    ]
    if (end := output.end) is not None and end.status in ("exited", "killed"):
        has_exited = end.status == "exited"
        code = end.exit_code if has_exited else -1
        status = f"exit status {code}" if has_exited else "signal: killed"
        error = {"error": status} if code else {}
        events.append({"end": {"exitCode": code, "exited": has_exited, "status": status, **error}})
    return events


async def _list(exchange: Exchange, message: Message) -> Json:
    def described(job: streams.ListedJob) -> Json:
        how = _as_started(job).model_dump(include={"process", "tag"}, exclude_none=True)
        return {"pid": job.pid, "config": how.pop("process"), **how}

    return {"processes": [described(job) for job in (await exchange.call(streams.ListJobs)).jobs]}


async def _find(exchange: Exchange, message: _Selection) -> streams.ListedJob:
    wanted = message.process
    for job in (await exchange.call(streams.ListJobs)).jobs:
        if job.pid == wanted.pid or (wanted.tag and _as_started(job).tag == wanted.tag):
            return job
    raise not_found("No such process is running. commands.list() shows those that are.")


async def _resize(exchange: Exchange, message: _Resize) -> Json:
    job, size = await _find(exchange, message), message.pty.size
    await exchange.call(streams.TendJob, job=job.job, size=(size.rows, size.cols))
    return {}


async def _send_signal(exchange: Exchange, message: _Signal) -> Json:
    signal = "KILL" if message.signal in ("SIGNAL_SIGKILL", 9) else "TERM"
    await exchange.call(streams.SignalJob, job=(await _find(exchange, message)).job, signal=signal)
    return {}


class _Writer:
    def __init__(self, exchange: Exchange, job: streams.ListedJob) -> None:
        self._call = partial(exchange.call, streams.WriteInput, job=job.job, writer=token_hex(8))
        self._sent_bytes = 0

    async def write(self, message: _Input) -> None:
        data = message.input.stdin + message.input.pty
        for at in range(0, len(data), streams.MAX_INPUT_BYTES):
            part = data[at : at + streams.MAX_INPUT_BYTES]
            while (state := await self._call(data=part, offset=self._sent_bytes)).open:
                if state.ready:
                    break
            else:
                raise invalid_argument("The process takes no input. Start it with `stdin` on.")
            self._sent_bytes += len(part)

    async def close(self) -> None:
        await self._call(close=True)


async def _send_input(exchange: Exchange, message: _SendInput) -> Json:
    await _Writer(exchange, await _find(exchange, message)).write(message)
    return {}


async def _close_stdin(exchange: Exchange, message: _Selection) -> Json:
    await _Writer(exchange, await _find(exchange, message)).close()
    return {}


async def _stream_input(exchange: Exchange, events: AsyncIterator[_InputEvent]) -> Json:
    first = await anext(events, None)
    if first is None or first.start is None:
        raise invalid_argument("The first message must be `start`, which names the process.")
    writer = _Writer(exchange, await _find(exchange, first.start))
    async for event in events:
        if event.data is not None:
            # A client that has gone is noticed only when the next message is read.
            with anyio.move_on_after(_STALLED_INPUT_S) as stalled:
                await writer.write(event.data)
            if stalled.cancelled_caught:
                raise DeadlineError
    return {}


METHODS = {
    "Start": connect.server_stream(_Start, _start),
    "Connect": connect.server_stream(_Selection, _connect),
    "List": connect.unary(Message, _list),
    "Update": connect.unary(_Resize, _resize),
    "SendSignal": connect.unary(_Signal, _send_signal),
    "SendInput": connect.unary(_SendInput, _send_input),
    "StreamInput": connect.client_stream(_InputEvent, _stream_input),
    "CloseStdin": connect.unary(_Selection, _close_stdin),
}
