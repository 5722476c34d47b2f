"""What runsc may see, and what it is told to run. Only plans are made here.

The sandbox can open no file of the host. It gets three read-only disks, one
file for what the guest writes, and two pipes. runsc then confines it further: in an empty root, in
namespaces of its own, as a user with no capability, and behind a seccomp filter.
"""

import json
import os
from pathlib import Path

from sandbox_core.engines.bundle import GIB, MIB, Bundle, Size
from sandbox_core.engines.gvisor import files
from sandbox_core.engines.gvisor.runsc import Runsc
from sandbox_core.engines.launch_plan import RUN, STAGE, Bind, Plan
from sandbox_core.guest.agent.root import DISK, IMAGE, UNUSED_MOUNT
from sandbox_core.images.runtime import AGENT_COMMAND
from sandbox_core.system import allocator, architecture, seccomp

JAIL = Path("/vm")
WORK = JAIL / files.WORK
PROGRAM = "/runsc"
RUNSC = (
    *(PROGRAM, f"--root={RUN}", "--platform=systrap", "--directfs=false", "--overlay2=none"),
    # The launcher has put it in cgroups already, and the host's settings are not ours to judge.
    *("--ignore-cgroups", "--host-settings=ignore"),
    # The agent decides whether setuid programs work, as it does on every engine.
    *("--in-sandbox-cgroup=v2", "--allow-suid", "--net-raw", "--signal-unkillable-policy=linux"),
    # The agent ends a restored guest's connections. gVisor would let that pass for a clean end.
    "--allow-connected-on-save",
    "--tar-timestamp-resolution=nanoseconds",
    # Each jail has a uid of its own, which is in the spec.
    *("--restore-spec-validation=ignore", "--gofer-network-namespace=new"),
)
_CAPABILITIES = (
    "AUDIT_CONTROL AUDIT_READ AUDIT_WRITE BLOCK_SUSPEND CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER "
    "FSETID IPC_LOCK IPC_OWNER KILL LEASE LINUX_IMMUTABLE MKNOD NET_ADMIN NET_BIND_SERVICE "
    "NET_BROADCAST NET_RAW SETFCAP SETGID SETPCAP SETUID SYS_ADMIN SYS_BOOT SYS_CHROOT SYS_NICE "
    "SYS_PTRACE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG SYSLOG"
)
_EMPTY = Path("/empty")
_OPEN_FILES = 65536
_NO_LIMIT = 2**64 - 1
_PERIOD_US = 100_000
# gVisor's files are sparse, and it lengthens them by this much at a time.
_CHUNK_BYTES = GIB
# A guest's fallocate(2) would take as much of the host's disk in an instant, too soon to be held.
# This seccomp filter has that call do nothing, so that its disk stays as sparse as any other's.
_SPARSE_FILTER = seccomp.pretend_success(
    seccomp.Call(architecture.SYS_FALLOCATE, argument=1, value=0)
)


def spec(size: Size, uid: int, gid: int) -> dict[str, object]:
    """https://github.com/opencontainers/runtime-spec/blob/main/config.md"""
    capabilities = [f"CAP_{name}" for name in _CAPABILITIES.split()]
    disk_options = ["rw", "mode=755", f"size={size.disk_gib * GIB}"]
    return {
        "ociVersion": "1.2.0",
        "root": {"path": str(_EMPTY), "readonly": True},
        "process": {
            "args": AGENT_COMMAND,
            "cwd": "/",
            "env": ["firecell_line=stdio", *allocator.VARIABLES],
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
            # It would otherwise inherit those of the jail.
            "rlimits": [
                {"type": f"RLIMIT_{name}", "soft": limit, "hard": limit}
                for name, limit in (("NOFILE", _OPEN_FILES), ("FSIZE", _NO_LIMIT))
            ],
        },
        "mounts": [
            _mount("/agent", "erofs", JAIL / files.AGENT, ["ro"]),
            _mount(IMAGE, "erofs", JAIL / files.IMAGE, ["ro"]),
            _mount(DISK, "bind", WORK, disk_options),
            # runsc makes the disk's file only if it has a gofer, and has one only for this.
            _mount(UNUSED_MOUNT, "bind", _EMPTY, ["ro"]),
        ],
        "linux": {
            "namespaces": [{"type": "network", "path": "/proc/1/ns/net"}, {"type": "user"}],
            # For the gofer. The guest's own users are no users of the host.
            "uidMappings": [{"containerID": 0, "hostID": uid, "size": 1}],
            "gidMappings": [{"containerID": 0, "hostID": gid, "size": 1}],
        },
        "annotations": {
            "dev.gvisor.spec.rootfs.source": str(JAIL / files.RUNTIME),
            "dev.gvisor.spec.rootfs.type": "erofs",
            # These make the disk a tmpfs whose contents are in a file there, and not in memory.
            "dev.gvisor.spec.mount.disk.source": str(WORK),
            "dev.gvisor.spec.mount.disk.type": "tmpfs",
            "dev.gvisor.spec.mount.disk.share": "container",
            "dev.gvisor.spec.mount.disk.options": ",".join(disk_options),
        },
    }


def _mount(destination: str, kind: str, source: Path, options: list[str]) -> dict[str, object]:
    return {"destination": destination, "type": kind, "source": str(source), "options": options}


def plan(bundle: Bundle, size: Size, uid: int, runsc: Runsc, command: list[str]) -> Plan:
    root = bundle / STAGE

    return Plan(
        argv=[*RUNSC, *command, "--bundle=/", files.CONTAINER],
        uid=uid,
        pass_tap=False,
        stage=str(root),
        binds=[
            # Whole, since a file that was mounted alone could not give its room back.
            Bind(source=str(bundle.path), target=f"{root}{JAIL}", writable=False),
            Bind(source=str(bundle / files.WORK), target=f"{root}{WORK}", writable=True),
        ],
        stdin=os.devnull,
        extra=_SPARSE_FILTER.hex(),
        max_file_bytes=2 * (size.disk_gib * GIB + size.memory_mib * MIB + _CHUNK_BYTES),
        cgroups=[],
        root={
            "programs": {PROGRAM: str(runsc.program), "/gvisor-bin": str(runsc.sidecars)},
            "texts": {
                "/config.json": json.dumps(spec(size, uid, os.getegid() if os.geteuid() else uid)),
                # runsc tells a guest the memory and processors that it finds for itself here.
                "/proc/meminfo": f"MemTotal: {size.memory_mib * 1024} kB\n",
                "/sys/fs/cgroup/cpu/cpu.cfs_period_us": str(_PERIOD_US),
                "/sys/fs/cgroup/cpu/cpu.cfs_quota_us": str(size.vcpus * _PERIOD_US),
            },
            "pipes": (str(bundle / files.TO_AGENT), str(bundle / files.FROM_AGENT)),
        },
    )
