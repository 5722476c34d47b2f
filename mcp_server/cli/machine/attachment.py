"""A command in a machine, with its streams joined to the caller's."""

import os
import secrets
import select
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import anyio
from anyio import to_thread

from mcp_server.cli.operator import Operator, tell_notes
from policies.shield import Shield
from sandbox_core.api.jobs import JobResult, ReadJob
from sandbox_core.api.streams import (
    MAX_INPUT_BYTES,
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

# The most that a job may have. A person who tires of waiting presses Ctrl-C.
_TIMEOUT_S = 86400
_KILL_WAIT_S = 10
# They are shared with other processes, so they stay blocking.
STDIN, STDOUT, STDERR = 0, 1, 2


async def no_input() -> bytes:
    return b""


class AttachedJob:
    def __init__(self, operator: Operator, machine: str, job: str, reader: str) -> None:
        self._ask = operator.ask
        self._id = reader
        self._job: dict[str, Any] = {"machine": machine, "job": job}

    @classmethod
    async def start(cls, operator: Operator, arguments: Mapping[str, Any]) -> "AttachedJob":
        """`arguments` are those of `StartJob`. Then call `run`."""
        reader = secrets.token_hex(8)
        streams = {"open_stdin": True, "unread": "hang_up", "reader": reader}
        request = StartJob.parse({**arguments, **streams, "timeout_s": _TIMEOUT_S})
        started = await operator.ask(request)
        if started.end is None:  # Otherwise `run` gets the same notes again.
            tell_notes(started)
        return cls(operator, request.machine, started.job, reader)

    async def run(self, stdin: Source, stdout: Sink, stderr: Sink) -> JobResult:
        """Until the command ends. If this fails or is cancelled, it is killed."""
        feed = partial(all_of, partial(self._write, stdin), self._keep_lease)
        try:
            await first_of(feed, partial(self._read, stdout, stderr))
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

    async def signal(self, name: Literal["INT", "KILL"]) -> None:
        with suppress(FirecellError):  # `run` meets the same fault, and reports it.
            await self._ask(SignalJob(**self._job, signal=name))

    async def resize(self, size: TerminalSize | None) -> None:
        with suppress(FirecellError):
            await self._ask(TendJob(**self._job, size=size, reader=self._id))

    async def _read(self, stdout: Sink, stderr: Sink) -> None:
        request = ReadOutput(**self._job, reader=self._id)
        while True:
            output = await self._ask(request)
            if output.missed_bytes:
                raise not_found(
                    "Some of the command's output is gone: it was left unread for too long. Run "
                    "it again."
                )
            for sink, data in ((stdout, output.stdout), (stderr, output.stderr)):
                if data:
                    await sink(data)
            if output.end is not None:
                return
            offsets = {
                "stdout_offset": output.next_stdout_offset,
                "stderr_offset": output.next_stderr_offset,
            }
            request = request.model_copy(update=offsets)

    async def _write(self, stdin: Source) -> None:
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


class Outlet:
    """A pipe or a file gets every byte, and a terminal only what is safe for it."""

    def __init__(
        self, descriptor: int, *, full_screen: bool = False, may_break: bool = False
    ) -> None:
        """If it `may_break`, what its reader does not stay for is dropped."""
        self._may_break = may_break
        self._descriptor = descriptor
        self._shield = Shield(full_screen=full_screen) if os.isatty(descriptor) else None
        self.is_in_a_line = False

    async def write(self, data: bytes) -> None:
        self.is_in_a_line = not data.endswith(b"\n")
        safe = self._shield.feed(data) if self._shield else data
        await to_thread.run_sync(self._write_all, safe, abandon_on_cancel=True)

    def close(self) -> None:
        if self._shield is not None:
            with suppress(OSError):
                self._write_all(self._shield.finish())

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
