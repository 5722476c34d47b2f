"""Facts about this host, for `firecell doctor` and `firecell setup`.

Everything here blocks, briefly, and changes nothing. `root` is where /dev, /etc, /proc and /sys are
looked for. The module imports on any system, so that any system can be told it is unsupported.
"""

import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sandbox_core.errors import not_ready
from sandbox_core.system import architecture
from sandbox_core.system.packages import Requirement, describe, missing_packages
from sandbox_core.system.probes import read_or_empty, try_to_open

_MIN_KERNEL = (5, 10)
# An image has files of ids up to that of `nobody`, 65534. This is also what useradd allots.
_SUBORDINATE_ID_COUNT = 65536
_FIRST_SUBORDINATE_ID = 100_000
PROBE_TIMEOUT_S = 40

# Making the namespace proves too little: under Ubuntu's AppArmor restriction that succeeds, and
# then every use of a capability fails. So go on to the steps that a jail takes. This needs a
# process of its own, because there is no way back and a process with threads may not do it.
NAMESPACE_PROBE = """
import ctypes, os, sys

NEWNS, NEWUSER, NEWPID, NEWNET = 0x20000, 0x10000000, 0x20000000, 0x40000000
libc = ctypes.CDLL(None, use_errno=True)
uid = os.geteuid()

def unshare(flags, what):
    if libc.unshare(flags) != 0:
        sys.exit(f"cannot make {what}: {os.strerror(ctypes.get_errno())}")

unshare(NEWUSER, "a user namespace")
try:
    with open("/proc/self/uid_map", "w") as file:
        file.write(f"0 {uid} 1")
except OSError as error:
    sys.exit(f"cannot map ids in a user namespace: {error.strerror}")
unshare(NEWNS | NEWPID | NEWNET, "mount, pid and network namespaces in a user namespace")
"""

# The settings that forbid namespaces: name, the value that forbids, and one that allows.
_NAMESPACE_SYSCTLS = (
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("user.max_user_namespaces", "0", "15000"),
    ("user.max_mnt_namespaces", "0", "15000"),
    ("user.max_pid_namespaces", "0", "15000"),
    ("user.max_net_namespaces", "0", "15000"),
)
_APPARMOR_SYSCTL = "kernel.apparmor_restrict_unprivileged_userns"
_APPARMOR_PROFILE = "/etc/apparmor.d/firecell"


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    fix: str | None = None


def require_supported_host() -> None:
    """Raise `not_ready` unless machines can run on this kind of host."""
    check = _check_platform()
    if not check.ok:
        raise not_ready(f"This host is {check.detail}. {check.fix}")


def host_checks(also: Sequence[Requirement] = (), *, root: Path = Path("/")) -> list[Check]:
    """Check all that this user needs of the host, apart from KVM."""
    supported = _check_platform()
    if not supported.ok:
        return [supported]
    checks = [supported, _check_kernel(root), _check_programs(also, root), _check_tun(root)]
    if os.geteuid() != 0:
        checks += [_check_user_namespaces(root), _check_subordinate_ids(root)]
    return checks


def _check_platform() -> Check:
    system, machine = platform.system(), platform.machine()
    ok = (system, machine) == ("Linux", architecture.MACHINE)
    fix = (
        f"firecell runs machines only on {architecture.LABEL} Linux. Run it on such a host, and "
        "reach that from here with `firecell install CLIENT --ssh USER@HOST`."
    )
    return Check("platform", ok, f"{system} on {machine}", None if ok else fix)


def _check_kernel(root: Path) -> Check:
    release = read_or_empty(root / "proc/sys/kernel/osrelease") or "of an unknown version"
    version = re.match(r"(\d+)\.(\d+)", release)
    ok = version is not None and (int(version[1]), int(version[2])) >= _MIN_KERNEL
    fix = f"Boot Linux {_MIN_KERNEL[0]}.{_MIN_KERNEL[1]} or later."
    return Check("kernel", ok, f"Linux {release}", None if ok else fix)


def _check_programs(also: Sequence[Requirement], root: Path) -> Check:
    missing = missing_packages(also, root=root)
    if not missing:
        return Check("programs", True, "all are installed")
    detail = f"missing {', '.join(item.program for item in missing)}"
    fix = f"Run `firecell setup`, or install:\n{describe(missing)}"
    return Check("programs", False, detail, fix)


