"""Limits on what each guest's process takes of the host, by cgroup v1 or v2. It all blocks.

Its cgroups are named after its bundle, and are on record there before they are made. They lie
within whatever limits on memory, CPU and disk bind the daemon itself.

https://docs.kernel.org/admin-guide/cgroup-v2.html
"""

import errno
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sandbox_core.engines.bundle import MIB, Bundle, Size

logger = logging.getLogger(__name__)

CONTROLLERS = ("cpu", "memory", "pids", "io")
# For the engine's own threads.
EXTRA_CORES = 1

_RECORD = "cgroups"
_PERIOD_US = 100_000
_V1_NAMES = {"cpu": "cpu", "memory": "memory", "pids": "pids", "blkio": "io"}
# Those of the daemon that an engine beside it would escape. systemd gives every unit a pids.max.
_V2_LIMITS = ("memory.max", "memory.high", "cpu.max", "cpuset.cpus", "io.max")
_EMPTYING_S = 2
_EMPTYING_POLL_S = 0.005


class Overhead(NamedTuple):
    """What an engine may take for itself, beyond its guest's size."""

    memory_mib: int
    tasks: int


class Place(NamedTuple):
    """A cgroup in which this user may make others, and the controllers that those get."""

    path: Path
    version: int
    controllers: frozenset[str]


@dataclass(frozen=True)
class Cgroups:
    places: tuple[Place, ...] = ()
    # The major and minor number of the disk that holds the home.
    disk: str = ""
    disk_mib_per_s: int = 0

    @property
    def controllers(self) -> list[str]:
        return [name for name in CONTROLLERS if any(name in p.controllers for p in self.places)]

    def paths(self, bundle: Bundle) -> list[Path]:
        return [place.path / _name(bundle) for place in self.places]

    def make(self, bundle: Bundle, size: Size, overhead: Overhead) -> list[str]:
        """Return the files to which a process with one thread writes "0" to join them."""
        paths = self.paths(bundle)
        (bundle / _RECORD).write_bytes(b"\0".join(map(os.fsencode, paths)))
        members = []
        for place, path in zip(self.places, paths, strict=True):
            path.mkdir()
            limits = self._limits(place.version, size, overhead)
            for controller in place.controllers:
                for name, value in limits[controller].items():
                    _set(path / name, value)
            # Moving one thread spares a lock that would stall every fork on the host.
            members.append(str(path / ("tasks" if place.version == 1 else "cgroup.procs")))
        return members

    def _limits(self, version: int, size: Size, overhead: Overhead) -> dict[str, dict[str, object]]:
        quota_us = (size.vcpus + EXTRA_CORES) * _PERIOD_US
        memory_bytes = (size.memory_mib + overhead.memory_mib) * MIB
        rate = self.disk_mib_per_s * MIB
        # Swap would get round the limit on memory, and leave a guest's memory on the host's disk.
        if version == 2:
            return {
                "cpu": {"cpu.max": f"{quota_us} {_PERIOD_US}"},
                "memory": {"memory.max": memory_bytes, "memory.swap.max": 0},
                "pids": {"pids.max": overhead.tasks},
                "io": {"io.max": f"{self.disk} rbps={rate} wbps={rate}"},
            }
        return {
            "cpu": {"cpu.cfs_period_us": _PERIOD_US, "cpu.cfs_quota_us": quota_us},
            "memory": {"memory.limit_in_bytes": memory_bytes, "memory.swappiness": 0},
            "pids": {"pids.max": overhead.tasks},
            "io": {
                f"blkio.throttle.{way}_bps_device": f"{self.disk} {rate}"
                for way in ("read", "write")
            },
        }


def _name(bundle: Bundle) -> str:
    return f"firecell-{bundle.name}"


