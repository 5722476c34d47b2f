"""What a home has on the host that its store does not account for."""

import fcntl
import os
import stat
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from sandbox_core.engines import cgroups
from sandbox_core.engines.gvisor import files as gvisor
from sandbox_core.guest.agent import libc
from tests.support import engines, processes

_SIOCGSKNS = 0x894C
_HOME_FILES = {
    *("config.toml", "policy.toml", "environment.json", "ingress.port"),
    *("kvm-trial.json", "gvisor-trial.json"),
    *("daemon.lock", "daemon.log", "daemon.log.1", "daemon.sock", "store.lock", "reserve"),
    *("store.sqlite3", "store.sqlite3-shm", "store.sqlite3-wal"),
    *("audit", "authorities", "bundles", "imports", "last-good-policies", "leases", "trial"),
}


def all_cgroups(home):
    places = cgroups.find(home.path, 1).places
    return {path for place in places for path in place.path.glob("firecell-*")}


def _is_empty(cgroup):
    with suppress(OSError):
        return not (cgroup / "cgroup.procs").read_text()
    return False


def _network_of(process):
    with suppress(OSError):
        return os.stat(f"/proc/{process.pid}/ns/net").st_ino
    return None


def _jail_of(vmm):
    with suppress(psutil.Error):
        return vmm.children(recursive=True)
    return []


def _networks_held_by(process):
    """A socket keeps its namespace alive. Only root can ask which that is."""
    found = set()
    with suppress(OSError):
        pidfd = os.pidfd_open(process.pid)
        for name in os.listdir(f"/proc/{process.pid}/fd"):
            with suppress(OSError):
                if stat.S_ISSOCK(os.stat(f"/proc/{process.pid}/fd/{name}").st_mode):
                    with open(libc.pidfd_getfd(pidfd, int(name)), "rb", 0) as copy:
                        namespace = fcntl.ioctl(copy, _SIOCGSKNS)
                    found.add(os.fstat(namespace).st_ino)
                    os.close(namespace)
        os.close(pidfd)
    return found


class Leaks:
    """Make it before the home is used. Processes and cgroups from before then are not its."""

    def __init__(self, sandbox):
        self._sandbox = sandbox
        self._processes_before = set(processes.descendants())
        self._cgroups_before = all_cgroups(sandbox.home)

    def find(self, pool_size=0):
        """By kind. Empty when the daemon is at rest, with a full pool, and has left nothing."""
        sandbox, daemon = self._sandbox, self._sandbox.daemon()
        awake = sandbox.query("SELECT bundle FROM machines WHERE state IN ('running', 'paused')")
        strays = sandbox.stray_bundles()
        bundles = [sandbox.home.bundles / name for name in (*strays, *(n for (n,) in awake))]
        vmms = [processes.vmms(bundle) for bundle in bundles]
        jails = {process for each in vmms for vmm in each for process in _jail_of(vmm)}
        networks = {_network_of(vmm) for each in vmms for vmm in each}
        with suppress(OSError, psutil.Error):
            networks |= {os.stat(processes.gateway_namespace(v)).st_ino for e in vmms for v in e}
        others = []
        for process in set(processes.descendants()) - self._processes_before:
            with suppress(psutil.Error):
                if _network_of(process) not in networks and process not in jails:
                    others.append(" ".join(process.cmdline()[2:5]))
        # Each launcher but the first waits to become the next guest of some engine.
        launchers = ["-m sandbox_core.engines"] * (2 if engines.ABLE.keeps_disk else 3)
        expected = ("-m mcp_server mcp", *launchers, "-m sandbox_core")
        for command in expected:
            if (found := next((c for c in others if c.startswith(command)), None)) is not None:
                others.remove(found)
        # Each engine has a pool.
        engines_of_strays = Counter(
            (bundle / gvisor.IMAGE).exists() for bundle in bundles[: len(strays)]
        )
        most_of_one_engine = max(engines_of_strays.values(), default=0)
        leaks = {
            "bundles": strays if most_of_one_engine > pool_size else None,
            "bundles without one VMM": [
                b for b, v in zip(bundles, vmms, strict=True) if len(v) != 1
            ],
            "processes": others,
            "namespaces": daemon and _networks_held_by(daemon) - networks - {_network_of(daemon)},
            "cgroups": list(filter(_is_empty, all_cgroups(sandbox.home) - self._cgroups_before)),
            "leases": list(sandbox.home.leases.glob("*")),
            "files": {path.name for path in Path(sandbox.path).iterdir()} - _HOME_FILES,
        }
        return {kind: found for kind, found in leaks.items() if found}
