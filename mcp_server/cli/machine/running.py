"""`firecell machine exec` and `connect`."""

import os
import signal
import sys
import termios
import tty
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

import anyio
from anyio.abc import TaskGroup

from mcp_server.cli.machine.attachment import Attachment, Source, no_input
from mcp_server.cli.machine.operator import Operator, tell, tell_notes
from mcp_server.cli.machine.standard_streams import STDERR, STDIN, STDOUT, Outlet, read_stdin
from sandbox_core.api.attached import TerminalSize
from sandbox_core.api.jobs import Effects, JobResult
from sandbox_core.errors import FirecellError

# As with ssh, for a command that has no exit code of its own.
_NO_EXIT_CODE = 255
_INTERRUPTS_TO_KILL = 3
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGWINCH)
# What the shield lets through, whatever the person's own terminal is.
_TERMINAL_ENV = {"TERM": "xterm-256color", "PAGER": "less", "DEBIAN_FRONTEND": ""}


def run_command(operator: Operator, arguments: Mapping[str, Any]) -> int:
    """Returns the code to exit with."""
    stdin = no_input if sys.stdin is None or sys.stdin.isatty() else read_stdin
    with closing(Outlet(STDOUT)) as stdout, closing(Outlet(STDERR)) as stderr:
        end = anyio.run(_Session(operator, arguments).run, stdin, stdout, stderr)
    return end if isinstance(end, int) else show_result(end, is_in_a_line=stderr.is_in_a_line)


def connect(operator: Operator, machine: str, command: str, user: str) -> int:
    if not (os.isatty(STDIN) and os.isatty(STDOUT)):
        raise FirecellError(
            "invalid_argument", "`connect` needs a terminal. Use `firecell machine exec`."
        )
    arguments = {"machine": machine, "command": command or 'exec "$SHELL" -i', "user": user}
    terminal = {"interactive": True, "size": _terminal_size(), "env": _TERMINAL_ENV}
    session = _Session(operator, arguments | terminal)
    with _restoring_terminal(), closing(Outlet(STDOUT, full_screen=True)) as screen:
        session.on_started = lambda: tty.setraw(STDIN, termios.TCSADRAIN)
        end = anyio.run(session.run, read_stdin, screen, screen)
    return end if isinstance(end, int) else show_result(end, is_in_a_line=screen.is_in_a_line)


def _terminal_size() -> TerminalSize:
    size = os.get_terminal_size(STDOUT)
    return size.lines, size.columns


@contextmanager
def _restoring_terminal() -> Iterator[None]:
    before = termios.tcgetattr(STDIN)
    try:
        yield
    finally:
        with suppress(termios.error):  # It has gone.
            # Unread input goes too: it may be the terminal's answer to the machine.
            termios.tcsetattr(STDIN, termios.TCSAFLUSH, before)


class _Session:
    """Runs one command, and passes on what this process's signals mean."""

    def __init__(self, operator: Operator, arguments: Mapping[str, Any]) -> None:
        self._operator = operator
        self._arguments = arguments
        self._attachment: Attachment | None = None
        self._end: JobResult | int = _NO_EXIT_CODE
        self.on_started: Callable[[], object] = lambda: None

    async def run(self, stdin: Source, stdout: Outlet, stderr: Outlet) -> JobResult | int:
        """A number is the code to exit with, for a command that was given up."""
        try:
            with anyio.open_signal_receiver(*_SIGNALS) as signals:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._follow, signals, tasks)
                    self._attachment = await Attachment.start(self._operator, self._arguments)
                    self.on_started()
                    try:
                        self._end = await self._attachment.run(stdin, stdout.write, stderr.write)
                    except BrokenPipeError:
                        self._end = 128 + signal.SIGPIPE
                    except OSError as error:
                        raise FirecellError(
                            "limit_reached", f"The output could not be written: {error.strerror}."
                        ) from None
                    tasks.cancel_scope.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        return self._end

    async def _follow(self, signals: AsyncIterator[signal.Signals], tasks: TaskGroup) -> None:
        interrupts = 0
        async for number in signals:
            interrupts += number == signal.SIGINT
            if number == signal.SIGWINCH:
                if self._attachment is not None and "size" in self._arguments:
                    tasks.start_soon(self._attachment.resize, _terminal_size())
            elif self._attachment and number == signal.SIGINT and interrupts < _INTERRUPTS_TO_KILL:
                tasks.start_soon(self._attachment.signal, "INT")
            else:
                self._end = 128 + number
                tasks.cancel_scope.cancel()


def show_result(result: JobResult, *, is_in_a_line: bool) -> int:
    """All but its output. Returns the code to exit with."""
    remarks = list(_network_remarks(result.effects))
    if result.status in ("timed_out", "lost"):
        remarks.append(f"The command did not run to its end. Its status is {result.status}.")
    if is_in_a_line and (remarks or result.notes):
        print(file=sys.stderr)
    for remark in remarks:
        tell(remark)
    tell_notes(result)
    code = result.exit_code
    # The system keeps only the low byte, which would make a success of 256.
    if code is None or not 0 <= code <= 255 or (code == 0 and result.status != "exited"):
        return _NO_EXIT_CODE
    return code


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