def _set(path: Path, value: object) -> None:
    if not path.exists():  # The kernel lacks it, or systemd has since turned its controller off.
        logger.warning("A guest goes without the limit %s", path.name)
        return
    try:
        path.write_text(str(value), encoding="ascii")
    except OSError as error:
        # v1 refuses a quota above the parent's, which then binds.
        if not (path.name == "cpu.cfs_quota_us" and error.errno == errno.EINVAL):
            raise


def of(bundle: Bundle) -> list[Path]:
    try:
        names = (bundle / _RECORD).read_bytes().split(b"\0")
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [path for name in names if (path := Path(os.fsdecode(name))).name == _name(bundle)]


def remove(paths: list[Path]) -> None:
    """Once their process has ended. A process counts as a member for a moment after that."""
    deadline = time.monotonic() + _EMPTYING_S
    for path in paths:
        while True:
            try:
                path.rmdir()
            except OSError as error:
                if error.errno == errno.EBUSY and time.monotonic() < deadline:
                    time.sleep(_EMPTYING_POLL_S)
                    continue
            break


def find(home: Path, disk_mib_per_s: int, *, root: Path = Path("/")) -> Cgroups:
    """What can be had by this process. It changes nothing. `root` is where /proc and /sys are."""
    disk = _disk_of(home, root) if disk_mib_per_s else ""
    wanted = frozenset(CONTROLLERS) - (set() if disk else {"io"})
    places = []
    with suppress(OSError):
        for own, top, names in own_cgroups(root):
            place = _v1_place(own, names) if names else _v2_place(own, top)
            if place and place.controllers & wanted and os.access(place.path, os.W_OK):
                places.append(place._replace(controllers=place.controllers & wanted))
                wanted -= place.controllers
    return Cgroups(tuple(places), disk, disk_mib_per_s)


def own_cgroups(root: Path) -> Iterator[tuple[Path, Path, set[str]]]:
    """In each hierarchy: our cgroup, where it is mounted, and for v1 its controllers."""
    mounts = re.findall(
        r"(?m)^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$",
        (root / "proc/self/mountinfo").read_text("utf-8", "replace"),
    )
    for line in (root / "proc/self/cgroup").read_text("utf-8", "replace").splitlines():
        _, listed, path = line.split(":", 2)
        names = set(listed.split(",")) - {""}
        for mounted, point, kind, options in reversed(mounts):
            is_its = names <= set(options.split(",")) and kind == ("cgroup" if names else "cgroup2")
            if is_its and Path(path).is_relative_to(mounted) and ".." not in Path(path).parts:
                top = root / point.lstrip("/")
                yield top / Path(path).relative_to(mounted), top, names
                break


def _v1_place(own: Path, names: set[str]) -> Place:
    controllers = {_V1_NAMES[name] for name in names if name in _V1_NAMES}
    # A kernel can be built with either controller and without its limit.
    for name, file in (("cpu", "cpu.cfs_quota_us"), ("io", "blkio.throttle.read_bps_device")):
        if not (own / file).exists():
            controllers.discard(name)
    return Place(own, 1, frozenset(controllers))


def _v2_place(own: Path, top: Path) -> Place | None:
    """Only the root may have both processes and children with limits, so ours go beside us."""
    if not (own / "cgroup.type").exists():
        parent = own
    elif own != top and not any(_is_limit(own / name) for name in _V2_LIMITS):
        parent = own.parent
    else:
        return None
    enabled = (parent / "cgroup.subtree_control").read_text("ascii").split()
    return Place(parent, 2, frozenset(enabled))


def _is_limit(path: Path) -> bool:
    return path.exists() and path.read_text("ascii").split()[:1] not in ([], ["max"])


def _disk_of(home: Path, root: Path) -> str:
    """Empty for a filesystem that does not name one, such as btrfs."""
    try:
        number = home.stat().st_dev
        device = (root / f"sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
        whole = device.parent if (device / "partition").exists() else device
        return (whole / "dev").read_text("ascii").strip()
    except OSError:
        return ""
