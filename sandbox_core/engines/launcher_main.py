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
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from pyroute2.nftables.main import NFTables

from sandbox_core.engines import namespace, own_root
from sandbox_core.engines.launch_plan import (
    LISTEN_AGAIN,
    MAX_MESSAGE_BYTES,
    TAP_DESCRIPTOR,
    TAP_SLOT,
    VETH_SLOT,
    Bind,
    Plan,
)
from sandbox_core.engines.layers import server
from sandbox_core.guest.agent import libc
from sandbox_core.system.jail_users import jail_uid, owner_of

_PR_SET_CHILD_SUBREAPER = 36

_TUNSETOWNER = 0x400454CC
_FIRST_SPARE_DESCRIPTOR = 100
_PIPE_BYTES = 256 * 1024


class _Veth(NamedTuple):
    """Descriptors of namespaces: of our end, of the guest's end, and of the latter's owner."""

    outer: int
    inner: int
    user: int


def main() -> None:
    # Adopt the engines and let the kernel reap them: the init of a container may not.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=0) as daemon:
        while (order := socket.recv_fds(daemon, 1, 2))[1]:
            kind, descriptors, _, _ = order
            if os.fork() == 0:
                daemon.close()
                step = _make_namespaces if kind in (TAP_SLOT, VETH_SLOT) else _listen_again
                _in_child(partial(step, kind, descriptors[1]), socket.socket(fileno=descriptors[0]))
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


def _make_namespaces(kind: bytes, listeners: int, connection: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    uid, gid = os.geteuid(), os.getegid()
    libc.unshare(libc.CLONE_NEWNET | (libc.CLONE_NEWUSER if uid else 0))
    if uid != 0:
        # The user keeps its ids, so the capabilities that it has now end at the next exec.
        Path("/proc/self/setgroups").write_text("deny", encoding="ascii")
        _map_ids("self", uid, gid)
    with ExitStack() as stack:
        link: int | _Veth
        if kind == TAP_SLOT:
            link = namespace.make_tap()
        else:
            holder = stack.enter_context(_inner_namespaces())
            inner, user = (os.open(f"/proc/{holder}/ns/{n}", os.O_RDONLY) for n in ("net", "user"))
            link = _Veth(namespace.make_veth(inner), inner, user)
        libc.unshare(libc.CLONE_NEWPID)
        pid = os.fork()
        if pid == 0:
            os.close(listeners)
            _in_child(lambda connection: _become_engine(connection, link), connection)
        if isinstance(link, int):
            os.close(link)
        else:
            _map_ids(str(holder), jail_uid(pid), gid if uid else jail_uid(pid))
    socket.send_fds(connection, [str(pid).encode()], [os.pidfd_open(pid)])
    connection.close()
    # While the engine starts.
    _in_child(_listen, socket.socket(fileno=listeners))


def _map_ids(process: str, uid: int, gid: int) -> None:
    for name, number in (("uid_map", uid), ("gid_map", gid)):
        Path("/proc", process, name).write_text(f"{number} {number} 1", encoding="ascii")


@contextmanager
def _inner_namespaces() -> Iterator[int]:
    """Yields a process in a new network namespace, and in a new user namespace that owns it."""
    ours, theirs = socket.socketpair()
    pid = os.fork()
    if pid == 0:
        ours.close()

        def hold(connection: socket.socket) -> None:
            libc.unshare(libc.CLONE_NEWNET | libc.CLONE_NEWUSER)
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)

        _in_child(hold, theirs)
    theirs.close()
    try:
        if failure := ours.recv(MAX_MESSAGE_BYTES):
            raise OSError(failure.decode())
        yield pid
    finally:
        ours.close()
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _listen(connection: socket.socket) -> None:
    with NFTables() as rules:  # Slow to close, so the sockets go first.
        namespace.catch_connections(rules)
        namespace.send_listeners(connection)


def _listen_again(order: bytes, engine: int, connection: socket.socket) -> None:
    is_tap = order == LISTEN_AGAIN[TAP_SLOT]
    network = engine if is_tap else libc.pidfd_getfd(engine, TAP_DESCRIPTOR)
    if os.geteuid() != 0:
        libc.setns(engine if is_tap else owner_of(network), libc.CLONE_NEWUSER)
    libc.setns(network, libc.CLONE_NEWNET)
    namespace.send_listeners(connection)


def _become_engine(connection: socket.socket, link: int | _Veth) -> None:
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
    os.umask(0o022)
    libc.mount("tmpfs", plan["stage"], "tmpfs", libc.MS_NOSUID, "mode=700,size=64m")
    for bind in plan["binds"]:
        # gVisor runs a guest's programs by mapping them from these files.
        _mount(bind, 0 if "root" in plan else libc.MS_NOEXEC)
    # A core dump would put a guest's memory wherever the host keeps those.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for served in plan.get("served", ()):
        server.start(served, log)
    if isinstance(link, int):
        fcntl.ioctl(link, _TUNSETOWNER, plan["uid"])
        stdin, stdout = os.open(plan["stdin"], os.O_RDONLY), log
        os.lseek(stdin, 0, os.SEEK_END)
        passed = link if plan["pass_tap"] else log
    else:
        stdin, stdout = map(_open_pipe, plan["root"]["pipes"])
        passed = link.outer
        own_root.enter(plan["stage"], plan["root"])
        libc.setns(link.inner, libc.CLONE_NEWNET)
        own_root.become(plan["uid"], link.user, bytes.fromhex(plan["extra"]))
    extra = os.memfd_create("extra")
    os.pwrite(extra, bytes.fromhex(plan["extra"]), 0)
    resource.setrlimit(resource.RLIMIT_FSIZE, (plan["max_file_bytes"], plan["max_file_bytes"]))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)

    # `connection` closes on exec, which is how the daemon learns that all went well.
    report = fcntl.fcntl(connection, fcntl.F_DUPFD_CLOEXEC, _FIRST_SPARE_DESCRIPTOR)
    wanted = (stdin, stdout, log, passed, extra)
    spares = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, _FIRST_SPARE_DESCRIPTOR) for each in wanted]
    connection.detach()
    os.closerange(0, _FIRST_SPARE_DESCRIPTOR)
    for target, spare in enumerate(spares):
        os.dup2(spare, target)
    _in_child(
        lambda _: os.execve(plan["argv"][0], plan["argv"], {}),  # noqa: S606 (no shell is the point)
        socket.socket(fileno=report),
    )


def _open_pipe(path: str) -> int:
    """For both reading and writing, so that it stays open while no daemon is there."""
    pipe = os.open(path, os.O_RDWR)
    with suppress(PermissionError):  # A user's pipes have a limit, and this is only for speed.
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return pipe


def _mount(bind: Bind, flags: int) -> None:
    own_root.bind(bind["source"], bind["target"])
    flags |= libc.MS_BIND | libc.MS_REMOUNT | libc.MS_NOSUID | libc.MS_NODEV
    libc.mount("", bind["target"], flags=flags | (0 if bind["writable"] else libc.MS_RDONLY))


if __name__ == "__main__":
    main()
