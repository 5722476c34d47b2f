"""The user's root filesystem, which the agent builds and then stays out of.

The overlay is mounted on top of `/`, so for commands it is the true root of the mount namespace
and not a chroot, in which the kernel would refuse them user namespaces. It is the agent that is
left behind, on its read-only disk, where nothing that a command deletes can reach it.
"""

import json
import os
from contextlib import suppress
from typing import NamedTuple

from . import libc
from .protocol import HOMES, IMAGE_SETTINGS, TOOLS, USER_IDS

DISK = "/disk"
IMAGE = "/image"
UPPER = f"{DISK}/upper"
# The overlay once more, with nothing mounted in it.
MERGED = "/machine"
# gVisor must be given one directory of the host. It is empty.
UNUSED_MOUNT = "/home"
CGROUPS = "/sys/fs/cgroup"

_OVERLAY = f"lowerdir={IMAGE},upperdir={UPPER},workdir={DISK}/work"
QUIET = libc.MS_NOSUID | libc.MS_NODEV
_SYSTEM_MOUNTS = (
    ("sys", "sysfs", QUIET, ""),
    ("dev", "devtmpfs", libc.MS_NOSUID, ""),
    ("dev/pts", "devpts", libc.MS_NOSUID, "gid=5,mode=620,ptmxmode=666"),
    # Files here take memory that no kill gives back, so they cannot have all of it.
    ("dev/shm", "tmpfs", QUIET, "size=40%"),
    ("run", "tmpfs", QUIET, "size=10%,mode=755"),
)
# Docker's storage is overlays, which cannot lie on an overlay.
_ON_PLAIN_DISK = ("docker", "containerd")
_MODULES = "/usr/lib/modules"
# A file that the recipes write, and the one that an import does. `image build` leaves both alone.
_STAMPS = ("/etc/profile.d/venv.sh", IMAGE_SETTINGS)
_DEVICE_LINKS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}


class Image(NamedTuple):
    """What an image says of itself."""

    env: dict[str, str]
    cwd: str | None
    systemd: bool
    # Files that are newer than this were not part of what firecell built or imported.
    made_at: float


def _read_image() -> Image:
    settings = {}
    with suppress(FileNotFoundError), open(IMAGE + IMAGE_SETTINGS, "rb") as file:
        settings = json.load(file)
    stamps = [IMAGE + path for path in _STAMPS if os.path.exists(IMAGE + path)]
    made_at = os.stat(stamps[0]).st_ctime if stamps else 0
    return Image(
        settings.get("env", {}), settings.get("cwd"), settings.get("systemd", False), made_at
    )


class Root:
    def __init__(self, *, is_gvisor: bool) -> None:
        self.is_gvisor = is_gvisor
        if not is_gvisor:  # Which starts with all these mounted.
            libc.mount("proc", "/proc", "proc")
            libc.mount("sysfs", "/sys", "sysfs")
            libc.mount("/dev/vdc", IMAGE, "squashfs", libc.MS_RDONLY)
            # Zeroing the inode tables in the background would fill a sparse disk with nothing.
            # With `discard`, the host gets back the room of what is deleted.
            libc.mount("/dev/vdd", DISK, "ext4", libc.MS_NOATIME, "noinit_itable,discard")
        libc.mount("cgroup2", CGROUPS, "cgroup2")
        self.image = _read_image()
        is_first_boot = not os.path.exists(UPPER)
        for name in ("upper", "work"):
            os.makedirs(f"{DISK}/{name}", exist_ok=True)
        # gVisor needs no option to rename a directory of the image.
        options = _OVERLAY if is_gvisor else f"{_OVERLAY},redirect_dir=on"
        libc.mount("overlay", "/machine", "overlay", libc.MS_NOATIME, options)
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
            libc.mount("proc", "/machine/proc", "proc", QUIET)
            _bind(CGROUPS, CGROUPS)
            libc.mount("", f"/machine{CGROUPS}", flags=libc.READ_ONLY_BIND)
        for name, suffix in _DEVICE_LINKS.items():
            with suppress(FileExistsError):
                os.symlink(f"/proc/self/fd{suffix}", f"/machine/dev/{name}")

        # Held open, because root in the guest can delete their names.
        self.null = os.open("/dev/null", os.O_RDWR)
        self.terminals = os.open("/machine/dev/pts", os.O_PATH)
        self._own = os.open("/", os.O_PATH)
        self._users = os.open("/machine", os.O_PATH)
        libc.mount("/machine", "/", flags=libc.MS_MOVE)
        libc.mount(f"/proc/self/fd/{self._users}", MERGED, flags=libc.MS_BIND)
        with self:
            self.bash = "/bin/bash" if os.access("/bin/bash", os.X_OK) else f"{TOOLS}/bash"
            if is_first_boot:
                _add_missing(self.image, self.bash)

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


def _add_missing(image: Image, bash: str) -> None:
    """What an image for containers may lack: the users, their homes, and the usual directories."""
    for path, mode, user in (
        ("/etc", 0o755, "root"),
        ("/tmp", 0o1777, "root"),  # noqa: S108
        (HOMES["root"], 0o700, "root"),
        (HOMES["agent"], 0o700, "agent"),
        (image.cwd or "/", 0o755, "agent"),
    ):
        with suppress(OSError):  # Most often because it is there.
            os.makedirs(path)
            os.chmod(path, mode)
            os.chown(path, USER_IDS[user], USER_IDS[user])
    for user, uid in USER_IDS.items():
        _add_entry("/etc/passwd", user, f"*:{uid}:{uid}::{HOMES[user]}:{bash}")
        _add_entry("/etc/group", user, f"x:{uid}:")


def _add_entry(path: str, name: str, fields: str) -> None:
    """First, since the image may have another name for the same id."""
    entries = b""
    with suppress(OSError), open(path, "rb") as file:
        entries = file.read()
    if f"\n{name}:".encode() not in b"\n" + entries:
        with suppress(OSError), open(path, "wb") as rewritten:
            rewritten.write(f"{name}:{fields}\n".encode() + entries)
