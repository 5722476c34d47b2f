"""What must differ between two guests that were restored from the same memory."""

import fcntl
import os
import socket
import struct
from contextlib import suppress

from . import libc
from .protocol import HOST_ADDRESS, SETUP_DIRECTORY
from .root import Root

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207

_FILES = {
    "hostname": "/etc/hostname",
    "machine-id": "/etc/machine-id",
    "boot_id": "/proc/sys/kernel/random/boot_id",
}
_NAME_SERVICE = {"hosts": "/etc/hosts", "resolv.conf": "/etc/resolv.conf"}

_LOCALHOST = b"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n"
_MAX_HOSTS_BYTES = 1024 * 1024


class GuestIdentity:
    """The files that name a machine are mounted from memory, so that they can be rewritten with
    one call each, also on a full disk, and never count as a change that a command made."""

    def __init__(self, root: Root) -> None:
        self._random = os.open("/dev/urandom", os.O_WRONLY)
        self._files = {}
        hosts = b""
        with root:
            with suppress(OSError), open(_NAME_SERVICE["hosts"], "rb") as file:
                hosts = file.read(_MAX_HOSTS_BYTES)
            for name, target in (_FILES | _NAME_SERVICE).items():
                source = f"{SETUP_DIRECTORY}/{name}"
                self._files[name] = os.open(source, os.O_RDWR | os.O_CREAT, 0o644)
                with suppress(OSError):  # An image need not have such a file.
                    if os.path.islink(target):
                        os.unlink(target)
                    if not os.path.exists(target):
                        os.mknod(target, 0o644)
                    libc.mount(source, target, flags=libc.MS_BIND)
        self._own_hosts_line = b""
        # Until the host gives one. systemd would take an empty file for its own to fill.
        self._write("machine-id", b"f" * 32 + b"\n")
        self._write("hosts", hosts if b"localhost" in hosts else _LOCALHOST + hosts)
        self._write("resolv.conf", f"nameserver {HOST_ADDRESS}\n".encode())

    def reseed(self, seed: bytes) -> None:
        fcntl.ioctl(
            self._random, _RNDADDENTROPY, struct.pack("ii", 8 * len(seed), len(seed)) + seed
        )
        # New entropy would otherwise wait up to a minute to reach what programs read.
        fcntl.ioctl(self._random, _RNDRESEEDCRNG)

    def rename(self, hostname: str, machine_id: str, boot_id: str) -> None:
        socket.sethostname(hostname)
        for name, value in zip(_FILES, (hostname, machine_id, boot_id), strict=True):
            self._write(name, f"{value}\n".encode())
        # Lines that the user added stay.
        hosts = os.pread(self._files["hosts"], os.fstat(self._files["hosts"]).st_size, 0)
        line = f"127.0.1.1\t{hostname}\n".encode()
        self._write("hosts", line + hosts.replace(self._own_hosts_line, b""))
        self._own_hosts_line = line

    def _write(self, name: str, content: bytes) -> None:
        os.pwrite(self._files[name], content, 0)
        os.ftruncate(self._files[name], len(content))
