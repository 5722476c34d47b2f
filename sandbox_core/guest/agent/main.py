"""From the kernel's hand-over to serving the host."""

import gc
import os
import resource
import signal
import subprocess

from .loop import Loop
from .operations import Operations
from .procfs import write
from .protocol import GUEST_ADDRESS, HOST_ADDRESS, PREFIX_LENGTH
from .rebooting import offer_reboot
from .root import Root
from .transport import Transport

_SETTINGS = {
    # Its announcements would wake an idle machine for nothing.
    "net/ipv6/conf/eth0/disable_ipv6": "1",
    # The user `agent` can serve on any port, but cannot aim root's writes by a link in /tmp.
    "net/ipv4/ip_unprivileged_port_start": "0",
    "fs/protected_symlinks": "1",
    "fs/protected_hardlinks": "1",
    # The kernel's defaults are too low for file watchers, and for some databases and JVMs.
    "fs/inotify/max_user_watches": "524288",
    "fs/inotify/max_user_instances": "1024",
    "vm/max_map_count": "1048576",
}
_OPEN_FILES = 65536


def main() -> None:
    # The first process is immune to every signal for which it has no handler.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES, _OPEN_FILES))
    os.setgroups([])
    # The kernel hands unknown words of its command line to the first process as variables.
    line = os.environ["firecell_line"]  # noqa: SIM112
    root = Root(is_gvisor=line == "stdio")
    loop = Loop()
    if root.is_gvisor:
        offer_reboot(loop, root)
    else:
        _set_up_kernel()
    Transport(loop, line, Operations(loop, root))
    # A collection would write to every object so far, and so unshare pages between machines.
    gc.freeze()
    loop.run()


def _set_up_kernel() -> None:
    for name, value in _SETTINGS.items():
        write(f"/proc/sys/{name}", value)
    for arguments in (
        ("link", "set", "lo", "up"),
        ("address", "add", f"{GUEST_ADDRESS}/{PREFIX_LENGTH}", "dev", "eth0"),
        ("link", "set", "eth0", "up"),
        ("route", "add", "default", "via", HOST_ADDRESS),
    ):
        subprocess.run(("/usr/bin/busybox", "ip", *arguments), check=True)
    # By which the host gets back the memory that the guest has freed.
    subprocess.run(("/usr/bin/busybox", "modprobe", "virtio_balloon"), check=True)
