"""Jails that the launcher makes by itself. This runs in its children.

One is for a static program that must keep some capabilities, which count only in the jail's own
user namespace.
"""

import ctypes
import os
import socket
from pathlib import Path

from sandbox_core.engines.launch_plan import RUN, WHOLE_PROC, OwnRoot
from sandbox_core.guest.agent import libc
from sandbox_core.system.seccomp import INSTRUCTION

_DEVICES = ("/dev/null", "/dev/urandom")
_MNT_DETACH = 2
_PR_SET_NAME = 15
_PR_SET_NO_NEW_PRIVS = 38
_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 22, 2
_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE = 47, 2
_CAPABILITY_VERSION = 0x20080522
# NET_ADMIN and NET_RAW to take over its end of the veth, and SYS_ADMIN to make namespaces.
_CAPABILITIES = (12, 13, 21)

_libc = ctypes.CDLL(None, use_errno=True)


def enter(stage: str, root: OwnRoot) -> None:
    """Make `stage`, a tmpfs of ours, the root."""
    os.chdir(stage)
    Path().chmod(0o755)
    for name in ("proc", f".{WHOLE_PROC}", f".{RUN}", "tmp", "empty"):
        os.mkdir(name)
    libc.mount("tmpfs", f".{RUN}", "tmpfs", libc.MS_NOSUID | libc.MS_NOEXEC, "mode=1777,size=1m")
    # A user namespace may mount /proc only while it can see one of which nothing is covered.
    for name in ("proc", f".{WHOLE_PROC}"):
        libc.mount("proc", name, "proc", libc.MS_NOSUID | libc.MS_NODEV | libc.MS_NOEXEC)
    for inside, source in {**root["programs"], **{each: each for each in _DEVICES}}.items():
        bind(source, f".{inside}")
        if source not in _DEVICES:
            libc.mount("", f".{inside}", flags=libc.READ_ONLY_BIND | libc.MS_NOSUID | libc.MS_NODEV)
    for inside, text in root["texts"].items():
        path = Path(f"./texts{inside}" if inside.startswith("/proc/") else f".{inside}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        if inside.startswith("/proc/"):
            libc.mount(str(path), f".{inside}", flags=libc.MS_BIND)
    libc.check(_libc.pivot_root(b".", b"."), "pivot_root")
    libc.check(_libc.umount2(b".", _MNT_DETACH), "umount")
    os.chdir("/")
    libc.mount("", "/", flags=libc.READ_ONLY_BIND | libc.MS_NOSUID | libc.MS_NODEV)
    libc.unshare(libc.CLONE_NEWIPC | libc.CLONE_NEWUTS | libc.CLONE_NEWCGROUP)
    socket.sethostname("jail")


def bind(source: str, target: str) -> None:
    if Path(source).is_dir():
        Path(target).mkdir(parents=True, exist_ok=True)
    else:
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        Path(target).touch()
    libc.mount(source, target, flags=libc.MS_BIND)


def become(uid: int, user_namespace: int, seccomp_filter: bytes) -> None:
    """That namespace owns none of the jail's mounts, so its capabilities cannot change them."""
    if os.geteuid() == 0:
        os.setgroups([])
    libc.setns(user_namespace, libc.CLONE_NEWUSER)
    if os.geteuid() != uid:
        os.setresgid(uid, uid, uid)
        os.setresuid(uid, uid, uid)
    _keep_only(_CAPABILITIES)
    for each in _CAPABILITIES:
        _prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, each)
    _prctl(_PR_SET_NO_NEW_PRIVS, 1, 0)
    code = ctypes.create_string_buffer(seccomp_filter)
    program = (ctypes.c_ulong * 2)(len(seccomp_filter) // INSTRUCTION.size, ctypes.addressof(code))
    _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(program))


def confine(directory: Path, name: str) -> None:
    """For a child that goes on in Python, under that name. It can import nothing more."""
    os.chroot(directory)
    os.chdir("/")
    _keep_only(())
    _prctl(_PR_SET_NO_NEW_PRIVS, 1, 0)
    text = ctypes.create_string_buffer(name.encode())
    _prctl(_PR_SET_NAME, ctypes.addressof(text))


def _keep_only(capabilities: tuple[int, ...]) -> None:
    mask = sum(1 << each for each in capabilities)
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0)
    libc.check(_libc.capset(header, (ctypes.c_uint32 * 6)(mask, mask, mask)), "capset")


def _prctl(*arguments: int) -> None:
    libc.check(_libc.prctl(*map(ctypes.c_ulong, (*arguments, 0, 0))), "prctl")