def _check_tun(root: Path) -> Check:
    error = try_to_open(root / "dev/net/tun")
    if error is None:
        return Check("tun", True, "/dev/net/tun can be opened")
    fix = "Run `sudo modprobe tun`."
    if isinstance(error, PermissionError):
        fix = (
            "Run `sudo chmod 0666 /dev/net/tun`. That is its usual mode, and a safe one, since "
            "making an interface also takes CAP_NET_ADMIN; some hosts leave it at 0600."
        )
    detail = f"/dev/net/tun cannot be opened: {error.strerror}"
    return Check("tun", False, detail, f"{fix} A container needs `--device /dev/net/tun`.")


def _check_user_namespaces(root: Path) -> Check:
    name = "user namespaces"
    try:
        probe = subprocess.run(
            [sys.executable, "-I", "-S", "-c", NAMESPACE_PROBE],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=PROBE_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        detail = f"a trial took over {PROBE_TIMEOUT_S:.0f} s"
        return Check(name, False, detail, "Try again when the host is less busy.")
    except OSError as error:
        detail = f"a trial could not start: {error.strerror}"
        return Check(name, False, detail, f"See that this user can run {sys.executable}.")
    if probe.returncode == 0:
        return Check(name, True, "they work without root")
    last_line = probe.stderr.strip().rpartition("\n")[2]
    detail = last_line or f"a trial ended with status {probe.returncode}"
    return Check(name, False, detail, _fix_for_namespaces(root))


def _fix_for_namespaces(root: Path) -> str:
    def sysctl(name: str) -> str:
        return read_or_empty(root / "proc/sys" / name.replace(".", "/"))

    fixes = [
        f"Run `sudo sysctl {name}={allowing}`, and keep that setting in /etc/sysctl.d."
        for name, forbidding, allowing in _NAMESPACE_SYSCTLS
        if sysctl(name) == forbidding
    ]
    if sysctl(_APPARMOR_SYSCTL) == "1":
        python, path = os.path.realpath(sys.executable), _APPARMOR_PROFILE
        fixes.append(
            f"AppArmor restricts them, as Ubuntu does from 24.04. To let {python} and all that it "
            f"starts make them, run:\n  echo {shlex.quote(apparmor_profile(python))} | "
            f"sudo tee {path} && sudo apparmor_parser -r {path}\nOr lift the restriction for every "
            f"program with `sudo sysctl {_APPARMOR_SYSCTL}=0`, and keep that in /etc/sysctl.d."
        )
    if not fixes:
        fixes.append(
            "A container's seccomp profile or a security module forbids them. Allow them there."
        )
    return " ".join([*fixes, "Or run firecell as root."])


def apparmor_profile(program: str) -> str:
    """It confines nothing, as with Ubuntu's own profiles for programs that make sandboxes."""
    # AppArmor reads a path as a pattern, in which `?` stands for any one byte.
    pattern = re.sub(rb"[^\w/. +-]", b"?", os.fsencode(program)).decode()
    return f'abi <abi/4.0>, profile firecell "{pattern}" flags=(unconfined) {{ userns, }}'


def _check_subordinate_ids(root: Path) -> Check:
    import pwd  # Windows has no such module.

    name = "subordinate ids"
    try:
        user = pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        detail = f"uid {os.geteuid()} has no user name"
        return Check(name, False, detail, "Run firecell as a user that `useradd` made.")

    faults, fixes = [], []
    for file, option in (("etc/subuid", "--add-subuids"), ("etc/subgid", "--add-subgids")):
        ranges = _id_ranges(root / file)
        # As mmdebstrap reads the file: by name, never by number, and only the first match.
        own = next((ids for owner, ids in ranges if owner == user), None)
        if own is None:
            # Past every range in use: whoever shares a range can take the other's files.
            first = max([_FIRST_SUBORDINATE_ID, *(ids.stop for _, ids in ranges)])
            span = f"{first}-{first + _SUBORDINATE_ID_COUNT - 1}"
            faults.append(f"{user} has no range in /{file}")
            fixes.append(f"Run `sudo usermod {option} {span} {shlex.quote(user)}`.")
        elif (count := own.stop - own.start) < _SUBORDINATE_ID_COUNT:
            faults.append(f"{user} has only {count} ids in /{file}")
            fixes.append(f"Make the first range of {user} in /{file} {_SUBORDINATE_ID_COUNT} long.")
    if faults:
        return Check(name, False, "; ".join(faults), " ".join(fixes))
    return Check(name, True, f"{user} has ranges in /etc/subuid and /etc/subgid")


def _id_ranges(path: Path) -> list[tuple[str, range]]:
    entries = re.findall(r"^([^:#\n]+):([0-9]+):([0-9]+)$", read_or_empty(path), re.MULTILINE)
    return [(owner, range(int(first), int(first) + int(count))) for owner, first, count in entries]
