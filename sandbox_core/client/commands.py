"""The methods of a machine that run commands for programs."""

import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from sandbox_core.api import streams as api
from sandbox_core.api.jobs import ReadJob, Rollback
from sandbox_core.client.inputs import Input
from sandbox_core.client.jobs import AsyncJob, OnOutput, RunResult, feed_and_wait
from sandbox_core.client.transport import ClientTransport
from sandbox_core.client.waiting import clean_up, kill_started, start_patiently
from sandbox_core.errors import FirecellError


class AsyncCommands:
    name: str
    _transport: ClientTransport

    async def run(
        self,
        command: str | Sequence[str],
        *,
        stdin: Input | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str = "agent",
        timeout_s: float = 600,
        credentials: Sequence[str] | None = None,
        rollback: Rollback = "never",
        on_stdout: OnOutput | None = None,
        on_stderr: OnOutput | None = None,
    ) -> RunResult:
        """Run a bash command, or a program with its arguments, to its end. Cancelling kills it.

        Bytes go in and out whole and unchanged. A stream with a callback is not kept as well.
        """
        request = self._start_request(
            command,
            cwd=cwd,
            env=env,
            user=user,
            timeout_s=timeout_s,
            credentials=credentials,
            rollback=rollback,
            open_stdin=stdin is not None,
            reader=secrets.token_hex(8),
            unread="hang_up",
            wait_s=1 if stdin is None else 0,
        )
        job = await self._start(request)
        try:
            return await feed_and_wait(job, stdin, on_stdout, on_stderr)
        except BaseException:
            with suppress(FirecellError):  # With no reader, it is then hung up on.
                await clean_up(job.kill)
            raise

    async def start(
        self,
        command: str | Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str = "agent",
        timeout_s: float | None = None,
        credentials: Sequence[str] | None = None,
        terminal: tuple[int, int] | None = None,
        label: str = "",
        wait_for_reader: bool = False,
    ) -> AsyncJob:
        """Start a job that outlives this program, with its input open.

        `terminal` gives it one, of these rows and columns. While nobody reads, only the start and
        the end of its output are kept, unless it is to `wait_for_reader`.
        """
        request = self._start_request(
            command,
            cwd=cwd,
            env=env,
            user=user,
            timeout_s=api.MAX_TIMEOUT_S if timeout_s is None else timeout_s,
            credentials=credentials,
            interactive=terminal is not None,
            size=terminal,
            label=label,
            open_stdin=True,
            unread="wait" if wait_for_reader else "drop",
        )
        return await self._start(request)

    async def job(self, name: str) -> AsyncJob:
        """A job that is running or has ended, whoever started it."""
        request = ReadJob.parse({"machine": self.name, "job": name, "wait_s": 0})
        running = (
            await self.jobs() if (await self._transport.call(request)).status == "running" else []
        )
        ended = AsyncJob(self._transport, self.name, name, pid=None)
        return next((job for job in running if job.name == name), ended)

    async def jobs(self) -> list[AsyncJob]:
        """Those that are running."""
        listed = await self._transport.call(api.ListJobs(machine=self.name))
        return [
            AsyncJob(self._transport, self.name, each.job, pid=each.pid, label=each.label)
            for each in listed.jobs
        ]

    def _start_request(self, command: str | Sequence[str], **options: Any) -> api.StartJob:
        options["command" if isinstance(command, str) else "argv"] = command
        # With an id, the call is safe to repeat.
        options |= {"machine": self.name, "request_id": secrets.token_hex(16)}
        return api.StartJob.parse(options)

    async def _start(self, request: api.StartJob) -> AsyncJob:
        try:
            first = await start_patiently(self._transport, request)
        except FirecellError:
            raise
        except BaseException:
            await kill_started(self._transport, request, None)
            raise
        return AsyncJob(
            self._transport,
            self.name,
            first.job,
            pid=first.pid,
            label=request.label,
            reader=request.reader,
            first=first,
        )
