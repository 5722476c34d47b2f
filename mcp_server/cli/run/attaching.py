"""A person attached to a run. However they leave, the agent goes on."""

import os
import shlex
import signal
import sys
import termios
import tty
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Literal

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup
from anyio.streams.memory import MemoryObjectSendStream

from mcp_server.cli.machine.attachment import (
    INTERRUPTS_TO_KILL,
    MAX_TYPED_AHEAD,
    STDERR,
    STDIN,
    STDOUT,
    AttachedJob,
    Outlet,
    Source,
    read_stdin,
    restoring_terminal,
)
from mcp_server.cli.run import prompt
from mcp_server.cli.run.ending import gap_notice
from mcp_server.cli.run.patience import PatientOperator
from mcp_server.cli.run.prompt import PROMPT_KEY, PROMPT_KEY_NAME
from mcp_server.cli.run.record import Record, Run
from mcp_server.cli.run.screen import Screen
from mcp_server.cli.run.traffic import Traffic
from sandbox_core.api.machines import GetMachine
from sandbox_core.api.streams import ListJobs
from sandbox_core.errors import FirecellError, limit_reached

Parting = Literal["ended", "take_over"] | int
"""A number is the code to exit with, for a person who has left a run that goes on."""

_TRAFFIC_POLL_S = 0.3
_MAX_TOLD_HOSTS = 20
_LEAVE_TIMEOUT_S = 2
# Long enough for a program to see a size before the next one comes.
_REDRAW_GAP_S = 0.1


def has_keyboard() -> bool:
    """Not in the background or in a pipeline, where the keys are another program's."""
    with suppress(OSError):
        return os.isatty(STDOUT) and os.tcgetpgrp(STDIN) == os.getpgrp()
    return False


def _signals() -> list[signal.Signals]:
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    hang_up = [] if is_under_nohup else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGWINCH, *hang_up]


def piped_input() -> Source | None:
    return None if sys.stdin is None or sys.stdin.isatty() else read_stdin


async def attach(run: Run, record: Record, job: AttachedJob, *, is_new: bool) -> Parting:
    """`is_new` if this process has just started the agent."""
    patient = job.through(PatientOperator.of(run, record))
    kind = _Headless if record.is_headless else _Interactive
    parting = await kind(run, record, patient, is_new).attach()
    if parting != "ended" and run.operator.home.socket.exists():
        with anyio.move_on_after(_LEAVE_TIMEOUT_S):
            await job.leave()
    return parting


class _Session(ABC):
    _tasks: TaskGroup

    def __init__(self, run: Run, record: Record, job: AttachedJob, is_new: bool) -> None:
        self._run = run
        self._record = record
        self._job = job
        self._is_new = is_new
        self._traffic = Traffic(run, record)
        self._allowed: set[str] = set()
        self._parting: Parting = "ended"
        self._line_mode = termios.tcgetattr(STDIN) if has_keyboard() else None

    async def attach(self) -> Parting:
        try:
            with anyio.open_signal_receiver(*_signals()) as signals, ExitStack() as stack:
                await self._open(stack)
                async with anyio.create_task_group() as self._tasks:
                    self._tasks.start_soon(self._follow_signals, signals)
                    self._tasks.start_soon(self._watch_traffic)
                    await self._follow()
                    self._tasks.cancel_scope.cancel()
        except ExceptionGroup as group:
            return self._after(group.exceptions[0])
        return self._parting

    def _after(self, error: Exception) -> Parting:
        if isinstance(error, FirecellError) and error.code in ("not_found", "machine_failed"):
            return "ended"  # The ending says what has become of it.
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        if self._line_mode is not None and not has_keyboard():
            return 128 + signal.SIGHUP
        if isinstance(error, OSError):
            raise limit_reached(f"The output could not be written: {error.strerror}.") from error
        raise error

    def _part(self, parting: Parting) -> None:
        self._parting = parting
        self._tasks.cancel_scope.cancel()

    async def _follow_signals(self, signals: AsyncIterator[signal.Signals]) -> None:
        async for number in signals:
            if number == signal.SIGWINCH:
                self._tasks.start_soon(self._on_resize)
            elif number != signal.SIGINT or not self._on_interrupt():
                self._part(128 + number)

    async def _watch_traffic(self) -> None:
        if not self._is_new:  # Some that were refused may have been allowed since.
            with suppress(FirecellError):
                machine = await self._run.operator.ask(GetMachine(machine=self._run.name))
                self._allowed.update(machine.egress)
        while True:
            await anyio.sleep(_TRAFFIC_POLL_S)
            refused = await to_thread.run_sync(self._traffic.catch_up)
            if hosts := [host for host in refused if host not in self._allowed]:
                await self._on_refusal(hosts)

    async def _read_keys(self, typed: MemoryObjectSendStream[bytes] | None = None) -> None:
        """Ahead of the machine, so that the prompt opens even if that hangs."""
        while keys := await read_stdin():
            # Among other bytes it is part of a paste.
            choice = await self._prompt() if keys == PROMPT_KEY else "send_key"
            if choice == "send_key" and typed is not None:
                await typed.send(keys)
            elif choice in ("detach", "take_over"):
                self._part("take_over" if choice == "take_over" else 0)
        self._part(128 + signal.SIGHUP)

    async def _ask(self) -> prompt.Choice:
        assert self._line_mode is not None
        headless = self._record.is_headless
        with restoring_terminal():
            mode = [*self._line_mode]
            mode[tty.LFLAG] |= termios.ICANON | termios.ECHO
            mode[tty.LFLAG] &= ~termios.ISIG  # Ctrl-C here is not meant for the agent.
            termios.tcsetattr(STDIN, termios.TCSAFLUSH, mode)
            refused = dict(self._traffic.refused)
            return await prompt.ask(self._run, refused, self._allowed, headless=headless)

    @abstractmethod
    async def _open(self, stack: ExitStack) -> None: ...

    @abstractmethod
    async def _follow(self) -> None: ...

    @abstractmethod
    async def _prompt(self) -> prompt.Choice: ...

    @abstractmethod
    async def _on_refusal(self, hosts: list[str]) -> None: ...

    async def _on_resize(self) -> None: ...  # noqa: B027 (a headless run has no size)

    def _on_interrupt(self) -> bool:
        """Returns whether it was for the agent."""
        return False


