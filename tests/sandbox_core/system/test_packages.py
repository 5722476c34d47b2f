"""Every package manager here is a stand-in script, and no real one can be found."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from sandbox_core.errors import FirecellError
from sandbox_core.system import packages, programs
from tests.support.terminals import ASKING_SUDO, run_on_terminal

TRIXIE_KEY = bytes.fromhex("04B54C3CDCA79751B16BC6B5225629DF75B188BD")
BOOKWORM_KEY = bytes.fromhex("B8B80B5B623EAB6AD8775C45B7C5D7D6350947F8")
OTHER_KEY = bytes(range(20))
APT_INSTALL = ["install", "-y", "--no-install-recommends", "-o", "DPkg::Lock::Timeout=300"]


@dataclass
class Host:
    root: Path

    @property
    def bin(self):
        return self.root / "bin"

    @property
    def keyring(self):
        return self.root / "usr/share/keyrings/debian-archive-keyring.gpg"

    @property
    def log(self):
        return self.root / "home/setup.log"

    def add(self, name, script=""):
        path = self.bin / name
        path.write_text(f'#!/bin/sh\necho "{name} $*" >> "{self.root}/calls"\n{script}\n')
        path.chmod(0o755)
        return str(path)

    def remove(self, *names):
        for name in names:
            (self.bin / name).unlink()

    def provides(self, package, program):
        """Script for a package manager that installs `program` when asked for `package`."""
        return f'case " $* " in *" {package} "*) /bin/cp /bin/true "{self.bin}/{program}";; esac\n'

    def become_fedora(self):
        (self.root / "etc/debian_version").unlink()

    def calls(self):
        return (self.root / "calls").read_text().splitlines()

    def missing(self, also=()):
        return packages.missing_packages(also, root=self.root)

    def commands(self):
        return packages.install_commands(self.missing(), root=self.root)

    def install(self):
        said = []
        packages.install(self.missing(), said.append, self.log, root=self.root)
        return said

    def refusal(self):
        with pytest.raises(FirecellError) as caught:
            self.install()
        assert caught.value.code == "not_ready"
        assert "firecell setup" in caught.value.message
        return caught.value.message


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A Debian host, seen by root, that has all that root needs with KVM."""
    host = Host(tmp_path)
    for directory in (host.bin, host.keyring.parent, tmp_path / "etc"):
        directory.mkdir(parents=True)
    (tmp_path / "etc/debian_version").write_text("13.1\n")
    host.keyring.write_bytes(OTHER_KEY + TRIXIE_KEY)
    for name in ("mmdebstrap", "sqfstar", "mke2fs", "bwrap", "setpriv"):
        host.add(name)
    monkeypatch.setattr(programs, "SYSTEM_PATH", str(host.bin))
    monkeypatch.setenv("PATH", str(host.bin))
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert [programs.find_program(name) for name in ("apt-get", "dnf", "sudo")] == [None] * 3
    return host


