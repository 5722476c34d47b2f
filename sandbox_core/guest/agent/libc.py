"""The calls that Python's standard library lacks."""

import ctypes
import functools
import os
from collections.abc import Mapping, Sequence

MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_NOEXEC = 8
MS_REMOUNT = 32
MS_NOATIME = 1024
MS_BIND = 4096
MS_MOVE = 8192
MS_REC = 16384
MS_PRIVATE = 1 << 18
MS_SHARED = 1 << 20
READ_ONLY_BIND = MS_BIND | MS_REMOUNT | MS_RDONLY

CLONE_NEWNS = 0x00020000
CLONE_NEWCGROUP = 0x02000000
CLONE_NEWUTS = 0x04000000
CLONE_NEWIPC = 0x08000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

_libc = ctypes.CDLL(None, use_errno=True)

_MOUNT_ATTR_NOSUID = 2
_AT_FDCWD = -100
_AT_RECURSIVE = 0x8000
_RB_AUTOBOOT = 0x01234567
_SYS_PIDFD_GETFD = 438
_MAX_HANDLE_BYTES = 128
_SIGSET_BYTES = 128
_NO_SIGNALS = bytes(_SIGSET_BYTES)
_ALL_SIGNALS = b"\xff" * _SIGSET_BYTES
# Larger than glibc's posix_spawnattr_t and posix_spawn_file_actions_t, which are opaque.
_Opaque = ctypes.c_char * 1024
_SPAWN_FLAGS = 0x01 | 0x04 | 0x08 | 0x80 | 0x100  # RESETIDS SETSIGDEF SETSIGMASK SETSID SETCGROUP


def check(result: int, name: str) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), name)
    return result


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = (os.fsencode(source), os.fsencode(target), kind.encode())
    check(_libc.mount(*names, ctypes.c_ulong(flags), options.encode()), target)


def forbid_setuid_below(target: str) -> None:
    attributes = (ctypes.c_uint64 * 4)(_MOUNT_ATTR_NOSUID)
    where = (_AT_FDCWD, os.fsencode(target), _AT_RECURSIVE)
    size = ctypes.c_size_t(ctypes.sizeof(attributes))
    check(_libc.mount_setattr(*where, attributes, size), target)


def unshare(flags: int) -> None:
    check(_libc.unshare(flags), "unshare")


def setns(process: int, flags: int) -> None:
    check(_libc.setns(process, flags), "setns")


def sync_filesystem(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        check(_libc.syncfs(descriptor), "syncfs")
    finally:
        os.close(descriptor)


def reboot() -> None:
    check(_libc.reboot(_RB_AUTOBOOT), "reboot")


def pidfd_getfd(process: int, descriptor: int) -> int:
    return check(_libc.syscall(_SYS_PIDFD_GETFD, process, descriptor, 0), "pidfd_getfd")


def signalfd(number: int) -> int:
    mask = (1 << (number - 1)).to_bytes(_SIGSET_BYTES, "little")
    return check(_libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC), "signalfd")


def spawn(
    argv: Sequence[str],
    environment: Mapping[str, str],
    cwd: str,
    cgroup: int,
    descriptors: Mapping[int, int],
    terminal: str | None,
) -> int:
    """Start a program in a new session and in `cgroup`, as the caller's *real* user.

    `subprocess` would have to fork the agent to change user or cgroup, and a fork costs more
    than most commands. posix_spawn copies nothing, and the child is born in its cgroup.
    """
    actions, pid = _Opaque(), ctypes.c_int()
    _libc.posix_spawn_file_actions_init(actions)
    try:
        if terminal is not None:
            # Opening it, as a session's leader, makes it the controlling terminal.
            _libc.posix_spawn_file_actions_addopen(actions, 0, terminal.encode(), os.O_RDWR, 0)
            descriptors = {1: 0, 2: 0, **descriptors}
        for target, source in descriptors.items():
            _libc.posix_spawn_file_actions_adddup2(actions, source, target)
        _libc.posix_spawn_file_actions_addchdir_np(actions, os.fsencode(cwd))
        number = _libc.posix_spawn(
            ctypes.byref(pid),
            os.fsencode(argv[0]),
            actions,
            _attributes(cgroup),
            _strings(argv),
            _variables(tuple(environment.items())),
        )
    finally:
        _libc.posix_spawn_file_actions_destroy(actions)
    if number != 0:
        raise OSError(number, os.strerror(number))
    return pid.value


# These two are nearly always as they were for the last command.
@functools.lru_cache(maxsize=1)
def _attributes(cgroup: int) -> "ctypes.Array[ctypes.c_char]":
    attributes = _Opaque()
    _libc.posix_spawnattr_init(attributes)
    _libc.posix_spawnattr_setflags(attributes, _SPAWN_FLAGS)
    _libc.posix_spawnattr_setsigmask(attributes, _NO_SIGNALS)
    _libc.posix_spawnattr_setsigdefault(attributes, _ALL_SIGNALS)
    _libc.posix_spawnattr_setcgroup_np(attributes, cgroup)
    return attributes


@functools.lru_cache(maxsize=1)
def _variables(items: tuple[tuple[str, str], ...]) -> "ctypes.Array[ctypes.c_char_p]":
    return _strings([f"{name}={value}" for name, value in items])


def _strings(items: Sequence[str]) -> "ctypes.Array[ctypes.c_char_p]":
    encoded = [item.encode("utf-8", "surrogateescape") for item in items]
    return (ctypes.c_char_p * (len(items) + 1))(*encoded, None)


def fanotify(init_flags: int, mark_flags: int, mask: int, path: str) -> int:
    descriptor = check(_libc.fanotify_init(init_flags, os.O_RDONLY), "fanotify_init")
    arguments = (mark_flags, ctypes.c_uint64(mask), _AT_FDCWD, os.fsencode(path))
    check(_libc.fanotify_mark(descriptor, *arguments), path)
    return descriptor


def inotify() -> int:
    return check(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), "inotify_init1")


def inotify_watch(descriptor: int, path: str, mask: int) -> int | None:
    """None if there is no such directory."""
    watch: int = _libc.inotify_add_watch(descriptor, os.fsencode(path), mask)
    return None if watch < 0 else watch


def file_handle(path: str) -> bytes | None:
    """What names a file however it moves, and is never another's. None if there is no file."""
    buffer = ctypes.create_string_buffer(
        _MAX_HANDLE_BYTES.to_bytes(4, "little"), 8 + _MAX_HANDLE_BYTES
    )
    if _libc.name_to_handle_at(
        _AT_FDCWD, os.fsencode(path), buffer, ctypes.byref(ctypes.c_int()), 0
    ):
        return None
    return buffer.raw[8 : 8 + int.from_bytes(buffer.raw[:4], "little")]