class _Interactive(_Session):
    async def _open(self, stack: ExitStack) -> None:
        old_bytes = 0
        if not self._is_new:
            with suppress(FirecellError):  # Reading meets the same fault.
                jobs = (await self._run.operator.ask(ListJobs(machine=self._run.name))).jobs
                old_bytes = sum(each.stdout_bytes for each in jobs if each.job == self._job.name)
        stack.enter_context(restoring_terminal())
        self._screen = stack.enter_context(closing(Screen(old_bytes)))
        tty.setraw(STDIN, termios.TCSADRAIN)

    async def _follow(self) -> None:
        typed, unsent = anyio.create_memory_object_stream[bytes](MAX_TYPED_AHEAD)
        with typed, unsent:
            self._tasks.start_soon(self._read_keys, typed)
            if not self._is_new:
                self._tasks.start_soon(self._redraw)
            screen = self._screen
            await self._job.follow(unsent.receive, screen.write, screen.write, screen.skip)

    async def _redraw(self) -> None:
        """A program draws its screen anew when its size changes."""
        await self._screen.caught_up.wait()
        rows, columns = self._screen.size()
        await self._job.resize((rows, max(1, columns - 1)))
        await anyio.sleep(_REDRAW_GAP_S)
        await self._job.resize(self._screen.size())

    async def _prompt(self) -> prompt.Choice:
        async with self._screen.taken_over():
            choice = await self._ask()
        self._tasks.start_soon(self._redraw)
        return choice

    async def _on_refusal(self, hosts: list[str]) -> None:
        await self._screen.caught_up.wait()
        # The host comes last, so that a long one cannot push the rest out of sight.
        await self._screen.notify(
            f" firecell: press {PROMPT_KEY_NAME} to allow. Refused: {hosts[-1]} "
        )
        await self._job.resize(self._screen.size())

    async def _on_resize(self) -> None:
        await self._screen.resized()
        await self._job.resize(self._screen.size())


class _Headless(_Session):
    _interrupts = 0
    _told_hosts = 0

    async def _open(self, stack: ExitStack) -> None:
        self._stdout = stack.enter_context(closing(Outlet(STDOUT)))
        self._stderr = stack.enter_context(closing(Outlet(STDERR)))
        self._writing = anyio.Lock()
        stack.callback(self._end_line)
        if self._line_mode is not None:
            stack.enter_context(restoring_terminal())
            tty.setcbreak(STDIN, termios.TCSADRAIN)

    def _is_in_a_line(self) -> bool:
        on_screen = self._stdout.shield is not None and self._stdout.is_in_a_line
        return on_screen or self._stderr.is_in_a_line

    def _end_line(self) -> None:
        if self._is_in_a_line():
            with suppress(OSError):
                os.write(STDERR, b"\n")

    async def _write(self, outlet: Outlet, data: bytes) -> None:
        async with self._writing:
            await outlet.write(data)

    async def _follow(self) -> None:
        if self._line_mode is not None:
            self._tasks.start_soon(self._read_keys)
        stdout, stderr = (partial(self._write, each) for each in (self._stdout, self._stderr))
        stdin = piped_input() if self._is_new else None
        await self._job.follow(stdin, stdout, stderr, lambda size: stderr(gap_notice(size)))

    async def _prompt(self) -> prompt.Choice:
        assert self._stdout.shield is not None
        async with self._writing:
            for outlet in (self._stdout, self._stderr):  # The guest may have left text invisible.
                await outlet.write_as_it_is(outlet.shield.interlude()[0] if outlet.shield else b"")
            return await self._ask()

    async def _on_refusal(self, hosts: list[str]) -> None:
        for host in hosts[: max(0, _MAX_TOLD_HOSTS - self._told_hosts)]:
            self._told_hosts += 1
            command = self._run.command("runs allow", self._run.name, shlex.quote(host))
            line = (
                f"firecell: Refused {host}: {self._traffic.refused[host]}. To allow it: {command}\n"
            )
            await self._write(self._stderr, b"\n" * self._is_in_a_line() + line.encode())

    def _on_interrupt(self) -> bool:
        self._interrupts += 1
        is_last = self._interrupts >= INTERRUPTS_TO_KILL
        self._tasks.start_soon(self._job.signal, "KILL" if is_last else "INT")
        return self._interrupts <= INTERRUPTS_TO_KILL
