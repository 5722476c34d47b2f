"""Runs an image's systemd as the first process of a pid namespace, which commands join.

The agent stays outside it, where no `kill -9 -1` and no shutdown reaches. systemd's cgroups lie
within that of all jobs, so its services and containers share their limit on memory, and are frozen
with them for a save.
"""

import os
import select
import signal
import socket
import time
import traceback
from contextlib import suppress
from typing import NoReturn

from . import libc
from .containers import set_up_containers
from .loop import Loop
from .root import CGROUPS, QUIET, Root
from .setup import ENVIRONMENT

_COMMAND = ("/sbin/init", "--show-status=no", "--log-target=journal")
_NOTIFY = "firecell-systemd"
# A unit that hangs at boot must not keep the machine from being repaired.
_BOOT_WAIT_S = 90


def start_systemd(loop: Loop, root: Root, cgroup: str) -> None:
    """Returns when its units have started. Every later child of the agent is in its namespace."""
    set_up_containers(root, ENVIRONMENT)  # Docker restarts some before the host has said anything.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
        notices.bind(f"\0{_NOTIFY}")
        libc.unshare(libc.CLONE_NEWPID)
        pid = os.fork()
        if pid == 0:
            _become_systemd(root, cgroup)
        ended = os.pidfd_open(pid)
        loop.watch(ended, select.EPOLLIN, _reboot)
        deadline = time.monotonic() + _BOOT_WAIT_S
        while (left_s := deadline - time.monotonic()) > 0:
            ready, _, _ = select.select([notices.fileno(), ended], [], [], left_s)
            if ready != [notices.fileno()] or b"READY=1" in notices.recv(4096).split():
                break


def _become_systemd(root: Root, cgroup: str) -> NoReturn:
    try:
        with open(f"{cgroup}/cgroup.procs", "w", encoding="ascii") as file:
            file.write("0")
        libc.unshare(libc.CLONE_NEWCGROUP)
        root.enter()
        libc.mount("proc", "/proc", "proc", QUIET)
        libc.mount("cgroup2", CGROUPS, "cgroup2", QUIET)
        libc.mount("", "/", flags=libc.MS_REC | libc.MS_SHARED)
        os.setsid()
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        # As a container's, it leaves devices alone, and ends instead of stopping the kernel.
        environment = {"container": "firecell", "NOTIFY_SOCKET": f"@{_NOTIFY}"}
        os.execve(_COMMAND[0], _COMMAND, environment)  # noqa: S606 (no shell is the point)
    except BaseException:
        with suppress(Exception):
            traceback.print_exc()
    os._exit(1)


def _reboot() -> None:
    """Also after `poweroff`: a machine with no processes could do nothing else."""
    os.sync()
    libc.reboot()