@pytest.fixture
def user_host(host, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    return host


def names(requirements):
    return [item.program for item in requirements]


def test_qemu_is_needed_only_for_emulation(host):
    assert host.missing() == []
    assert names(host.missing([packages.QEMU])) == ["qemu-system-x86_64"]


def test_root_needs_setpriv_and_others_need_id_mappers(host, monkeypatch):
    host.remove("setpriv")
    assert names(host.missing()) == ["setpriv"]
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert names(host.missing()) == ["newuidmap", "newgidmap"]


@pytest.mark.parametrize(
    ("key", "usable"),
    [(TRIXIE_KEY, True), (BOOKWORM_KEY, True), (OTHER_KEY, False), (None, False)],
    ids=["trixie", "bookworm", "too old", "absent"],
)
def test_the_keyring_must_hold_a_key_that_signs_debian_13(host, key, usable):
    host.keyring.unlink()
    if key:
        host.keyring.write_bytes(key)
    assert packages.debian_keyring(root=host.root) == (host.keyring if usable else None)
    assert names(host.missing()) == ([] if usable else ["debian-archive-keyring.gpg"])


def test_a_linked_keyring_keeps_the_suffix_that_apt_accepts(host):
    host.keyring.symlink_to(host.keyring.rename(host.keyring.with_suffix(".pgp")))
    assert packages.debian_keyring(root=host.root) == host.keyring


def test_describe_names_both_packages(host):
    host.remove("bwrap")
    assert packages.describe(host.missing([packages.QEMU])).splitlines() == [
        "- bwrap, which jails the VMM (apt: bubblewrap; dnf: bubblewrap).",
        "- qemu-system-x86_64, which emulates machines where KVM cannot run them "
        "(apt: qemu-system-x86; dnf: qemu-system-x86-core).",
    ]


def test_the_distribution_chooses_between_apt_and_dnf(host):
    apt, dnf = host.add("apt-get"), host.add("dnf")
    host.keyring.unlink()
    assert host.commands() == [[apt, "update"], [apt, *APT_INSTALL, "debian-archive-keyring"]]
    host.become_fedora()
    assert host.commands() == [[dnf, "install", "-y", "debian-keyring"]]


def test_without_a_package_manager_the_packages_are_named(host):
    host.remove("bwrap")
    assert host.commands() is None
    assert "apt: bubblewrap" in host.refusal()

    host.add("apt-get", host.provides("bubblewrap", "bwrap"))
    host.install()
    assert host.missing() == []


def test_a_user_installs_through_sudo_or_not_at_all(user_host):
    host = user_host
    apt = host.add(
        "apt-get", host.provides("uidmap", "newuidmap") + host.provides("uidmap", "newgidmap")
    )
    assert host.commands() is None
    assert "apt: uidmap" in host.refusal()

    host.add("sudo", 'exec /usr/bin/env "$@"')
    install = " ".join([*APT_INSTALL, "uidmap"])
    assert host.install() == ["Installing system packages: uidmap"]
    assert host.calls() == [
        f"sudo DEBIAN_FRONTEND=noninteractive {apt} update",
        "apt-get update",
        f"sudo DEBIAN_FRONTEND=noninteractive {apt} {install}",
        f"apt-get {install}",
    ]
    assert host.missing() == []


def test_nothing_runs_when_nothing_is_missing(host):
    host.add("apt-get")
    assert host.install() == []
    assert not (host.root / "calls").exists()


def test_the_package_managers_output_goes_only_to_the_log(host, capfd):
    host.remove("bwrap")
    script = 'echo "$1 $DEBIAN_FRONTEND"; echo warning >&2\n'
    apt = host.add("apt-get", script + host.provides("bubblewrap", "bwrap"))
    host.install()
    assert capfd.readouterr() == ("", "")
    assert host.log.read_text().splitlines() == [
        f"Running `{apt} update`",
        "update noninteractive",
        "warning",
        f"Running `{apt} {' '.join(APT_INSTALL)} bubblewrap`",
        "install noninteractive",
        "warning",
    ]


def test_sudo_can_ask_for_a_password_on_the_terminal(host):
    host.add("apt-get", "echo unpacking\n" + host.provides("skopeo", "skopeo"))
    host.add("sudo", ASKING_SUDO)
    program = (
        "import os, pathlib\n"
        "from sandbox_core.system import packages, programs\n"
        f"programs.SYSTEM_PATH, os.geteuid = {str(host.bin)!r}, lambda: 1000\n"
        f"root, log = map(pathlib.Path, {[str(host.root), str(host.log)]})\n"
        "packages.install([packages.SKOPEO], print, log, root=root)\n"
    )
    status, shown = run_on_terminal([sys.executable, "-c", program], "secret\n" * 2)
    assert status == 0
    assert shown.count("Password:") == 2
    assert "unpacking" not in shown
    assert "secret" not in host.log.read_text()


def test_a_failed_update_does_not_stop_the_install(host):
    host.remove("bwrap")
    host.add("apt-get", '[ "$1" = update ] && exit 100\n' + host.provides("bubblewrap", "bwrap"))
    host.install()
    assert host.missing() == []


def test_a_failed_install_gives_the_command_its_status_and_the_log(host):
    host.remove("bwrap")
    host.add("apt-get", '[ "$1" = update ] || { echo "E: no such package" >&2; exit 100; }')
    assert f"bubblewrap` failed with status 100. The output is in {host.log}." in host.refusal()
    assert "E: no such package" in host.log.read_text()


def test_a_package_manager_that_cannot_start_is_reported(host):
    host.remove("bwrap")
    Path(host.add("apt-get")).write_bytes(b"\0not a program")
    assert "could not start: Exec format error" in host.refusal()


def test_a_package_that_is_too_old_is_noticed_afterwards(host):
    host.remove("bwrap")
    host.keyring.write_bytes(OTHER_KEY)
    host.add("apt-get", host.provides("bubblewrap", "bwrap"))
    message = host.refusal()
    assert "2023.1 or later" in message
    assert "bwrap" not in message


def test_dnf_installs_the_rest_where_it_has_no_mmdebstrap(host):
    host.become_fedora()
    host.remove("mmdebstrap", "bwrap")
    unknown = 'case "$*" in *mmdebstrap*) exit 1;; esac\n'
    host.add("dnf", unknown + host.provides("bubblewrap", "bwrap"))
    assert "Where it is not packaged" in host.refusal()
    assert names(host.missing()) == ["mmdebstrap"]

    host.add("dnf", host.provides("mmdebstrap", "mmdebstrap"))
    host.install()
    assert host.missing() == []


def test_a_command_that_overruns_is_ended(host, monkeypatch):
    monkeypatch.setattr(packages, "COMMAND_TIMEOUT_S", 2)
    host.remove("bwrap")
    host.add("apt-get", f'echo $$ > "{host.root}/pid"; exec /bin/sleep 60')
    assert f"update` took over 2 s. The output is in {host.log}." in host.refusal()
    assert host.calls() == ["apt-get update"]
    assert not Path("/proc", (host.root / "pid").read_text().strip()).exists()
