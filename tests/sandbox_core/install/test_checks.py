import os
import platform
import pwd
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from sandbox_core.errors import FirecellError
from sandbox_core.install import checks
from sandbox_core.install.checks import Check, host_checks, require_supported_host
from sandbox_core.system import programs
from sandbox_core.system.packages import QEMU
from sandbox_core.system.probes import kvm_obstacle

NOBODY = 65534
REAL_PROBE = checks.NAMESPACE_PROBE
HEALTHY = {
    "dev/kvm": "",
    "dev/net/tun": "",
    "etc/subuid": "ada:100000:65536\n",
    "etc/subgid": "ada:100000:65536\n",
    "proc/cpuinfo": "processor\t: 0\nflags\t\t: fpu vmx sse2\n",
    "proc/sys/kernel/osrelease": "6.8.0-45-generic\n",
    "proc/sys/kernel/apparmor_restrict_unprivileged_userns": "0\n",
    "proc/sys/kernel/unprivileged_userns_clone": "1\n",
    "proc/sys/user/max_user_namespaces": "15000\n",
}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A healthy host, seen by root. The path is relative, so that any user can follow it."""
    monkeypatch.chdir(tmp_path)
    root = Path()
    for name, text in HEALTHY.items():
        write(root / name, text)
    for name in ("mmdebstrap", "sqfstar", "mke2fs", "bwrap", "setpriv", "newuidmap", "newgidmap"):
        write(root / "bin" / name, "")
    keyring = root / "usr/share/keyrings/debian-archive-keyring.gpg"
    keyring.parent.mkdir(parents=True)
    keyring.write_bytes(bytes.fromhex("225629DF75B188BD"))
    for path in (root, *root.rglob("*")):
        path.chmod(0o755)
    monkeypatch.setattr(programs, "SYSTEM_PATH", "bin")
    monkeypatch.setenv("PATH", "bin")
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    return root


@pytest.fixture
def as_ada(root, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(pwd, "getpwuid", {1000: SimpleNamespace(pw_name="ada")}.__getitem__)
    monkeypatch.setattr(checks, "NAMESPACE_PROBE", "pass")


@contextmanager
def bound_by_file_modes():
    """Root can open any file, so it steps down for the block."""
    uid = os.getuid()
    os.seteuid(uid or NOBODY)
    try:
        yield
    finally:
        os.seteuid(uid)


def check(root, name, also=()):
    return {item.name: item for item in host_checks(also, root=root)}[name]


@pytest.mark.parametrize(
    ("flags", "usable"), [("fpu vmx", True), ("svm fpu", True), ("fpu svm_lock", False)]
)
def test_kvm_needs_hardware_virtualization(root, flags, usable):
    write(root / "proc/cpuinfo", f"model name\t: vmx\nflags\t\t: {flags}\n")
    obstacle = kvm_obstacle(root=root)
    assert obstacle is None if usable else "no vmx or svm flag" in obstacle


def test_pvm_is_ruled_out_though_its_device_opens(root):
    assert kvm_obstacle(root=root) is None
    (root / "sys/module/kvm_pvm").mkdir(parents=True)
    assert "is PVM" in kvm_obstacle(root=root)


def test_kvm_needs_its_device(root):
    assert kvm_obstacle(root=root) is None
    (root / "dev/kvm").unlink()
    assert "modprobe kvm_intel" in kvm_obstacle(root=root)
    (root / "dev/kvm").mkdir()
    assert "cannot be opened: Is a directory" in kvm_obstacle(root=root)


def test_kvm_needs_permission(root):
    (root / "dev/kvm").chmod(0o444)
    with bound_by_file_modes():
        assert "usermod -aG kvm" in kvm_obstacle(root=root)
    (root / "dev/kvm").chmod(0o666)
    with bound_by_file_modes():
        assert kvm_obstacle(root=root) is None


@pytest.mark.parametrize(
    ("system", "machine"), [("Darwin", "x86_64"), ("Windows", "AMD64"), ("Linux", "aarch64")]
)
def test_other_platforms_are_told_so_and_nothing_more(root, monkeypatch, system, machine):
    require_supported_host()
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    with pytest.raises(FirecellError, match=f"not_ready: This host is {system} on {machine}"):
        require_supported_host()
    [only] = host_checks([QEMU], root=root)
    assert (only.name, only.ok) == ("platform", False)
    assert "x86-64 Linux" in only.fix


def test_the_module_imports_without_unix_modules():
    code = (
        "import os, sys\n"
        "sys.modules.update(fcntl=None, pwd=None, grp=None, resource=None, termios=None)\n"
        "del os.geteuid, os.killpg, os.O_NONBLOCK\n"
        f"import {checks.__name__}\n"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=30)


def test_root_needs_no_user_namespaces(root):
    assert host_checks(root=root) == [
        Check("platform", True, "Linux on x86_64", None),
        Check("kernel", True, "Linux 6.8.0-45-generic", None),
        Check("programs", True, "all are installed", None),
        Check("tun", True, "/dev/net/tun can be opened", None),
    ]


def test_a_user_has_two_more_checks(root, as_ada):
    assert host_checks(root=root)[4:] == [
        Check("user namespaces", True, "they work without root", None),
        Check("subordinate ids", True, "ada has ranges in /etc/subuid and /etc/subgid", None),
    ]


@pytest.mark.parametrize(
    ("release", "ok"),
    [("5.10.0", True), ("6.1", True), ("10.0.1", True), ("5.9.16", False), ("", False)],
)
def test_the_kernel_must_be_recent(root, release, ok):
    write(root / "proc/sys/kernel/osrelease", release)
    result = check(root, "kernel")
    assert (result.ok, result.fix) == (ok, None if ok else "Boot Linux 5.10 or later.")


def test_missing_programs_are_named_with_their_packages(root):
    assert check(root, "programs").ok
    result = check(root, "programs", [QEMU])
    assert (result.ok, result.detail) == (False, "missing qemu-system-x86_64")
    assert "apt: qemu-system-x86;" in result.fix


def test_tun_must_exist_and_open(root):
    tun = root / "dev/net/tun"
    tun.chmod(0o666)
    with bound_by_file_modes():
        assert check(root, "tun").ok
    tun.chmod(0o400)
    with bound_by_file_modes():
        result = check(root, "tun")
    assert (result.ok, result.detail) == (False, "/dev/net/tun cannot be opened: Permission denied")
    assert "chmod 0666" in result.fix
    tun.unlink()
    assert "modprobe tun" in check(root, "tun").fix


@pytest.mark.parametrize(
    ("setting", "value", "fix"),
    [
        (
            "kernel/apparmor_restrict_unprivileged_userns",
            "1",
            "sysctl kernel.apparmor_restrict_unprivileged_userns=0",
        ),
        ("kernel/apparmor_restrict_unprivileged_userns", "1", "flags=(unconfined) { userns, }"),
        ("kernel/unprivileged_userns_clone", "0", "sysctl kernel.unprivileged_userns_clone=1"),
        ("user/max_user_namespaces", "0", "sysctl user.max_user_namespaces=15000"),
        ("user/max_net_namespaces", "0", "sysctl user.max_net_namespaces=15000"),
        ("user/max_user_namespaces", "15000", "seccomp"),
    ],
)
def test_the_trial_decides_and_the_settings_explain(root, as_ada, monkeypatch, setting, value, fix):
    write(root / "proc/sys" / setting, value + "\n")
    assert check(root, "user namespaces").ok

    monkeypatch.setattr(checks, "NAMESPACE_PROBE", "raise SystemExit('not permitted')")
    result = check(root, "user namespaces")
    assert (result.ok, result.detail) == (False, "not permitted")
    assert fix in result.fix
    assert result.fix.count("sudo sysctl") <= 1


def test_a_trial_that_hangs_fails(root, as_ada, monkeypatch):
    monkeypatch.setattr(checks, "NAMESPACE_PROBE", "import time; time.sleep(60)")
    monkeypatch.setattr(checks, "PROBE_TIMEOUT_S", 0.1)
    result = check(root, "user namespaces")
    assert not result.ok
    assert "took over" in result.detail


def test_the_real_trial_notices_a_namespace_that_is_of_no_use(root, as_ada, monkeypatch):
    monkeypatch.setattr(checks, "NAMESPACE_PROBE", REAL_PROBE)
    result = check(root, "user namespaces")
    if result.detail.startswith("cannot "):
        pytest.skip(f"this host {result.detail}")
    assert result.ok

    # The child enters a user namespace of its own, and forbids network namespaces only there.
    restrict = (
        "import ctypes, os, pathlib\n"
        "uid, gid = os.geteuid(), os.getegid()\n"
        "assert ctypes.CDLL(None).unshare(0x10000000) == 0\n"
        "pathlib.Path('/proc/self/setgroups').write_text('deny')\n"
        "pathlib.Path('/proc/self/uid_map').write_text(f'0 {uid} 1')\n"
        "pathlib.Path('/proc/self/gid_map').write_text(f'0 {gid} 1')\n"
        "pathlib.Path('/proc/sys/user/max_net_namespaces').write_text('0')\n"
    )
    monkeypatch.setattr(checks, "NAMESPACE_PROBE", restrict + REAL_PROBE)
    result = check(root, "user namespaces")
    assert not result.ok
    assert result.detail.startswith("cannot make mount, pid and network namespaces")


@pytest.mark.parametrize(
    ("file", "text", "fix"),
    [
        ("subuid", "", "Run `sudo usermod --add-subuids 100000-165535 ada`."),
        (
            "subgid",
            "adam:165536:65536\nnonsense\n#ada:1:65536\nbob:100000:65536\n",
            "Run `sudo usermod --add-subgids 231072-296607 ada`.",
        ),
        (
            "subuid",
            "ada:100000:1000\nada:200000:65536\n",
            "Make the first range of ada in /etc/subuid 65536 long.",
        ),
    ],
    ids=["empty", "only others", "too few"],
)
def test_subordinate_ids_are_needed(root, as_ada, file, text, fix):
    assert check(root, "subordinate ids").ok
    write(root / "etc" / file, text)
    result = check(root, "subordinate ids")
    assert (result.ok, result.fix) == (False, fix)


def test_a_uid_without_a_name_has_no_subordinate_ids(root, as_ada, monkeypatch):
    assert check(root, "subordinate ids").ok
    monkeypatch.setattr(os, "geteuid", lambda: 1001)
    result = check(root, "subordinate ids")
    assert (result.ok, result.detail) == (False, "uid 1001 has no user name")
