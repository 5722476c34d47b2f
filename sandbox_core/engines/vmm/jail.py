"""What a VMM may see and be. Only plans are made here; the launcher carries them out.

In every jail the VMM finds its bundle's files under `JAIL`, so a saved state, which records
paths, restores anywhere. Each file is mounted alone, and none that other guests have is writable.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from sandbox_core.engines.bundle import GIB, MIB, SOCKETS, Bundle, Size
from sandbox_core.engines.launch_plan import STAGE, Bind, Plan, Served
from sandbox_core.engines.layers import forms
from sandbox_core.engines.vmm import files
from sandbox_core.engines.vmm.firecracker_release import Binaries
from sandbox_core.system.jailed import bubblewrap, run_as

JAIL = Path("/vm")
WRITABLE = (files.DISK, files.NEW_MEMORY, files.NEW_STATE, SOCKETS)


def _binds(bundle: Bundle, root: Path) -> list[Bind]:
    return [
        Bind(source=str(bundle / name), target=str(root / name), writable=name in WRITABLE)
        for name in (*files.BOOT_FILES, files.MEMORY, files.STATE, *WRITABLE)
        if (bundle / name).exists()
    ]


def _served(bundle: Bundle, root: Path) -> list[Served]:
    return [
        Served(source=str(bundle / name), target=str(root / name), mapped=name == files.MEMORY)
        for name in files.LAYERED
        if forms.is_layered(bundle / name)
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
        max_file_bytes=max(size.disk_gib * GIB, size.memory_mib * MIB),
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
    root = bundle / STAGE / binaries.firecracker.resolve().name / "vm" / "root" / JAIL.name
    plan = _plan(bundle, size, uid, argv)
    plan["binds"], plan["served"] = _binds(bundle, root), _served(bundle, root)
    return plan


def bubblewrap_plan(
    bundle: Bundle, size: Size, uid: int, options: Sequence[str], command: Sequence[str]
) -> Plan:
    """An empty root that holds the bundle's files and whatever `options` add."""
    argv = [
        *bubblewrap(),
        *("--as-pid-1", "--new-session", "--hostname", "vmm"),
        *("--dir", str(JAIL), "--dir", "/dev"),
    ]
    for device in ("/dev/null", "/dev/urandom"):
        argv += ["--dev-bind", device, device]
    for bind in _binds(bundle, JAIL):
        argv += ["--bind" if bind["writable"] else "--ro-bind", bind["source"], bind["target"]]
    served = _served(bundle, bundle / STAGE)
    for each in served:
        argv += ["--bind", each["target"], str(JAIL / Path(each["target"]).name)]
    plan = _plan(bundle, size, uid, [*argv, *options, *run_as(uid), *command])
    plan["served"] = served
    return plan
