"""The host's packages that firecell needs, and installing them. Everything here blocks.

`root` is where /etc and /usr are looked for.
"""

import os
import shlex
import subprocess
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from sandbox_core.errors import not_ready
from sandbox_core.system import architecture
from sandbox_core.system.programs import find_program

# For each run of the package manager.
COMMAND_TIMEOUT_S = 1800
_STOP_GRACE_S = 15
# A fresh cloud host is often in the middle of its unattended upgrades.
_DPKG_LOCK_WAIT_S = 300

# Debian, Ubuntu and Fedora all put it here.
_KEYRING_PATH = "usr/share/keyrings/debian-archive-keyring.gpg"
# Debian signs a release with its own archive key and with that of the release before it, and one
# good signature satisfies apt. So a keyring from 2023 will do, and one from 2021 will not.
_TRIXIE_SIGNER_IDS = (
    bytes.fromhex("225629DF75B188BD"),  # Debian Archive Automatic Signing Key (13/trixie)
    bytes.fromhex("B7C5D7D6350947F8"),  # Debian Archive Automatic Signing Key (12/bookworm)
)


class Requirement(NamedTuple):
    """A program (or, for the keyring, a file) and the packages that provide it."""

    program: str
    purpose: str
    apt: str
    dnf: str
    fallback: str | None = None
    """What to do on hosts where that package is absent or too old."""


_MMDEBSTRAP = Requirement(
    "mmdebstrap",
    "builds the guest image",
    apt="mmdebstrap",
    dnf="mmdebstrap",
    fallback="Where it is not packaged, install apt, dpkg and perl, and put the mmdebstrap script "
    "from Debian's package on PATH.",
)
_KEYRING = Requirement(
    "debian-archive-keyring.gpg",
    "verifies Debian 13's packages",
    apt="debian-archive-keyring",
    dnf="debian-keyring",
    fallback="It must be version 2023.1 or later. Where the host's is older, as on Ubuntu 22.04, "
    "install Debian's own debian-archive-keyring package.",
)
_SQFSTAR = Requirement(
    "sqfstar",
    "packs the guest image",
    apt="squashfs-tools",
    dnf="squashfs-tools",
    # Which is why finding the program is all the version check that is needed.
    fallback="It first came with squashfs-tools 4.5.",
)
_MKE2FS = Requirement("mke2fs", "formats machines' disks", apt="e2fsprogs", dnf="e2fsprogs")
_BWRAP = Requirement("bwrap", "jails the VMM", apt="bubblewrap", dnf="bubblewrap")
_SETPRIV = Requirement("setpriv", "takes root from the VMM", apt="util-linux", dnf="util-linux")
_ID_MAPPERS = tuple(
    Requirement(program, "builds the image without root", apt="uidmap", dnf="shadow-utils")
    for program in ("newuidmap", "newgidmap")
)
QEMU = Requirement(
    architecture.QEMU_PROGRAM,
    "emulates machines where KVM cannot run them",
    apt=architecture.QEMU_APT_PACKAGE,
    dnf=architecture.QEMU_DNF_PACKAGE,
)
NSENTER = Requirement("nsenter", "reaches gVisor in its jail", apt="util-linux", dnf="util-linux")
# Most never import an image, so `setup` leaves it.
SKOPEO = Requirement("skopeo", "fetches OCI images", apt="skopeo", dnf="skopeo")


def debian_keyring(*, root: Path = Path("/")) -> Path | None:
    """The host's Debian archive keyring, if it is recent enough to verify Debian 13."""
    # Never resolved: it may be a link to a .pgp file, a suffix that older versions of apt refuse.
    path = root / _KEYRING_PATH
    try:
        keys = path.read_bytes()
    except OSError:
        return None
    # A key's id stands verbatim in its self-signature. This only foresees a failure and explains
    # it; what decides whom to trust is apt's check of the signatures.
    return path if any(key_id in keys for key_id in _TRIXIE_SIGNER_IDS) else None


def missing_packages(
    also: Sequence[Requirement] = (), *, root: Path = Path("/")
) -> list[Requirement]:
    """What this user needs on this host and does not have. `also` is what an engine needs."""
    needed = [_MMDEBSTRAP, _KEYRING, _SQFSTAR, _MKE2FS, _BWRAP]
    needed += [_SETPRIV] if os.geteuid() == 0 else _ID_MAPPERS
    return unmet([*needed, *also], root)


