"""`reboot` for gVisor, which lacks that call. The host keeps the files, and boots it anew."""

import os
import select
import signal
from typing import NoReturn

from . import libc
from .loop import Loop
from .procfs import write
from .protocol import REBOOT_LINE, SETUP_DIRECTORY, TOOLS
from .root import CGROUPS, Root

_SCRIPT = f"{SETUP_DIRECTORY}/reboot"
# Only root may signal the agent.
_TEXT = f"#!{TOOLS}/sh\nkill -PWR 1 && exec {TOOLS}/sleep 600\n"


def offer_reboot(loop: Loop, root: Root) -> None:
    with root:
        write(_SCRIPT, _TEXT)
        os.chmod(_SCRIPT, 0o755)  # noqa: S103 (as any program)
        libc.mount(_SCRIPT, f"{TOOLS}/reboot", flags=libc.MS_BIND)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPWR})
    loop.watch(libc.signalfd(signal.SIGPWR), select.EPOLLIN, _reboot)


def _reboot() -> NoReturn:
    write(f"{CGROUPS}/jobs/cgroup.kill", "1")
    # Where the host looks, whatever else has been printed to its log.
    os.pwrite(2, REBOOT_LINE, os.fstat(2).st_size - len(REBOOT_LINE))
    while True:
        signal.pause()
