"""What a VMM may see and be. Only plans are made here; the launcher carries them out.

In every jail the VMM finds its bundle's files under `JAIL`, so a saved state, which records
paths, restores anywhere. Each file is mounted alone, and only the disk and the two files for
saving are writable.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from sandbox_core.engines import bundle as files
from sandbox_core.engines.bundle import Bundle, Size
from sandbox_core.engines.launch_plan import Bind, Plan
from sandbox_core.install.firecracker_release import Binaries
from sandbox_core.system.programs import require_program

JAIL = Path("/vm")
WRITABLE = (files.DISK, files.NEW_MEMORY, files.NEW_STATE, files.SOCKETS)
STAGE = "jail"

# Above the ranges that distributions give to users, services and containers.
_FIRST_UID = 1_900_000_000


def vmm_uid(pid: int) -> int:
    """Under root, each VMM has a uid that no other running process has, whatever its home."""
    return os.geteuid() or _FIRST_UID + pid


def _binds(bundle: Bundle, root: Path) -> list[Bind]:
    return [
        Bind(source=str(bundle / name), target=str(root / name), writable=name in WRITABLE)
        for name in (*files.BOOT_FILES, files.MEMORY, files.STATE, *WRITABLE)
        if (bundle / name).exists()
    ]


def _plan(bundle: Bundle, size: Size, uid: int, argv: list[str]) -> Plan:
    return Plan(
        argv=argv,
        uid=uid,
        pass_tap=False,
        stage=str(bundle / STAGE),
        binds=[],
        stdin=os.devnull,
        extra="",
        max_file_bytes=max(size.disk_gib * files.GIB, size.memory_mib * files.MIB),
        cgroups=[],
    )


def jailer_plan(
    bundle: Bundle, size: Size, uid: int, binaries: Binaries, arguments: Sequence[str]
) -> Plan:
    """Firecracker's own jailer, which needs root.

    Its directory is a private tmpfs. That leaves nothing to clean up, and its device nodes work
    even where the home is mounted nodev.
    """
    argv = [
        *(str(binaries.jailer), "--id", "vm", "--exec-file", str(binaries.firecracker)),
        *("--uid", str(uid), "--gid", str(uid), "--chroot-base-dir", str(bundle / STAGE)),
        *("--", *arguments),
    ]
    plan = _plan(bundle, size, uid, argv)
    root = bundle / STAGE / binaries.firecracker.resolve().name / "vm" / "root"
    plan["binds"] = _binds(bundle, root / JAIL.name)
    return plan


def bubblewrap_plan(
    bundle: Bundle, size: Size, uid: int, options: Sequence[str], command: Sequence[str]
) -> Plan:
    """An empty root that holds the bundle's files and whatever `options` add."""
    argv = [
        str(require_program("bwrap")),
        *("--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
        *("--as-pid-1", "--new-session", "--hostname", "vmm", "--cap-drop", "ALL"),
        *("--dir", str(JAIL), "--dir", "/dev"),
    ]
    for device in ("/dev/null", "/dev/urandom"):
        argv += ["--dev-bind", device, device]
    for bind in _binds(bundle, JAIL):
        argv += ["--bind" if bind["writable"] else "--ro-bind", bind["source"], bind["target"]]
    argv += [*options, "--remount-ro", "/", "--chdir", "/"]
    if os.geteuid() != 0:
        argv += ["--unshare-user", "--"]
    else:
        # In a user namespace root would still own the host's files, so it really changes user.
        for capability in ("CAP_SETUID", "CAP_SETGID", "CAP_SETPCAP"):
            argv += ["--cap-add", capability]
        argv += ["--", str(require_program("setpriv")), f"--reuid={uid}", f"--regid={uid}"]
        argv += ["--clear-groups", "--inh-caps=-all", "--bounding-set=-all", "--"]
    return _plan(bundle, size, uid, [*argv, *command])


def system_software() -> list[str]:
    """Options that let a dynamically linked program run. They show no data or settings."""
    options = ["--ro-bind", "/usr", "/usr"]
    for name in ("/bin", "/lib", "/lib64"):
        if Path(name).is_symlink():
            options += ["--symlink", os.readlink(name), name]
        else:
            options += ["--ro-bind-try", name, name]
    return options
