"""Running a host program that reads hostile input, where it can harm nothing but its output."""

import json
import os
import signal
import subprocess
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath

import anyio
from anyio import to_thread
from anyio.abc import Process

from sandbox_core.concurrency.progress import Progress, ignore_progress
from sandbox_core.errors import not_ready
from sandbox_core.system.files import require_room
from sandbox_core.system.jail_users import jail_owner
from sandbox_core.system.programs import KEPT_LINES, end_process, read_lines, require_program

MAX_MEMORY_BYTES = 4 * 1024**3
# The status of a program that was ended for passing `max_file_bytes`.
FILE_TOO_LARGE = 128 + signal.SIGXFSZ
_MAX_INFO_BYTES = 4096
_END_TIMEOUT_S = 60
_ROOM_POLL_S = 0.1


def bubblewrap() -> list[str]:
    """How the command line of every jail begins. It ends with `run_as`, and then the program."""
    namespaces = ("--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try")
    return [str(require_program("bwrap")), *namespaces, "--cap-drop", "ALL"]


def run_as(uid: int) -> list[str]:
    """The last options of a jail: its root is made read-only, and its program has no privilege."""
    argv = ["--remount-ro", "/", "--chdir", "/"]
    if os.geteuid() != 0:
        return [*argv, "--unshare-user", "--"]
    # In a user namespace root would still own the host's files, so it really changes user.
    for capability in ("CAP_SETUID", "CAP_SETGID", "CAP_SETPCAP"):
        argv += ["--cap-add", capability]
    argv += ["--", str(require_program("setpriv")), f"--reuid={uid}", f"--regid={uid}"]
    return [*argv, "--clear-groups", "--inh-caps=-all", "--bounding-set=-all", "--"]


def system_software() -> list[str]:
    """Options that let a dynamically linked program run. They show no data or settings."""
    options = ["--ro-bind", "/usr", "/usr"]
    for name in ("/bin", "/lib", "/lib64"):
        if Path(name).is_symlink():
            options += ["--symlink", os.readlink(name), name]
        else:
            options += ["--ro-bind-try", name, name]
    return options


@dataclass(frozen=True)
class Jail:
    """All that a program gets beside system software. Mounts are keyed by their path inside."""

    max_file_bytes: int
    readable: Mapping[str, Path] = field(default_factory=dict)
    writable: Mapping[str, Path] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    network: bool = False


class Jailed:
    """A program under way. `lines` are the last that it printed, and are hostile."""

    def __init__(self, process: Process) -> None:
        assert process.stdin is not None
        self.stdin = process.stdin
        self.lines: deque[str] = deque(maxlen=KEPT_LINES)
        self._process = process
        self._silent = anyio.Event()

    async def wait(self) -> int:
        """End its input and return its status. The caller sets the deadline."""
        await self.stdin.aclose()
        await self._silent.wait()
        return await self._process.wait()

    async def _listen(self, on_line: Progress) -> None:
        await read_lines(self._process, self.lines, on_line)
        self._silent.set()


@asynccontextmanager
async def jailed(
    jail: Jail, command: Sequence[str], *, on_line: Progress = ignore_progress
) -> AsyncIterator[Jailed]:
    """Start a program. After the block nothing in the jail runs, so its output holds still.

    Raises ENOSPC before the program can take the last of a disk.
    """
    async with AsyncExitStack() as stack:
        info = os.memfd_create("jail")
        stack.callback(os.close, info)
        process = await anyio.open_process(
            _arguments(jail, command, info),
            stderr=subprocess.STDOUT,
            # Not by --setenv: anyone can read a command line, and a proxy's URL may hold a secret.
            env=jail.environment,
            pass_fds=[info],
            start_new_session=True,
        )
        stack.push_async_callback(_end, process, info)
        program = Jailed(process)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(program._listen, on_line)
                for path in jail.writable.values():
                    tasks.start_soon(_watch_room, path)
                yield program
                tasks.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            # Callers know nothing of these tasks, and expect their own errors back as they were.
            raise group.exceptions[0] from group.exceptions[0].__cause__


def _arguments(jail: Jail, command: Sequence[str], info: int) -> list[str]:
    program = f"/program/{command[0]}"
    argv = [
        *bubblewrap(),
        *("--info-fd", str(info), "--die-with-parent", "--hostname", "jail"),
        *([] if jail.network else ["--unshare-net"]),
        *system_software(),
    ]
    mounts = {
        "--dev-bind": {device: Path(device) for device in ("/dev/null", "/dev/urandom")},
        "--ro-bind": {program: require_program(command[0]), **jail.readable},
        "--bind": jail.writable,
    }
    for option, paths in mounts.items():
        for inside, outside in paths.items():
            # The parents that bwrap makes by itself are closed to other users.
            for parent in reversed(PurePath(inside).parents[:-1]):
                argv += ["--dir", str(parent)]
            argv += [option, str(outside.absolute()), inside]
    argv += run_as(jail_owner()[0])
    argv += [str(require_program("prlimit")), "--core=0", f"--data={MAX_MEMORY_BYTES}"]
    return [*argv, f"--fsize={jail.max_file_bytes}", "--", program, *command[1:]]


async def _watch_room(path: Path) -> None:
    while True:
        await to_thread.run_sync(require_room, path, 0)
        await anyio.sleep(_ROOM_POLL_S)


async def _end(process: Process, info: int) -> None:
    """bwrap leaves before the jail is empty. The jail's init is the last to go."""
    with anyio.move_on_after(_END_TIMEOUT_S, shield=True) as deadline:
        await end_process(process)
        # There is no record if bwrap ended before it let anything run.
        with suppress(ValueError, ProcessLookupError):
            init = os.pidfd_open(json.loads(os.pread(info, _MAX_INFO_BYTES, 0))["child-pid"])
            try:
                await anyio.wait_readable(init)
            finally:
                os.close(init)
    if deadline.cancelled_caught:
        raise not_ready(
            f"A jailed program was killed but had not ended after {_END_TIMEOUT_S} s. See whether "
            "a disk has stalled, then try again."
        )
