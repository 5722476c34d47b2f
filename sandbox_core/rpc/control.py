"""Finding, starting and stopping the daemon of a home.

Any client starts the daemon if none is running, and it would then have that client's cgroup, as
would its machines. So the daemon's unit names the systemd slice that holds the operator's limits
in FIRECELL_SLICE, and the home remembers.
"""

import os
import shutil
import signal
import subprocess
import sys

import anyio
from anyio import to_thread
from anyio.abc import UNIXSocketStream

from sandbox_core.errors import HostFaultError, not_ready
from sandbox_core.home import Home, cache_directory
from sandbox_core.system import unix
from sandbox_core.system.files import replace_whole
from sandbox_core.system.locks import try_lock
from sandbox_core.system.process import Process

_START_TIMEOUT_S = 40
_STOP_TIMEOUT_S = 900
_POLL_S = 0.02
_SLICE_RECORD = "daemon.slice"
# As in the daemon's unit. It hibernates its machines when it is told to stop.
_SCOPE_PROPERTIES = ("Delegate=yes", "TasksMax=infinity", "TimeoutStopSec=15min")


async def connect(home: Home) -> UNIXSocketStream | None:
    """None if no daemon is listening."""
    try:
        return await unix.connect(home.socket)
    except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError, BlockingIOError):
        return None
    except PermissionError:
        await to_thread.run_sync(home.create)  # Explains whose home it is.
        raise


async def connect_to_host(home: Home) -> UNIXSocketStream:
    """To the coordinator if this is a cluster's home, and otherwise to the daemon."""
    if not home.is_coordinator():
        return await connect_or_start(home)
    try:
        return await unix.connect(home.coordinator_socket)
    except (FileNotFoundError, ConnectionRefusedError, BlockingIOError):
        raise HostFaultError(
            "not_ready",
            "This home is that of a cluster's coordinator, which is not running. Start `firecell "
            "serve --cluster ADDRESS`. To use it as a single host again, move "
            f"{home.coordinator} away.",
        ) from None


async def connect_or_start(home: Home) -> UNIXSocketStream:
    """Many may do this at once. The home's lock lets one daemon stay, and the rest leave."""
    with anyio.move_on_after(_START_TIMEOUT_S):
        while (stream := await connect(home)) is None:
            if await to_thread.run_sync(_is_unowned, home):
                await _spawn(home)
            else:
                await anyio.sleep(_POLL_S)  # A daemon is starting, or stopping.
        return stream
    raise HostFaultError(
        "not_ready", f"The daemon is still starting or stopping. Call again, or see {home.log}."
    )


def _is_unowned(home: Home) -> bool:
    home.create()
    with try_lock(home.lock) as taken:
        return taken


async def _spawn(home: Home) -> None:
    """Return when the daemon listens, or has left to another. Only a failure prints anything."""
    # By these paths, which are absolute: the daemon does not share our directory.
    paths = {"FIRECELL_HOME": str(home.path), "FIRECELL_CACHE": str(cache_directory())}
    launcher = await to_thread.run_sync(_in_slice, home)
    started = await anyio.run_process(
        # -P keeps a package in the current directory from standing in for one of ours.
        [*launcher, sys.executable, "-P", "-m", "sandbox_core"],
        stdin=subprocess.DEVNULL,
        stderr=subprocess.STDOUT,
        env={**os.environ, **paths},
        cwd="/",
        check=False,
        start_new_session=True,
    )
    if started.stdout or started.returncode != 0:
        why = started.stdout.decode(errors="replace").strip() or f"See {home.log}."
        why += f" {_slice_remedy(home)}" if launcher else ""
        raise HostFaultError("not_ready", f"The daemon could not start. {why}")


def _in_slice(home: Home) -> list[str]:
    """Blocks. The words to put before the daemon's command, if any."""
    record = home.path / _SLICE_RECORD
    try:
        name = record.read_text("utf-8", "replace").strip() if record.exists() else None
        if own := os.environ.get("FIRECELL_SLICE"):
            if own != name:
                replace_whole(record, f"{own}\n".encode())
            return []
    except OSError as error:
        raise HostFaultError("not_ready", f"Cannot use {record}: {error.strerror}.") from error
    if name is None:
        return []
    if (program := shutil.which("systemd-run")) is None:
        raise HostFaultError("not_ready", f"systemd-run is not installed. {_slice_remedy(home)}")
    properties = [f"--property={each}" for each in _SCOPE_PROPERTIES]
    return [program, "--scope", "--quiet", "--collect", f"--slice={name}", *properties, "--"]


def _slice_remedy(home: Home) -> str:
    return (
        "This home's daemon belongs in a systemd slice: run `systemctl restart firecell-daemon`, "
        f"or remove {home.path / _SLICE_RECORD} to do without its limits."
    )


def find_daemon(home: Home) -> Process | None:
    """Blocks. Works whatever the daemon's release, and whether or not it answers."""
    return Process.recorded_in(home.lock)


async def stop(home: Home) -> bool:
    """Have the daemon hibernate its machines and end. Returns whether there was one."""
    daemon = await to_thread.run_sync(find_daemon, home)
    if daemon is None:
        return False
    try:
        daemon.send(signal.SIGTERM)
        with anyio.move_on_after(_STOP_TIMEOUT_S):
            await daemon.wait()
            return True
    finally:
        daemon.close()
    raise not_ready(f"The daemon (pid {daemon.pid}) has not stopped yet. See {home.log}.")
