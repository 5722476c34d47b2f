"""A network namespace with no uplink, for a daemon and the servers that it may reach.

A child holds the namespace open and makes sockets in it, which the test process then uses. There,
the host's resolver is whatever listens on 127.0.0.1.
"""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

from pyroute2 import IPRoute

from sandbox_core.guest.agent import libc
from tests.support.clock import scaled

_CHECKOUT = Path(__file__).parents[2]


class Island:
    def __init__(self, pid, line):
        self._pid = pid
        self._line = line
        self._asking = threading.Lock()

    def command(self, *argv, cwd):
        user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        enter = ["nsenter", f"--target={self._pid}", *user, "--net", "--mount"]
        return [*enter, "env", f"--chdir={cwd}", *argv]

    def new_socket(self, kind=socket.SOCK_STREAM):
        with self._asking:
            self._line.send(bytes([kind]))
            _, (descriptor,), _, _ = socket.recv_fds(self._line, 1, 1)
        os.set_inheritable(descriptor, False)
        return socket.socket(fileno=descriptor)

    def listen(self, port, kind=socket.SOCK_STREAM):
        listener = self.new_socket(kind)
        listener.bind(("127.0.0.1", port))
        if kind == socket.SOCK_STREAM:
            listener.listen(64)
        return listener

    def connect(self, port):
        client = self.new_socket()
        client.settimeout(scaled(60))
        client.connect(("127.0.0.1", port))
        return client


@contextmanager
def open_island():
    user = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    ours, theirs = socket.socketpair()
    command = ["unshare", *user, "--net", "--mount", sys.executable, "-m", __name__]
    with theirs:
        holder = subprocess.Popen(command, stdin=theirs, cwd=_CHECKOUT)
    with holder, ours:
        ours.settimeout(scaled(60))
        assert ours.recv(1), "the namespace could not be made"
        yield Island(holder.pid, ours)


def _cover(path, text):
    if os.path.exists(path):
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(text)
            file.flush()
            libc.mount(file.name, path, flags=libc.MS_BIND)


def _hold():
    with IPRoute(groups=0) as links:
        links.link("set", index=1, state="up")
    Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").write_text("0")
    _cover("/etc/resolv.conf", "nameserver 127.0.0.1\n")
    # Another source of names, such as systemd's, would ask from outside the namespace.
    _cover("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n")
    with socket.socket(fileno=0) as line:
        line.send(b".")
        while kind := line.recv(1):
            with socket.socket(socket.AF_INET, kind[0]) as made:
                socket.send_fds(line, [b"."], [made.fileno()])


if __name__ == "__main__":
    _hold()
