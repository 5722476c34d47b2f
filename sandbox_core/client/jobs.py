"""A job as a program sees it: exact bytes, as they flow."""

import inspect
import io
import secrets
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, NoReturn

import anyio

from policies.rates import Bucket
from sandbox_core.api import streams as api
from sandbox_core.api.jobs import Signal
from sandbox_core.client.inputs import Input, pieces_of
from sandbox_core.client.transport import MAX_READ_BYTES, ClientTransport
from sandbox_core.client.waiting import call_patiently
from sandbox_core.concurrency.tasks import all_of, first_of
from sandbox_core.errors import FirecellError, limit_reached, not_found
from sandbox_core.guest.agent.protocol import ATTACHMENT_LEASE_S, KEPT_HEAD_BYTES

OnOutput = Callable[[bytes], object]
"""If it returns something to await, the job waits for that too."""

_LEAVE_TIMEOUT_S = 5
# A job that prints line by line would otherwise use up all of a tenant's rate of requests.
_SMALL_READS_PER_S = 20
_SMALL_READ_BYTES = 64 * 1024


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """Its bytes are a guest's own, and are not sanitized. A stream that went elsewhere is empty."""

    status: str
    exit_code: int | None
    stdout: bytes = field(repr=False)
    stderr: bytes = field(repr=False)
    duration_ms: int
    rolled_back: bool
    effects: Mapping[str, Any]
    notes: Sequence[str]

    @property
    def ok(self) -> bool:
        return self.status == "exited" and self.exit_code == 0


class Output(NamedTuple):
    """What a job has printed since the last. One of the two may be empty."""

    stdout: bytes
    stderr: bytes


