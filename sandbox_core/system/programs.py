"""Finding and running the host's programs. No shell is ever involved."""

import os
import shutil
import signal
import subprocess
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import anyio
from anyio.abc import Process

from sandbox_core.concurrency.progress import Progress, ignore_progress
from sandbox_core.errors import not_ready

# Desktop MCP clients start servers with a bare PATH, and a user's PATH often lacks sbin.
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
KEPT_LINES = 12
_MAX_LINE_BYTES = 500
# Between asking a program to end and killing it.
CLEAN_UP_S = 15


def _search_path() -> str:
    return f"{SYSTEM_PATH}:{os.environ.get('PATH', '')}".rstrip(":")


def network_settings() -> dict[str, str]:
    """All that a program inherits. The rest could end up in an image, or change how it is built."""
    names = ("http_proxy", "https_proxy", "no_proxy", "ssl_cert_file", "ssl_cert_dir")
    return {name: value for name, value in os.environ.items() if name.lower() in names}


def find_program(name: str) -> Path | None:
    found = shutil.which(name, path=_search_path())
    return Path(found) if found else None


def require_program(name: str) -> Path:
    found = find_program(name)
    if found is None:
        raise not_ready(f"`{name}` is not installed. Run `firecell setup`.")
    return found


async def run_program(
    command: Sequence[str | Path],
    *,
    timeout_s: float,
    stdin: Path = Path(os.devnull),
    environment: Mapping[str, str] | None = None,
    on_line: Progress = ignore_progress,
) -> str:
    """Run a program to its end and return the last lines that it printed.

    Failing or overrunning is a `not_ready` error that quotes those lines. On cancellation the
    program and its children are ended.
    """
    name = Path(command[0]).name
    program = require_program(os.fspath(command[0]))
    lines: deque[str] = deque(maxlen=KEPT_LINES)
    with open(os.open(stdin, os.O_RDONLY), "rb") as source:  # noqa: ASYNC230 (never read here)
        process = await anyio.open_process(
            [program, *command[1:]],
            stdin=source,
            stderr=subprocess.STDOUT,
            env={**network_settings(), "PATH": _search_path(), **(environment or {})},
            start_new_session=True,
        )
    try:
        with anyio.move_on_after(timeout_s) as deadline:
            await read_lines(process, lines, on_line)
            await process.wait()
    finally:
        with anyio.CancelScope(shield=True):
            await end_process(process)
    output = "\n".join(lines)
    if deadline.cancelled_caught:
        raise not_ready(f"`{name}` took over {timeout_s:.0f} s:\n{output}")
    if process.returncode != 0:
        raise not_ready(f"`{name}` failed ({process.returncode}):\n{output}")
    return output


async def capture_program(
    command: Sequence[str | Path],
    *,
    environment: Mapping[str, str],
    timeout_s: float,
    max_bytes: int,
    with_errors: bool = False,
) -> str | None:
    """All that a program prints when run in / with only `environment`, or None if it fails.

    No reason is given, because what it printed may hold a password. `with_errors` adds what it
    prints on stderr, and takes any exit status.
    """
    try:
        process = await anyio.open_process(
            command,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT if with_errors else subprocess.DEVNULL,
            cwd="/",
            env=environment,
            start_new_session=True,
        )
    except (OSError, ValueError):
        return None
    assert process.stdout is not None
    output = bytearray()
    try:
        with anyio.move_on_after(timeout_s):
            async for chunk in process.stdout:
                output += chunk
                if len(output) > max_bytes:
                    return None
            if await process.wait() == 0 or with_errors:
                return output.decode(errors="replace")
    finally:
        with anyio.CancelScope(shield=True):
            await end_process(process)
    return None


async def read_lines(process: Process, lines: deque[str], on_line: Progress) -> None:
    assert process.stdout is not None
    rest = b""
    async for chunk in process.stdout:
        *complete, rest = (rest + chunk).split(b"\n")
        rest = rest[:_MAX_LINE_BYTES]
        for line in complete:
            if text := line[:_MAX_LINE_BYTES].decode(errors="replace").strip():
                lines.append(text)
                await on_line(text)
    if rest.strip():
        lines.append(rest.decode(errors="replace").strip())


async def end_process(process: Process) -> None:
    """Ask first, so that a program can undo its mounts and temporary files."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        with anyio.move_on_after(CLEAN_UP_S):
            await process.wait()
    # Its children can outlive it. While one does, the group's id cannot be anyone else's.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    await process.aclose()
