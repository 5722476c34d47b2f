"""Keeping every daemon of a home in the systemd slice that holds the operator's limits.

Any client starts the daemon if none is running, and it would then have that client's cgroup, as
would its machines. So the daemon's unit names its slice in FIRECELL_SLICE, and the home remembers.
"""

import os
from pathlib import Path

from sandbox_core.errors import HostFaultError
from sandbox_core.home import Home
from sandbox_core.system.files import replace_whole
from sandbox_core.system.programs import find_program

# As in the daemon's unit. It hibernates its machines when it is told to stop.
_PROPERTIES = ("Delegate=yes", "TasksMax=infinity", "TimeoutStopSec=15min")


def launcher(home: Home) -> list[str]:
    """Blocks. The words to put before the daemon's command, if any."""
    record = _record(home)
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
    if (program := find_program("systemd-run")) is None:
        raise HostFaultError("not_ready", f"systemd-run is not installed. {remedy(home)}")
    properties = [f"--property={each}" for each in _PROPERTIES]
    return [str(program), "--scope", "--quiet", "--collect", f"--slice={name}", *properties, "--"]


def remedy(home: Home) -> str:
    return (
        "This home's daemon belongs in a systemd slice: run `systemctl restart firecell-daemon`, "
        f"or remove {_record(home)} to do without its limits."
    )


def _record(home: Home) -> Path:
    return home.path / "daemon.slice"
