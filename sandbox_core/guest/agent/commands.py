"""Starting a bash command in the user's root, as the user."""

import fcntl
import os
import re
import struct
import termios
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from . import libc, setup
from .accounts import BUILT_IN, Account
from .cgroups import Cgroup
from .codec import Fields, Frame
from .profiles import RESULT_DESCRIPTOR, SCRIPT_DESCRIPTOR, Profiles
from .protocol import MAX_ARGUMENT_BYTES, RefusedError
from .root import Root
from .shells import COMMAND_VARIABLE, EVAL, SCRIPT, STATE_DESCRIPTOR, ShellRun, ShellState
from .transport import HostRequest

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Nobody else must run what `agent` can write.
_AGENT_PATH = f"/opt/venv/bin:/home/agent/.local/bin:{_SYSTEM_PATH}"
_DEFAULTS = {
    "LANG": "C.UTF-8",
    # The reader is a model: no colours, no pager, no question that nobody can answer.
    "TERM": "dumb",
    "PAGER": "cat",
    "DEBIAN_FRONTEND": "noninteractive",
    "PYTHON_BASIC_REPL": "1",
    # Else a job that is still running, or was killed, shows none of what it printed.
    "PYTHONUNBUFFERED": "1",
}
# A command that searches command lines would find its own pattern in that of its bash, so it goes
# through `eval`. Others do not: only without `eval` does bash become the last program that it runs,
# which saves a process, and lets a server handle a signal that would end bash.
_SEARCHES_PROCESSES = re.compile(
    r"(?<![\w.$-])(?:pgrep|pkill|pidwait|ps|pstree|cmdline)(?![\w./-])"
)
# A command that is too long for one argument comes in several.
_JOIN = f"""IFS=; {COMMAND_VARIABLE}="$*"; IFS=$' \\t\\n'; set --; """
_ROWS_AND_COLUMNS = (50, 200)
_TIOCGPTN = 0x80045430
_TIOCSPTLCK = 0x40045431

_spare_pipes: list[tuple[int, int]] = []


class Child(NamedTuple):
    """A new process, and the agent's non-blocking ends of its streams."""

    pid: int
    stdin: int | None
    stdout: int | None
    stderr: int | None


def default_state(root: Root, account: Account) -> ShellState:
    """The directory is the image's, unless that is closed to the user."""
    who = {"HOME": account.home, "USER": account.name, "LOGNAME": account.name, "SHELL": root.bash}
    path = _AGENT_PATH if account.uid == BUILT_IN["agent"].uid else _SYSTEM_PATH
    environment = {"PATH": path, **_DEFAULTS, **root.image.env, **who, **setup.ENVIRONMENT}
    with root, _as_real_user(account):
        places = (root.image.cwd, account.home)
        return ShellState(next((p for p in places if p and _can_enter(p)), "/"), environment)


@contextmanager
def _as_real_user(account: Account) -> Iterator[None]:
    """Only the real ids change. A child takes them as its effective ids before it changes
    directory, and loses the saved ones when it starts bash."""
    try:
        if account.groups:
            os.setgroups(account.groups)
        os.setresgid(account.gid, 0, 0)
        os.setresuid(account.uid, 0, 0)
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)
        if account.groups:
            os.setgroups([])


def _can_enter(path: str) -> bool:
    """access() judges by the real ids, and so as a child is judged."""
    return os.path.isdir(path) and os.access(path, os.X_OK)


def starting_directory(fields: Fields, account: Account, state: ShellState) -> str:
    return os.path.join(account.home, fields["cwd"]) if fields["cwd"] else state.cwd


def resize_terminal(master: int, rows: int, columns: int) -> None:
    fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))


