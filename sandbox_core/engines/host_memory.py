"""The memory that guests can have: the host's, or less within a container's or a slice's limit.

These files are made by the kernel as they are read, so nothing here waits for a disk.
"""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sandbox_core.engines.bundle import MIB
from sandbox_core.engines.cgroups import own_cgroups
from sandbox_core.guest.agent.procfs import field


class _Names(NamedTuple):
    limit: str
    used: str
    # In memory.stat. Cached files count as used, though the kernel drops them when it must.
    cached: tuple[bytes, ...]


_V1 = _Names(
    "memory.limit_in_bytes", "memory.usage_in_bytes", (b"total_active_file", b"total_inactive_file")
)
_V2 = _Names(
    "memory.max", "memory.current", (b"active_file", b"inactive_file", b"slab_reclaimable")
)


class HostMemory:
    def __init__(self, root: Path = Path("/")) -> None:
        """`root` is where /proc and /sys are."""
        self._meminfo = root / "proc/meminfo"
        self.total_mib = field(self._meminfo.read_bytes(), b"MemTotal:") // 1024
        self._limited: list[tuple[Path, _Names]] = []
        host_bytes = self.total_mib * MIB
        for cgroup, names in _enclosing_cgroups(root):
            with suppress(OSError, ValueError):  # It has no such controller, or says "max".
                if (limit_bytes := int((cgroup / names.limit).read_bytes())) < host_bytes:
                    self._limited.append((cgroup, names))
                    self.total_mib = min(self.total_mib, limit_bytes // MIB)

    def available_mib(self) -> int:
        available_bytes = field(self._meminfo.read_bytes(), b"MemAvailable:") * 1024
        for cgroup, names in self._limited:
            with suppress(OSError, ValueError):  # The limit has been lifted.
                limit, used = (int((cgroup / x).read_bytes()) for x in (names.limit, names.used))
                statistics = (cgroup / "memory.stat").read_bytes()
                cached = sum(field(statistics, name) for name in names.cached)
                available_bytes = min(available_bytes, limit - used + cached)
        return available_bytes // MIB


def _enclosing_cgroups(root: Path) -> list[tuple[Path, _Names]]:
    found = []
    with suppress(OSError):
        for own, top, controllers in own_cgroups(root):
            within = (each for each in (own, *own.parents) if each.is_relative_to(top))
            found += [(each, _V1 if controllers else _V2) for each in within]
    return found
