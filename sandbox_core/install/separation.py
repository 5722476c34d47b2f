"""Host settings that matter only where tenants distrust each other, and so are only advice.

They follow `docs/prod-host-setup.md` in Firecracker's source. Everything here blocks.
"""

from pathlib import Path

from sandbox_core.install.checks import Check
from sandbox_core.system.probes import read_or_empty

_PROCESSORS = "sys/devices/system/cpu"


def check_tenant_separation(root: Path = Path("/")) -> list[Check]:
    flaws = sorted(
        path.name
        for path in (root / _PROCESSORS).glob("vulnerabilities/*")
        if read_or_empty(path).startswith("Vulnerable")
    )
    risks = (
        (
            "SMT",
            read_or_empty(root / _PROCESSORS / "smt/active") == "1",
            "is on, so guests can share a core",
            "boot with `nosmt`",
        ),
        (
            "KSM",
            read_or_empty(root / "sys/kernel/mm/ksm/run") == "1",
            "is on, so the pages of guests can be merged",
            "write 2 to /sys/kernel/mm/ksm/run",
        ),
        (
            "swap",
            "\n" in read_or_empty(root / "proc/swaps"),
            "is on, so secrets and guests' memory can reach the disk",
            "run `sudo swapoff -a`, or encrypt it",
        ),
        (
            "processor",
            bool(flaws),
            f"has no mitigation for {', '.join(flaws)}",
            "update its microcode and the kernel, and boot without `mitigations=off`",
        ),
    )
    return [
        Check(name, True, detail, f"For tenants who distrust each other, {fix}.")
        for name, is_present, detail, fix in risks
        if is_present
    ]
