"""A command in a machine, with its streams joined to the caller's."""

import os
import secrets
import select
import termios
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import anyio
from anyio import to_thread

from mcp_server.cli.operator import Operator, tell_notes
from policies.shield import Shield
from sandbox_core.api.jobs import JobResult, ReadJob, Signal
from sandbox_core.api.streams import (
    MAX_INPUT_BYTES,
    JobOutput,
    ReadOutput,
    SignalJob,
    StartJob,
    TendJob,
    TerminalSize,
    WriteInput,
)
from sandbox_core.concurrency.tasks import all_of, first_of
from sandbox_core.errors import FirecellError, HostFaultError, not_found
from sandbox_core.guest.agent.protocol import ATTACHMENT_LEASE_S

Source = Callable[[], Awaitable[bytes]]
"""Gives at most `MAX_INPUT_BYTES`, and nothing at the end."""
Sink = Callable[[bytes], Awaitable[None]]
OnGap = Callable[[int], Awaitable[None]]
"""Takes the number of bytes that were dropped for want of a reader."""

# The most that a job may have. A person who tires of waiting presses Ctrl-C.
_TIMEOUT_S = 86400
_KILL_WAIT_S = 10
# They are shared with other processes, so they stay blocking.
STDIN, STDOUT, STDERR = 0, 1, 2
# As with ssh, for a command that has no exit code of its own.
NO_EXIT_CODE = 255
INTERRUPTS_TO_KILL = 3
MAX_TYPED_AHEAD = 4096
# What the shield lets through, whatever the person's own terminal is.
TERMINAL_ENV = {"TERM": "xterm-256color", "PAGER": "less", "DEBIAN_FRONTEND": ""}


async def no_input() -> bytes:
    return b""


def next_read(request: ReadOutput, output: JobOutput) -> ReadOutput:
    stdout, stderr = output.next_stdout_offset, output.next_stderr_offset
    return request.model_copy(update={"stdout_offset": stdout, "stderr_offset": stderr})


async def _refuse_gap(_: int) -> None:
    raise not_found(
        "Some of the command's output is gone: it was left unread for too long. Run it again."
    )


class AttachedJob:
    def __init__(
        self, operator: Operator, machine: str, job: str, reader: str | None = None
    ) -> None:
        self.name = job
        self._ask = operator.ask
        self._id = reader or secrets.token_hex(8)
        self._job: dict[str, Any] = {"machine": machine, "job": job}

    @classmethod
    async def start(cls, operator: Operator, arguments: Mapping[str, Any]) -> "AttachedJob":
        """`arguments` are those of `StartJob`. Then call `run` or `follow`."""
        reader = secrets.token_hex(8)
        defaults = {"open_stdin": True, "unread": "hang_up", "timeout_s": _TIMEOUT_S}
        request = StartJob.parse({**defaults, **arguments, "reader": reader})
        started = await operator.ask(request)
        if started.end is None:  # Otherwise its result has the same notes again.
            tell_notes(started)
        return cls(operator, request.machine, started.job, reader)

    def through(self, operator: Operator) -> "AttachedJob":
        """The same reader, with another way to the daemon."""
        return AttachedJob(operator, self._job["machine"], self.name, self._id)

    async def run(self, stdin: Source, stdout: Sink, stderr: Sink) -> JobResult:
        """Until the command ends. If this fails or is cancelled, it is killed."""
        try:
            await self.follow(stdin, stdout, stderr)
        except HostFaultError:
            raise  # A call would start a daemon that has just been stopped. The lease ends the job.
        except BaseException as error:
            if isinstance(error, FirecellError) and error.code != "limit_reached":
                # The job's own result tells best what has become of it.
                result = await self._ask(ReadJob(**self._job, wait_s=1))
                if result.status not in ("running", "exited"):
                    return result
            with anyio.move_on_after(_KILL_WAIT_S, shield=True):
                await self.signal("KILL")
            raise
        return await self._ask(ReadJob(**self._job))

    async def follow(
        self, stdin: Source | None, stdout: Sink, stderr: Sink, on_gap: OnGap = _refuse_gap
    ) -> None:
        """From the start of its output to the end. If this fails or is cancelled, it goes on."""
        feeding = [partial(self.write, stdin)] if stdin else []
        await first_of(
            partial(all_of, *feeding, self._keep_lease), partial(self._read, stdout, stderr, on_gap)
        )

    async def leave(self) -> None:
        """So that the command does not wait for this reader."""
        with suppress(FirecellError):
            await self._ask(TendJob(**self._job, reader=self._id, leave=True))

    async def signal(self, name: Signal) -> None:
        with suppress(FirecellError):  # Its reader meets the same fault, and reports it.
            await self._ask(SignalJob(**self._job, signal=name))

    async def resize(self, size: TerminalSize | None) -> None:
        with suppress(FirecellError):
            await self._ask(TendJob(**self._job, size=size, reader=self._id))

    async def _read(self, stdout: Sink, stderr: Sink, on_gap: OnGap) -> None:
        request = ReadOutput(**self._job, reader=self._id)
        while True:
            output = await self._ask(request)
            if output.missed_bytes:
                await on_gap(output.missed_bytes)
            for sink, data in ((stdout, output.stdout), (stderr, output.stderr)):
                if data:
                    await sink(data)
            if output.end is not None:
                return
            request = next_read(request, output)

    async def write(self, stdin: Source) -> None:
        """All of it, and then the end of input. Call it once."""
        offset = 0
        while True:
            data = await stdin()
            request = WriteInput(
                **self._job, writer=self._id, offset=offset, data=data, close=not data
            )
            while not (state := await self._ask(request)).ready:
                pass
            if not state.open:
                return
            offset += len(data)

    async def _keep_lease(self) -> None:
        """For while nothing is read, as when the output goes to a pager."""
        while True:
            await anyio.sleep(ATTACHMENT_LEASE_S / 4)
            await self.resize(None)