class AsyncJob:
    """One reader and writer of a job. Each such object has its own place in the output."""

    def __init__(
        self,
        transport: ClientTransport,
        machine: str,
        name: str,
        *,
        pid: int | None,
        label: str = "",
        reader: str | None = None,
        first: api.JobOutput | None = None,
    ) -> None:
        """Get one from a machine's `start`, `job` or `jobs`."""
        self._transport = transport
        self._which: dict[str, Any] = {"machine": machine, "job": name}
        self.name = name
        self.pid = pid
        self.label = label
        self._id = reader or secrets.token_hex(8)
        self._first = first
        self._offsets: dict[str, Any] = {}
        self._last: api.JobOutput | None = None
        self._small_reads = Bucket(_SMALL_READS_PER_S, _SMALL_READS_PER_S, time.monotonic())
        # What came with the stdout that a callback has, in case that is cancelled or raises.
        self._held_stderr = b""
        self._kept = io.BytesIO(), io.BytesIO()
        self._written_bytes = 0
        self._unconfirmed: api.WriteInput | None = None
        # Output that had been dropped before this object asked for it.
        self.missed_bytes = 0

    def __repr__(self) -> str:
        return f"<AsyncJob {self.name}>"

    async def read(self, *, skip_gaps: bool = False) -> Output | None:
        """Wait for more output, or return None at the end of the job.

        If some has been dropped for want of a reader, this raises, unless you `skip_gaps`.
        """
        return await self._read(self._transport, skip_gaps)

    async def stream(self, *, skip_gaps: bool = False) -> AsyncIterator[Output]:
        """All that `read` gives. The job waits for a slow loop, for up to two minutes a turn."""
        while (output := await self.read(skip_gaps=skip_gaps)) is not None:
            yield output

    async def _read(self, transport: ClientTransport, skip_gaps: bool) -> Output | None:
        if self._held_stderr:
            output, self._held_stderr = Output(b"", self._held_stderr), b""
            return output
        while self._last is None:
            await anyio.sleep(self._small_reads.wait_s(time.monotonic()))
            request = api.ReadOutput(**self._which, **self._offsets, reader=self._id)
            chunk, self._first = self._first or await call_patiently(transport, request), None
            if chunk.missed_bytes and not skip_gaps:
                raise not_found(
                    f"{chunk.missed_bytes} bytes of the output of `{self.name}` are gone: while "
                    f"nobody reads, only its first and last {KEPT_HEAD_BYTES} are kept. Pass "
                    "skip_gaps=True, or start the job with wait_for_reader=True."
                )
            if len(chunk.stdout) + len(chunk.stderr) < _SMALL_READ_BYTES:
                self._small_reads.spend(1, time.monotonic())
            self.missed_bytes += chunk.missed_bytes
            self._offsets = {
                "stdout_offset": chunk.next_stdout_offset,
                "stderr_offset": chunk.next_stderr_offset,
            }
            self._last = chunk if chunk.end is not None else None
            if chunk.stdout or chunk.stderr:
                return Output(chunk.stdout, chunk.stderr)
        return None

    async def wait(
        self,
        *,
        on_stdout: OnOutput | None = None,
        on_stderr: OnOutput | None = None,
        skip_gaps: bool = False,
        timeout_s: float | None = None,
    ) -> RunResult:
        """Until it ends, with the output that has yet to be read.

        After a TimeoutError, or if this is cancelled, the job goes on and can be waited for again.
        """
        kept = self._kept
        to_stdout = on_stdout or partial(_keep, kept[0])
        to_stderr = on_stderr or partial(_keep, kept[1])

        async def drain(transport: ClientTransport) -> None:
            while (output := await self._read(transport, skip_gaps)) is not None:
                if output.stdout:
                    self._held_stderr = output.stderr
                    taken = to_stdout(output.stdout)
                else:
                    taken = to_stderr(output.stderr)
                if inspect.isawaitable(taken):
                    await taken

        try:
            with anyio.fail_after(timeout_s):
                async with self._transport.connected() as transport:
                    await first_of(partial(drain, transport), self._keep_lease)
        finally:
            await self._leave()
        assert self._last is not None
        assert self._last.end is not None
        stdout, stderr = (each.getvalue() for each in kept)
        end = self._last.end.model_dump()
        return RunResult(**end, stdout=stdout, stderr=stderr, notes=self._last.notes)

    async def _keep_lease(self) -> NoReturn:
        """For while a callback takes its time."""
        while True:
            await anyio.sleep(ATTACHMENT_LEASE_S / 4)
            with suppress(FirecellError):  # The next read meets the same fault, and reports it.
                await self._transport.call(api.TendJob(**self._which, reader=self._id))

    async def _leave(self) -> None:
        if self._last is None:  # If this fails, the job waits until the lease has run out.
            with anyio.move_on_after(_LEAVE_TIMEOUT_S, shield=True), suppress(FirecellError):
                await self._transport.call(api.TendJob(**self._which, reader=self._id, leave=True))

    async def write(self, data: Input, *, close: bool = False) -> None:
        """Send input, as fast as the job reads it. Raises BrokenPipeError if it takes no more."""
        async with self._transport.connected() as transport:
            async for piece in pieces_of(data):
                if not await self._write(transport, piece, close=False):
                    raise BrokenPipeError(f"The input of {self.name} is closed.")
            if close:
                await self._write(transport, b"", close=True)

    async def close_stdin(self) -> None:
        """End its input. In a terminal, this is Ctrl-D."""
        await self._write(self._transport, b"", close=True)

    async def _write(self, transport: ClientTransport, data: bytes, *, close: bool) -> bool:
        # A write that was cancelled may have arrived, so it is finished before the next.
        while self._unconfirmed is not None:
            await self._confirm(transport, self._unconfirmed)
        self._unconfirmed = request = api.WriteInput(
            **self._which, data=data, writer=self._id, offset=self._written_bytes, close=close
        )
        self._written_bytes += len(data)
        return await self._confirm(transport, request)

    async def _confirm(self, transport: ClientTransport, request: api.WriteInput) -> bool:
        while not (state := await call_patiently(transport, request)).ready:
            pass
        if self._unconfirmed is request:
            self._unconfirmed = None
        return state.open

    async def signal(self, name: Signal) -> None:
        """Signal it and its children, without waiting for what follows."""
        await self._transport.call(api.SignalJob.parse({**self._which, "signal": name}))

    async def kill(self) -> None:
        """End it and all its children."""
        await self.signal("KILL")

    async def resize(self, rows: int, columns: int) -> None:
        """Give its terminal a new size."""
        await self._transport.call(api.TendJob.parse({**self._which, "size": (rows, columns)}))


async def feed_and_wait(
    job: AsyncJob, stdin: Input | None, on_stdout: OnOutput | None, on_stderr: OnOutput | None
) -> RunResult:
    results: list[RunResult] = []

    async def feed() -> None:
        with suppress(BrokenPipeError):  # As `head` does, it has read all that it wants.
            if stdin is not None:
                await job.write(stdin, close=True)

    async def wait() -> None:
        results.append(await job.wait(on_stdout=on_stdout, on_stderr=on_stderr))

    await first_of(wait, partial(all_of, feed, anyio.sleep_forever))
    return results[0]


def _keep(kept: io.BytesIO, data: bytes) -> None:
    if kept.tell() + len(data) > MAX_READ_BYTES:
        raise limit_reached(
            f"The output is over {MAX_READ_BYTES} bytes. Take it with on_stdout and on_stderr."
        )
    kept.write(data)
