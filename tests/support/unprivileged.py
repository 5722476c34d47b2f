"""Run a command as an ordinary user of an ordinary host, starting from root.

    python -m tests.support.unprivileged COMMAND...

All that it changes is in a mount namespace of its own: the devices get their usual permissions,
the user gets an account with subordinate ids, and the checkout, Python and the cache become
reachable even if they are in root's home.
"""

import os
import stat
import sys
from pathlib import Path

from sandbox_core.guest.agent import libc

UID = 64000
_CLONE_NEWNS = 0x00020000
_SCRATCH = Path("/dev/shm")


def command(*argv):
    """`argv` for an unprivileged user: this one, unless it is root."""
    wrapper = [sys.executable, "-m", "tests.support.unprivileged"] if os.geteuid() == 0 else []
    return [*wrapper, *argv]


def _replace(target, make):
    source = _SCRATCH / f"replaces-{target.name}"
    make(source)
    libc.mount(str(source), str(target), flags=libc.MS_BIND)


def _open_device(device):
    def make(path):
        os.mknod(path, stat.S_IFCHR | 0o666, device.stat().st_rdev)

    if device.exists():
        _replace(device, make)


def _append(name, line):
    target = Path("/etc", name)
    if target.exists():
        _replace(target, lambda path: path.write_text(f"{target.read_text()}{line}\n"))


def _expose(paths):
    """Cover each directory that the user could not pass, and put back only `paths`."""
    hidden = {}
    for path in sorted({path.resolve() for path in paths if path.exists()}):
        closed = [each for each in path.parents if not each.stat().st_mode & stat.S_IXOTH]
        if closed:
            hidden[path] = (closed[-1], os.open(path, os.O_PATH))
    for directory in {closed for closed, _ in hidden.values()}:
        libc.mount("tmpfs", str(directory), "tmpfs", options="mode=755")
    for path, (_, descriptor) in hidden.items():
        path.mkdir(parents=True, exist_ok=True)
        libc.mount(f"/proc/self/fd/{descriptor}", str(path), flags=libc.MS_BIND | libc.MS_REC)


def main():
    libc.unshare(_CLONE_NEWNS)
    libc.mount("", "/", flags=libc.MS_REC | libc.MS_PRIVATE)
    libc.mount("tmpfs", str(_SCRATCH), "tmpfs")
    os.umask(0)
    _open_device(Path("/dev/net/tun"))
    _open_device(Path("/dev/kvm"))
    _open_device(Path("/dev/fuse"))
    os.umask(0o022)
    _append("passwd", f"tester:x:{UID}:{UID}::/nonexistent:/bin/sh")
    _append("group", f"tester:x:{UID}:")
    _append("subuid", "tester:50000000:65536")
    _append("subgid", "tester:50000000:65536")
    here = Path.cwd()
    # Entry by entry, since a daemon may have made the cache itself for its owner alone.
    entries = [each for each in Path(os.environ["FIRECELL_CACHE"]).glob("*") if each.is_dir()]
    _expose([here, Path(sys.prefix), Path(sys.base_prefix), *entries])
    os.chdir(here)
    os.setgroups([])
    os.setresgid(UID, UID, UID)
    os.setresuid(UID, UID, UID)
    environment = {**os.environ, "HOME": "/nonexistent", "USER": "tester", "LOGNAME": "tester"}
    os.execve(sys.argv[1], sys.argv[1:], environment)


if __name__ == "__main__":
    main()