async def read_stdin() -> bytes:
    with suppress(PermissionError):  # A file, which cannot be waited for, and need not be.
        await anyio.wait_readable(STDIN)
    try:
        return os.read(STDIN, MAX_INPUT_BYTES)
    except OSError:  # Its terminal has gone.
        return b""


def terminal_size() -> TerminalSize:
    size = os.get_terminal_size(STDOUT)
    return size.lines, size.columns


@contextmanager
def restoring_terminal() -> Iterator[None]:
    before = termios.tcgetattr(STDIN)
    try:
        yield
    finally:
        with suppress(termios.error):  # It has gone.
            # Unread input goes too: it may be the terminal's answer to the machine.
            termios.tcsetattr(STDIN, termios.TCSAFLUSH, before)


def exit_code_of(result: JobResult) -> int:
    code = result.exit_code
    # The system keeps only the low byte, which would make a success of 256.
    if code is None or not 0 <= code <= 255 or (code == 0 and result.status != "exited"):
        return NO_EXIT_CODE
    return code


class Outlet:
    """A pipe or a file gets every byte, and a terminal only what is safe for it."""

    def __init__(
        self, descriptor: int, *, full_screen: bool = False, may_break: bool = False
    ) -> None:
        """If it `may_break`, what its reader does not stay for is dropped."""
        self._may_break = may_break
        self._descriptor = descriptor
        self.shield = Shield(full_screen=full_screen) if os.isatty(descriptor) else None
        self.is_in_a_line = False

    async def write(self, data: bytes) -> None:
        self.is_in_a_line = not data.endswith(b"\n")
        await self.write_as_it_is(self.shield.feed(data) if self.shield else data)

    async def write_as_it_is(self, data: bytes) -> None:
        """For firecell's own text, and for what has passed the shield."""
        await to_thread.run_sync(self._write_all, data, abandon_on_cancel=True)

    def close(self, last: bytes = b"") -> None:
        if self.shield is not None:
            with suppress(OSError):
                self._write_all(self.shield.finish() + last)

    def _write_all(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BrokenPipeError:
                if not self._may_break:
                    raise
                return
            except BlockingIOError:  # Whoever shares it has made it non-blocking.
                select.select([], [self._descriptor], [])