def start_command(
    root: Root,
    profiles: Profiles,
    cgroup: Cgroup,
    request: HostRequest | Frame,
    account: Account,
    state: ShellState,
    shell: ShellRun | None,
    more_descriptors: Mapping[int, int] | None = None,
) -> Child:
    fields = request.fields
    uid = account.uid
    cwd = starting_directory(fields, account, state)
    environment = state.environment | fields["env"] | fields["lent"]
    kept = [COMMAND_VARIABLE, *fields["env"], *fields["lent"], *(shell.variables if shell else ())]
    script, own, descriptors = fields["command"], {}, dict(more_descriptors or {})
    if shell is not None:
        descriptors[STATE_DESCRIPTOR] = shell.descriptor
    long_command = request.payload[: fields["command_bytes"]]
    pieces = [
        os.fsdecode(long_command[at : at + MAX_ARGUMENT_BYTES])
        for at in range(0, len(long_command), MAX_ARGUMENT_BYTES)
    ]
    if pieces:
        script = _JOIN + (SCRIPT if shell else EVAL)
    elif shell is not None or _SEARCHES_PROCESSES.search(script):
        own[COMMAND_VARIABLE], script = script, SCRIPT if shell else EVAL
    argv = [root.bash, "-c", "--", script, "bash", *pieces]
    ours: list[int] = []
    theirs: list[int] = []
    terminal = None
    stdin: int | None
    try:
        if fields["interactive"]:
            master, terminal = _open_terminal(root, uid, ours, theirs)
            resize_terminal(master, *(fields["size"] or _ROWS_AND_COLUMNS))
            ours.append(os.dup(master))
            stdin, stdout, stderr = ours[-1], master, None
        else:
            stdout, child_stdout = _pipe(ours, theirs, agent_reads=True)
            stderr, child_stderr = _pipe(ours, theirs, agent_reads=True)
            stdin, child_stdin = None, root.null
            if len(request.payload) > len(long_command) or fields["open_stdin"]:
                stdin, child_stdin = _pipe(ours, theirs, agent_reads=False)
            descriptors = {0: child_stdin, 1: child_stdout, 2: child_stderr, **descriptors}
            for pipe in ours:  # `> /dev/stderr` opens it anew, which needs permission.
                if root.is_gvisor:  # Where a pipe's mode cannot change.
                    os.fchown(pipe, uid, uid)
                else:
                    os.fchmod(pipe, 0o666)
        with root, _as_real_user(account):
            if files := profiles.open(account, environment, kept, has_secrets=bool(fields["lent"])):
                theirs += files.values()
                descriptors |= files
                if shell is not None:
                    shell.profile_result = os.dup(files[RESULT_DESCRIPTOR])
                own["BASH_ENV"] = f"/dev/fd/{SCRIPT_DESCRIPTOR}"
            environment |= own
            try:
                pid = libc.spawn(argv, environment, cwd, cgroup.descriptor, descriptors, terminal)
            except OSError as error:
                if not _can_enter(cwd):
                    raise RefusedError("bad_cwd", f"{cwd}: {error.strerror}") from None
                raise RefusedError("cannot_start", f"{argv[0]}: {error.strerror}") from None
    except BaseException:
        theirs += ours
        raise
    finally:
        for descriptor in theirs:
            os.close(descriptor)
    return Child(pid, stdin, stdout, stderr)


def _pipe(ours: list[int], theirs: list[int], *, agent_reads: bool) -> tuple[int, int]:
    """Make a pipe, note each end in its list, and return the agent's end first."""
    own, other = _spare_pipes.pop() if agent_reads and _spare_pipes else _new_pipe(agent_reads)
    ours.append(own)
    theirs.append(other)
    return own, other


def _new_pipe(agent_reads: bool) -> tuple[int, int]:
    reader, writer = os.pipe()
    own, other = (reader, writer) if agent_reads else (writer, reader)
    os.set_blocking(own, False)
    return own, other


def make_spare_pipes() -> None:
    """For the next command's stdout and stderr, while nobody is waiting."""
    while len(_spare_pipes) < 2:
        _spare_pipes.append(_new_pipe(agent_reads=True))


def _open_terminal(root: Root, uid: int, ours: list[int], theirs: list[int]) -> tuple[int, str]:
    flags = os.O_RDWR | os.O_NOCTTY
    master = os.open("ptmx", flags | os.O_NONBLOCK, dir_fd=root.terminals)
    ours.append(master)
    fcntl.ioctl(master, _TIOCSPTLCK, bytes(4))
    (number,) = struct.unpack("I", fcntl.ioctl(master, _TIOCGPTN, bytes(4)))
    theirs.append(os.open(str(number), flags, dir_fd=root.terminals))
    os.fchown(theirs[-1], uid, -1)
    return master, f"/dev/pts/{number}"
