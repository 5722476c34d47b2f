"""Stands in for a daemon that has died, so that no guest runs on for ever.

It ends each guest when its machine expires, and at once if it is no machine's. It leaves the
home to the next daemon. It ends when that daemon listens, or no guest is left.
"""

import math
import sqlite3
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

from sandbox_core.engines.bundle import Bundle
from sandbox_core.engines.process import GuestProcess
from sandbox_core.home import Home
from sandbox_core.rpc.control import find_daemon
from sandbox_core.system import unix

# For a machine that never expires, which then comes back from its disk.
MAX_UNATTENDED_S = 24 * 3600
_LOOK_S = 0.5
# A run's machine that still holds its work gets as long, since a daemon would have kept it.
_EXPIRIES = """
SELECT bundle, CASE WHEN json_extract(permissions, '$.run.holds_work')
    THEN max(expires_at, ?) ELSE expires_at END
FROM machines
"""


def keep_watch(home: Home, dead_daemon_pid: int, max_unattended_s: float) -> None:
    # Held from one look to the next, so that deleting the home does not hide them.
    guests: dict[str, GuestProcess] = {}
    last_resort = time.time() + max_unattended_s
    while True:
        # In this order: if there is no daemon after all that, then none has changed any of it.
        _find_new(home, guests)
        expiries = _expiries(home, last_resort)
        if not _has_new_daemon(home, dead_daemon_pid):
            for name, guest in guests.items():
                expires_at = math.inf if expiries is None else expiries.get(name, 0)
                if time.time() >= (last_resort if expires_at == math.inf else expires_at):
                    guest.kill_nowait()
        elif unix.is_listening(home.socket):
            return
        for name in [name for name, guest in guests.items() if not guest.alive]:
            guests[name].release()
            guests.pop(name).remove_cgroups()
        if not guests:
            return
        time.sleep(_LOOK_S)


def count_guests(home: Home) -> int:
    guests: dict[str, GuestProcess] = {}
    _find_new(home, guests)
    for guest in guests.values():
        guest.release()
    return len(guests)


def _find_new(home: Home, guests: dict[str, GuestProcess]) -> None:
    with suppress(OSError):
        for path in home.bundles.iterdir():
            if path.name not in guests and (found := GuestProcess.find(Bundle(path))).pid:
                guests[path.name] = found


def _expiries(home: Home, last_resort: float) -> dict[str, float] | None:
    """By bundle. None if the store is there and cannot be read."""
    try:
        with closing(sqlite3.connect(f"{home.store.as_uri()}?mode=ro", uri=True)) as db:
            return dict(db.execute(_EXPIRIES, (last_resort,)))
    except sqlite3.Error:
        return None if home.store.exists() else {}


def _has_new_daemon(home: Home, dead_pid: int) -> bool:
    if (daemon := find_daemon(home)) is None:
        return False
    daemon.close()
    return daemon.pid != dead_pid  # That one may be in its last moments.


if __name__ == "__main__":
    keep_watch(Home(Path(sys.argv[1])), int(sys.argv[2]), MAX_UNATTENDED_S)
