"""The user's root filesystem, which the agent builds and then stays out of.

The overlay is mounted on top of `/`, so for commands it is the true root of the mount namespace
and not a chroot, in which the kernel would refuse them user namespaces. It is the agent that is
left behind, on its read-only disk, where nothing that a command deletes can reach it.
"""

import os

from . import image, libc
from .protocol import TOOLS

DISK = "/disk"
IMAGE = "/image"
UPPER = f"{DISK}/upper"
# The overlay once more, with nothing mounted in it.
MERGED = "/machine"
CGROUPS = "/sys/fs/cgroup"

_OVERLAY = f"lowerdir={IMAGE},upperdir={UPPER},workdir={DISK}/work,redirect_dir=on"
_QUIET = libc.MS_NOSUID | libc.MS_NODEV
_SYSTEM_MOUNTS = (
    ("sys", "sysfs", _QUIET, ""),
    ("dev", "devtmpfs", libc.MS_NOSUID, ""),
    ("dev/pts", "devpts", libc.MS_NOSUID, "gid=5,mode=620,ptmxmode=666"),
    # Files here take memory that no kill gives back, so they cannot have all of it.
    ("dev/shm", "tmpfs", _QUIET, "size=40%"),
    ("run", "tmpfs", _QUIET, "size=10%,mode=755"),
)
# Docker's storage is overlays, which cannot lie on an overlay.
_ON_PLAIN_DISK = ("docker", "containerd")
_MODULES = "/usr/lib/modules"
_DEVICE_LINKS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}


class Root:
    def __init__(self) -> None:
        libc.mount("proc", "/proc", "proc")
        libc.mount("sysfs", "/sys", "sysfs")
        libc.mount("cgroup2", CGROUPS, "cgroup2")
        libc.mount("/dev/vdc", IMAGE, "squashfs", libc.MS_RDONLY)
        # Zeroing the inode tables in the background would fill a sparse disk with nothing.
        libc.mount("/dev/vdd", DISK, "ext4", libc.MS_NOATIME, "noinit_itable")
        self.image = image.read_settings(IMAGE)
        is_first_boot = not os.path.exists(UPPER)
        for name in ("upper", "work"):
            os.makedirs(f"{DISK}/{name}", exist_ok=True)
        libc.mount("overlay", "/machine", "overlay", libc.MS_NOATIME, _OVERLAY)
        for name, kind, flags, options in _SYSTEM_MOUNTS:
            os.makedirs(f"/machine/{name}", exist_ok=True)
            libc.mount(kind, f"/machine/{name}", kind, flags, options)
        _bind("/tools", TOOLS)
        if self.image.systemd:  # It mounts /proc and the cgroups, as its namespaces have them.
            _bind(_MODULES, _MODULES)
            for name in _ON_PLAIN_DISK:
                os.makedirs(f"{DISK}/{name}", mode=0o710, exist_ok=True)
                _bind(f"{DISK}/{name}", f"/var/lib/{name}")
        else:
            os.makedirs("/machine/proc", exist_ok=True)
            libc.mount("proc", "/machine/proc", "proc", _QUIET)
            _bind(CGROUPS, CGROUPS)
            read_only = libc.MS_BIND | libc.MS_REMOUNT | libc.MS_RDONLY
            libc.mount("", f"/machine{CGROUPS}", flags=read_only)
        for name, suffix in _DEVICE_LINKS.items():
            os.symlink(f"/proc/self/fd{suffix}", f"/dev/{name}")

        # Held open, because root in the guest can delete their names.
        self.null = os.open("/dev/null", os.O_RDWR)
        self.terminals = os.open("/machine/dev/pts", os.O_PATH)
        self._own = os.open("/", os.O_PATH)
        self._users = os.open("/machine", os.O_PATH)
        libc.mount("/machine", "/", flags=libc.MS_MOVE)
        libc.mount(f"/proc/self/fd/{self._users}", MERGED, flags=libc.MS_BIND)
        with self:
            self.bash = image.find_bash()
            if is_first_boot:
                image.add_missing(self.image)

    def enter(self) -> None:
        """See the user's root, for good or for a `with` block. Import nothing meanwhile."""
        os.fchdir(self._users)
        os.chroot(".")

    __enter__ = enter

    def __exit__(self, *error: object) -> None:
        os.fchdir(self._own)
        os.chroot(".")


def _bind(source: str, in_users_root: str) -> None:
    os.makedirs(f"/machine{in_users_root}", exist_ok=True)
    libc.mount(source, f"/machine{in_users_root}", flags=libc.MS_BIND)
