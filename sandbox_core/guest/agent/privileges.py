"""Whether a file can make the user `agent` root, as sudo does.

It is decided by the mounts, which unlike `no_new_privs` also bind the processes that run already
and those that systemd starts. `nosuid` turns off setuid, setgid and file capabilities, and `nodev`
any device that an image has among its files.
"""

import os
import traceback
from contextlib import suppress

from . import libc
from .protocol import RefusedError
from .root import DISK, QUIET, Root

# For the next boot, in which systemd runs programs before the host has said anything.
_FORBIDDEN = f"{DISK}/no-root"
_REMOUNT = libc.MS_REMOUNT | libc.MS_BIND | libc.MS_NOATIME


class Privileges:
    def __init__(self, root: Root) -> None:
        self._root = root
        self.allow_root = True
        if os.path.exists(_FORBIDDEN):
            self.set(allow_root=False)

    def set(self, *, allow_root: bool) -> None:
        if allow_root == self.allow_root:
            return
        with self._root:
            libc.mount("", "/", flags=_REMOUNT | (0 if allow_root else QUIET))
        if not allow_root:
            _forbid_in_every_namespace(self._root)
        self.allow_root = allow_root
        with suppress(OSError):  # A full disk must not keep the machine from being used.
            (os.unlink if allow_root else os.mknod)(_FORBIDDEN)
            libc.sync_filesystem(DISK)


def _forbid_in_every_namespace(root: Root) -> None:
    """A service can have its own copy of the mounts. A child goes there, so that we stay here."""
    pid = os.fork()
    if pid == 0:
        try:
            for namespace in _open_mount_namespaces():
                libc.setns(namespace, libc.CLONE_NEWNS)
                if root.is_gvisor:  # It cannot change a whole tree at once.
                    libc.mount("", "/", flags=_REMOUNT | QUIET)
                else:
                    libc.forbid_setuid_below("/")
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    if os.waitpid(pid, 0)[1] != 0:
        raise RefusedError("fault", "setuid programs could not be turned off")


def _open_mount_namespaces() -> list[int]:
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        # It may have ended, which the kernel reports in any of these ways.
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            path = f"/proc/{pid}/ns/mnt"
            if (name := os.readlink(path)) not in found:
                found[name] = os.open(path, os.O_RDONLY)
    return list(found.values())
