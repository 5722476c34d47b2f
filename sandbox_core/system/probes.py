"""Looking at the host's devices and settings. This blocks, and imports on any system."""

import os
from pathlib import Path

from sandbox_core.system import architecture


def kvm_obstacle(*, root: Path = Path("/")) -> str | None:
    """Why KVM cannot be used and what would fix it, or None if a trial boot is worth making."""
    # The processor comes first, since no change to /dev/kvm would help with these two.
    if (root / "sys/module/kvm_pvm").exists():
        return (
            "KVM on this host is PVM, which cannot boot a stock kernel. Use bare metal, or a VM "
            "with nested hardware virtualization."
        )
    if obstacle := architecture.virtualization_obstacle(read_or_empty(root / "proc/cpuinfo")):
        return obstacle
    match try_to_open(root / "dev/kvm"):
        case None:
            return None
        case FileNotFoundError():
            return (
                "There is no /dev/kvm. Run `sudo modprobe kvm_intel` or `sudo modprobe kvm_amd`. "
                "A container needs `--device /dev/kvm`."
            )
        case PermissionError():
            return (
                "This user may not open /dev/kvm. Run `sudo usermod -aG kvm $USER` and log in "
                "again, then run `firecell daemon stop`. A container needs `--device /dev/kvm`."
            )
        case error:
            return f"/dev/kvm cannot be opened: {error.strerror}. See `sudo dmesg | grep -i kvm`."


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def try_to_open(device: Path) -> OSError | None:
    # Modes do not tell the whole story: ACLs, device cgroups and security modules have a say.
    try:
        os.close(os.open(device, os.O_RDWR | os.O_NONBLOCK))
    except OSError as error:
        return error
    return None