def unmet(requirements: Iterable[Requirement], root: Path = Path("/")) -> list[Requirement]:
    return [
        item
        for item in requirements
        if not (debian_keyring(root=root) if item == _KEYRING else find_program(item.program))
    ]


def describe(missing: Sequence[Requirement]) -> str:
    """One line for each requirement, for a person who will install it by hand."""
    return "\n".join(
        f"- {item.program}, which {item.purpose} (apt: {item.apt}; dnf: {item.dnf})."
        + (f" {item.fallback}" if item.fallback else "")
        for item in missing
    )


def _uses_apt(root: Path) -> bool:
    # Finding the program would not settle it: Fedora packages apt, and Debian packages dnf.
    return (root / "etc/debian_version").exists()


def _package_names(missing: Iterable[Requirement], root: Path) -> list[str]:
    apt = _uses_apt(root)
    return list(dict.fromkeys(item.apt if apt else item.dnf for item in missing))


def install_commands(
    missing: Sequence[Requirement], *, root: Path = Path("/")
) -> list[list[str]] | None:
    """The commands that install `missing`, or None without apt or dnf, or a way to be root."""
    is_root, uses_apt = os.geteuid() == 0, _uses_apt(root)
    manager, sudo = find_program("apt-get" if uses_apt else "dnf"), find_program("sudo")
    if manager is None or not (is_root or sudo):
        return None
    prefix = [str(manager)] if is_root else [str(sudo), str(manager)]
    names = _package_names(missing, root)
    if uses_apt:
        if not is_root:  # sudo would drop it, and a package's question would wait in the log.
            prefix.insert(1, "DEBIAN_FRONTEND=noninteractive")
        options = ["--no-install-recommends", "-o", f"DPkg::Lock::Timeout={_DPKG_LOCK_WAIT_S}"]
        return [[*prefix, "update"], [*prefix, "install", "-y", *options, *names]]
    # dnf installs nothing if one name is unknown, and not every host of its kind has mmdebstrap.
    batches = (
        [name for name in names if name != _MMDEBSTRAP.dnf],
        [name for name in names if name == _MMDEBSTRAP.dnf],
    )
    return [[*prefix, "install", "-y", *batch] for batch in batches if batch]


def install(
    missing: Sequence[Requirement], say: Callable[[str], None], log: Path, *, root: Path = Path("/")
) -> None:
    """Install `missing`, and add the output to `log`. sudo asks for a password on the terminal.

    Raises `not_ready` if any of it is still missing afterwards.
    """
    if not missing:
        return
    retry = "run this command again" if SKOPEO in missing else "run `firecell setup` again"
    commands = install_commands(missing, root=root)
    if commands is None:
        raise not_ready(
            "firecell installs packages only with apt or dnf, as root or through sudo. Install "
            f"these, then {retry}:\n{describe(missing)}"
        )
    say(f"Installing system packages: {', '.join(_package_names(missing, root))}")
    log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with log.open("a", encoding="utf-8") as output:
        # One failure is not the end: `apt-get update` fails for any broken source, needed or not.
        failures = [failure for command in commands if (failure := _run(command, output, retry))]
    if left := unmet(missing, root):
        cause = " ".join(failures) or "The host's packages did not provide everything."
        raise not_ready(
            f"{cause} The output is in {log}. Install these, then {retry}:\n{describe(left)}"
        )


def _run(command: list[str], log: IO[str], retry: str) -> str | None:
    """Run a command and return how it failed, if it did."""
    shown = f"`{shlex.join(command)}`"
    print(f"Running {shown}", file=log, flush=True)
    environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    try:
        # It stays in our session, since sudo asks on /dev/tty.
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )
    except OSError as error:
        return f"{shown} could not start: {error.strerror}."
    try:
        status = process.wait(COMMAND_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise not_ready(
            f"{shown} took over {COMMAND_TIMEOUT_S} s. The output is in {log.name}. See that it "
            f"has ended, run it yourself, then {retry}."
        ) from None
    finally:
        # Only ever ask: a package manager that is killed leaves its database half written. Under
        # sudo we may not even be allowed to ask.
        with suppress(PermissionError, subprocess.TimeoutExpired):
            process.terminate()
            process.wait(_STOP_GRACE_S)
    return f"{shown} failed with status {status}." if status else None
