"""`firecell machine exec` and `connect`."""

import os
import signal
import sys
import termios
import tty
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Any

import anyio
import anyio.lowlevel
import typer
from anyio.abc import TaskGroup, TaskStatus

from mcp_server.cli.machine.attachment import (
    INTERRUPTS_TO_KILL,
    MAX_TYPED_AHEAD,
    NO_EXIT_CODE,
    STDERR,
    STDIN,
    STDOUT,
    TERMINAL_ENV,
    AttachedJob,
    Outlet,
    Source,
    exit_code_of,
    no_input,
    read_stdin,
    restoring_terminal,
    terminal_size,
)
from mcp_server.cli.machine.group import MachineName, User, commands
from mcp_server.cli.operator import Operator, operator_for, tell_notes
from mcp_server.cli.shared import CredentialNames, Tenant, Variables, parse_pairs
from mcp_server.cli.terminal import tell
from policies.names import LOCAL_TENANT
from sandbox_core.api.jobs import Effects, JobResult
from sandbox_core.concurrency import clock
from sandbox_core.errors import FirecellError, invalid_argument, limit_reached

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGWINCH)
_WAY_OUT = b"\r~."
_LAST_WORDS_S = 10


@commands.command("exec")
def exec_command(
    machine: MachineName,
    command: Annotated[list[str], typer.Argument(help="After --. Joined by spaces, for bash.")],
    user: User = "agent",
    credentials: CredentialNames = None,
    env: Variables = None,
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Run a command, with any piped input, and exit with its code. A third Ctrl-C kills it."""
    given = {"user": user, "credentials": credentials, "env": parse_pairs(env, "--env")}
    arguments = {"machine": machine, "command": " ".join(command), **given}
    raise typer.Exit(run_command(operator_for(tenant), arguments))


def run_command(operator: Operator, arguments: Mapping[str, Any], *, is_proxy: bool = False) -> int:
    """Returns the code to exit with. ssh hangs up on a proxy at once, which must then let its
    server end in good order, or what the session has left running would be killed with it."""
    stdin = no_input if sys.stdin is None or sys.stdin.isatty() else read_stdin
    session = _Session(operator, arguments, _LAST_WORDS_S if is_proxy else 0)
    with closing(Outlet(STDOUT, may_break=is_proxy)) as stdout, closing(Outlet(STDERR)) as stderr:
        end = clock.run(session.run, stdin, stdout, stderr)
    return _exit_code(end, stderr)


@commands.command()
def connect(
    machine: MachineName,
    command: Annotated[list[str] | None, typer.Argument(help="After --. Default: a shell.")] = None,
    user: User = "agent",
    credentials: CredentialNames = None,
    env: Variables = None,
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Open a terminal in a machine."""
    if not (os.isatty(STDIN) and os.isatty(STDOUT)):
        raise invalid_argument("`connect` needs a terminal. Use `firecell machine exec`.")
    line = " ".join(command or ()) or 'exec "$SHELL" -i'
    variables = TERMINAL_ENV | (parse_pairs(env, "--env") or {})
    given = {"user": user, "credentials": credentials, "env": variables}
    terminal = {"interactive": True, "size": terminal_size()}
    arguments = {"machine": machine, "command": line, **given, **terminal}
    session = _Session(operator_for(tenant), arguments)
    with restoring_terminal(), closing(Outlet(STDOUT, full_screen=True)) as screen:
        end = clock.run(session.run, None, screen, screen)
    raise typer.Exit(_exit_code(end, screen))


def _exit_code(end: "_End", stderr: Outlet) -> int:
    if isinstance(end, FirecellError):
        tell(end.message)
        return NO_EXIT_CODE
    return end if isinstance(end, int) else show_result(end, is_in_a_line=stderr.is_in_a_line)


_End = JobResult | FirecellError | int
"""A number is the code to exit with, for a command that was given up."""


@dataclass(repr=False)
class _Session:
    """Runs one command, and passes on what this process's signals mean."""

    operator: Operator
    arguments: Mapping[str, Any]
    hang_up_grace_s: float = 0
    _attachment: AttachedJob | None = None
    _end: _End = NO_EXIT_CODE

    async def run(self, stdin: Source | None, stdout: Outlet, stderr: Outlet) -> _End:
        """With no `stdin`, it has the person's keyboard."""
        try:
            with anyio.open_signal_receiver(*_SIGNALS) as signals:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._follow, signals, tasks)
                    self._attachment = await AttachedJob.start(self.operator, self.arguments)
                    stdin = stdin or await tasks.start(_read_keys, tasks.cancel_scope)
                    self._end = await _outcome(self._attachment, stdin, stdout, stderr)
                    tasks.cancel_scope.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        return self._end

    async def _follow(self, signals: AsyncIterator[signal.Signals], tasks: TaskGroup) -> None:
        interrupts = 0
        async for number in signals:
            interrupts += number == signal.SIGINT
            if number == signal.SIGWINCH:
                if self._attachment is not None and "size" in self.arguments:
                    tasks.start_soon(self._attachment.resize, terminal_size())
            elif self._attachment and number == signal.SIGINT and interrupts < INTERRUPTS_TO_KILL:
                tasks.start_soon(self._attachment.signal, "INT")
            else:
                self._end = 128 + number
                grace_s = self.hang_up_grace_s if number == signal.SIGHUP else 0
                tasks.cancel_scope.deadline = anyio.current_time() + grace_s


async def _outcome(attachment: AttachedJob, stdin: Source, stdout: Outlet, stderr: Outlet) -> _End:
    try:
        return await attachment.run(stdin, stdout.write, stderr.write)
    except FirecellError as error:
        return error
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        return limit_reached(f"The output could not be written: {error.strerror}.")


async def _read_keys(session: anyio.CancelScope, *, task_status: TaskStatus[Source]) -> None:
    """Ahead of the machine, so that the way out works even if that hangs."""
    tell("To leave at any time, press Enter, then ~ and a full stop.")
    tty.setraw(STDIN, termios.TCSADRAIN)
    typed, unsent = anyio.create_memory_object_stream[bytes](MAX_TYPED_AHEAD)
    with typed, unsent:
        task_status.started(unsent.receive)
        last = _WAY_OUT[:1]
        while (keys := await read_stdin()) and _WAY_OUT not in last + keys:
            last = (last + keys)[1 - len(_WAY_OUT) :]
            await typed.send(keys)
        session.cancel()
        await anyio.lowlevel.checkpoint()


def show_result(result: JobResult, *, is_in_a_line: bool) -> int:
    """All but its output. Returns the code to exit with."""
    remarks = list(_network_remarks(result.effects))
    if result.status in ("timed_out", "lost", "not_started"):
        remarks.append(f"The command did not run to its end. Its status is {result.status}.")
    if is_in_a_line and (remarks or result.notes):
        print(file=sys.stderr)
    for remark in remarks:
        tell(remark)
    tell_notes(result)
    return exit_code_of(result)


def _network_remarks(effects: Effects) -> Iterator[str]:
    for denial in effects.denials:
        yield f"denied for {denial.host}: {denial.rule}. {denial.remedy}"
    explained = {denial.host for denial in effects.denials}
    others = [host for host in effects.hosts_denied if host not in explained]
    if effects.more_hosts_denied:
        others.append(f"{effects.more_hosts_denied} more")
    if others:
        yield f"also denied: {', '.join(others)}"
    if any("set_egress" in denial.remedy for denial in effects.denials):
        yield "On the command line, set_egress is `firecell machine egress`."
    for failure in effects.hosts_failed:
        yield f"allowed, but failed: {failure}"
