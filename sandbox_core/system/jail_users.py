"""Who a jailed program runs as."""

import fcntl
import os

# Above the ranges that distributions give to users, services and containers.
_FIRST_UID = 1_900_000_000
_NS_GET_USERNS = 0xB701


def jail_uid(pid: int) -> int:
    """Under root, each jail has a uid that no other running process has, whatever its home."""
    return os.geteuid() or _FIRST_UID + pid


def jail_owner() -> tuple[int, int]:
    """The uid and gid of a jailed program. It can write only to what it owns."""
    if os.geteuid() != 0:
        return os.geteuid(), os.getegid()
    # This process runs no guest, so no guest's jail has the uid that goes with its pid.
    uid = jail_uid(os.getpid())
    return uid, uid


def owner_of(namespace: int) -> int:
    """A new descriptor of the user namespace that owns it."""
    return fcntl.ioctl(namespace, _NS_GET_USERNS)
