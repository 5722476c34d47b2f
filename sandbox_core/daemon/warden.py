"""Stands in for a daemon that has died, so that no VMM runs on for ever.

It ends each VMM when its machine expires, and at once if it is no machine's. It leaves the
home to the next daemon. It ends when that daemon listens, or no VMM is left.
"""

import math
import sqlite3
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from signal import SIGKILL

from sandbox_core.engines import cgroups
from sandbox_core.engines.bundle import Bundle
from sandbox_core.engines.vmm import find_process
from sandbox_core.home import Home
from sandbox_core.rpc.control import find_daemon
from sandbox_core.system import unix
from sandbox_core.system.process import Process

# For a machine that never expires, which then comes back from its disk.
MAX_UNATTENDED_S = 24 * 3600
_LOOK_S = 0.5


def keep_watch(home: Home, dead_daemon_pid: int, max_unattended_s: float) -> None:
    # Held from one look to the next, so that deleting the home does not hide them.
    vmms: dict[str, Process] = {}
    limits: dict[str, list[Path]] = {}
    last_resort = time.time() + max_unattended_s
    while True:
        # In this order: if there is no daemon after all that, then none has changed any of it.
        _find_new(home, vmms, limits)
        expiries = _expiries(home)
        if not _has_new_daemon(home, dead_daemon_pid):
            for name, vmm in vmms.items():
                expires_at = math.inf if expiries is None else expiries.get(name, 0)
                if time.time() >= (last_resort if expires_at == math.inf else expires_at):
                    vmm.send(SIGKILL)
        elif unix.is_listening(home.socket):
            return
        for name in [name for name, vmm in vmms.items() if not vmm.alive]:
            vmms.pop(name).close()
            cgroups.remove(limits.pop(name))
        if not vmms:
            return
        time.sleep(_LOOK_S)


def _find_new(home: Home, vmms: dict[str, Process], limits: dict[str, list[Path]]) -> None:
    with suppress(OSError):
        for path in home.bundles.iterdir():
            if path.name not in vmms and (process := find_process(Bundle(path))):
                vmms[path.name], limits[path.name] = process, cgroups.of(Bundle(path))


def _expiries(home: Home) -> dict[str, float] | None:
    """By bundle. None if the store is there and cannot be read."""
    try:
        with closing(sqlite3.connect(f"{home.store.as_uri()}?mode=ro", uri=True)) as db:
            return dict(db.execute("SELECT bundle, expires_at FROM machines"))
    except sqlite3.Error:
        return None if home.store.exists() else {}


def _has_new_daemon(home: Home, dead_pid: int) -> bool:
    if (daemon := find_daemon(home)) is None:
        return False
    daemon.close()
    return daemon.pid != dead_pid  # That one may be in its last moments.


if __name__ == "__main__":
    keep_watch(Home(Path(sys.argv[1])), int(sys.argv[2]), MAX_UNATTENDED_S)
