"""The launcher: a small process that starts each engine in namespaces of its own.

Only a process with one thread can make a user namespace, which rules out the daemon, and starting
Python anew for each machine would cost more than restoring it. So this process waits, and forks.

For each new engine it makes network and pid namespaces (and a user namespace, unless it is
root) and sends back a pidfd for their first process. That process waits for a plan. If the daemon
dies first it just ends, so no engine runs that is not on record. As the first of its pid namespace,
it takes every process of the jail with it when it is killed.

It also opens the sockets on which the daemon listens inside an engine's network namespace.

Its arguments are a command to run if the daemon goes without ending it.
"""

import ctypes
import fcntl
import json
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from pyroute2.nftables.main import NFTables

from sandbox_core.engines import namespace
from sandbox_core.engines.launch_plan import MAX_MESSAGE_BYTES, NEW_SLOT, Bind, Plan
from sandbox_core.guest.agent import libc

_PR_SET_CHILD_SUBREAPER = 36

_TUNSETOWNER = 0x400454CC
_FIRST_SPARE_DESCRIPTOR = 100


def main() -> None:
    # Adopt the engines and let the kernel reap them: the init of a container may not.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=0) as daemon:
        while (order := socket.recv_fds(daemon, 1, 2))[1]:
            kind, descriptors, _, _ = order
            if os.fork() == 0:
                daemon.close()
                step = _make_namespaces if kind == NEW_SLOT else _listen_again
                _in_child(partial(step, descriptors[1]), socket.socket(fileno=descriptors[0]))
            for descriptor in descriptors:
                os.close(descriptor)
    if sys.argv[1:] and os.fork() == 0:
        os.execv(sys.argv[1], sys.argv[1:])  # noqa: S606 (no shell is the point)


def _in_child(step: Callable[[socket.socket], None], connection: socket.socket) -> NoReturn:
    try:
        step(connection)
    except BaseException as error:
        with suppress(OSError):
            connection.send(f"{type(error).__name__}: {error}".encode(errors="replace"))
    finally:
        os._exit(0)


def _make_namespaces(listeners: int, connection: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    uid, gid = os.geteuid(), os.getegid()
    own_user = libc.CLONE_NEWUSER if uid else 0
    libc.unshare(libc.CLONE_NEWNET | libc.CLONE_NEWPID | own_user)
    if uid != 0:
        # The user keeps its ids, so the capabilities that it has now end at the next exec.
        for name, text in (
            ("setgroups", "deny"),
            ("uid_map", f"{uid} {uid} 1"),
            ("gid_map", f"{gid} {gid} 1"),
        ):
            Path("/proc/self", name).write_text(text, encoding="ascii")
    tap = namespace.make_tap()
    pid = os.fork()
    if pid == 0:
        os.close(listeners)
        _in_child(lambda connection: _become_engine(connection, tap), connection)
    os.close(tap)
    socket.send_fds(connection, [str(pid).encode()], [os.pidfd_open(pid)])
    connection.close()
    # While the engine starts.
    _in_child(_listen, socket.socket(fileno=listeners))


def _listen(connection: socket.socket) -> None:
    with NFTables() as rules:  # Slow to close, so the sockets go first.
        namespace.catch_connections(rules)
        namespace.send_listeners(connection)


def _listen_again(engine: int, connection: socket.socket) -> None:
    libc.setns(engine, libc.CLONE_NEWNET | (libc.CLONE_NEWUSER if os.geteuid() else 0))
    namespace.send_listeners(connection)


def _become_engine(connection: socket.socket, tap: int) -> None:
    os.setsid()
    message, descriptors, _, _ = socket.recv_fds(connection, MAX_MESSAGE_BYTES, 1)
    if not message:
        return
    # Only now, since it may have waited for long, and the host's mounts may have changed.
    libc.unshare(libc.CLONE_NEWNS)
    libc.mount("", "/", flags=libc.MS_REC | libc.MS_PRIVATE)
    # bubblewrap looks up its child there, by a pid of this namespace.
    libc.mount("proc", "/proc", "proc", libc.MS_NOSUID | libc.MS_NODEV | libc.MS_NOEXEC)
    plan: Plan = json.loads(message)
    (log,) = descriptors
    for members in plan["cgroups"]:
        Path(members).write_text("0", encoding="ascii")
    fcntl.ioctl(tap, _TUNSETOWNER, plan["uid"])
    os.umask(0o022)
    libc.mount("tmpfs", plan["stage"], "tmpfs", libc.MS_NOSUID, "mode=700,size=64m")
    for bind in plan["binds"]:
        _mount(bind)
    stdin = os.open(plan["stdin"], os.O_RDONLY)
    os.lseek(stdin, 0, os.SEEK_END)
    extra = os.memfd_create("extra")
    os.pwrite(extra, bytes.fromhex(plan["extra"]), 0)
    resource.setrlimit(resource.RLIMIT_FSIZE, (plan["max_file_bytes"], plan["max_file_bytes"]))
    # A core dump would put a guest's memory wherever the host keeps those.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)

    # `connection` closes on exec, which is how the daemon learns that all went well.
    report = fcntl.fcntl(connection, fcntl.F_DUPFD_CLOEXEC, _FIRST_SPARE_DESCRIPTOR)
    wanted = (stdin, log, log, tap if plan["pass_tap"] else log, extra)
    spares = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, _FIRST_SPARE_DESCRIPTOR) for each in wanted]
    connection.detach()
    os.closerange(0, _FIRST_SPARE_DESCRIPTOR)
    for target, spare in enumerate(spares):
        os.dup2(spare, target)
    _in_child(
        lambda _: os.execve(plan["argv"][0], plan["argv"], {}),  # noqa: S606 (no shell is the point)
        socket.socket(fileno=report),
    )


def _mount(bind: Bind) -> None:
    target = Path(bind["target"])
    target.parent.mkdir(parents=True, exist_ok=True)
    if Path(bind["source"]).is_dir():
        target.mkdir()
    else:
        target.touch()
    libc.mount(bind["source"], bind["target"], flags=libc.MS_BIND)
    flags = libc.MS_BIND | libc.MS_REMOUNT | libc.MS_NOSUID | libc.MS_NODEV | libc.MS_NOEXEC
    libc.mount("", bind["target"], flags=flags | (0 if bind["writable"] else libc.MS_RDONLY))


if __name__ == "__main__":
    main()
