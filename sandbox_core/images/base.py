"""The `base` image: the root filesystem that an agent's commands see."""

import re
import tarfile
from pathlib import Path

from sandbox_core.concurrency.progress import Progress
from sandbox_core.guest.agent.protocol import TOOLS
from sandbox_core.images import debian
from sandbox_core.images.cache import Cache, entry_name

NAME = "base"
DISK = "image.img"
# Copies of the image's apt sources, for the preset @apt, by the suffix of each of their two forms.
APT_SOURCES = {".list": "apt.list", ".sources": "apt.sources"}

_APT_SOURCES_PATH = re.compile(r"(\./)?etc/apt/(sources\.list|sources\.list\.d/[^/]+)")
_MAX_APT_SOURCES_BYTES = 256 * 1024

PACKAGES = (
    *("bash", "ca-certificates", "curl", "git", "jq", "ripgrep"),
    *("python3", "python3-pip", "python3-venv", "nodejs", "npm"),
    *("iproute2", "less", "locales", "netbase", "passwd", "patch", "procps", "unzip", "xz-utils"),
    # For `firecell machine ssh-config`, which starts one for each connection. None listens.
    "openssh-server",
    # For run_code.
    "python3-ipython",
    # Put out of sight by _SHELVE_SUDO.
    "sudo",
)
# Debian's npm takes one small library from a package that depends on webpack, and so on 200 more
# that npm never loads. IPython needs jedi and its thousands of stubs only to complete names. An
# empty package answers for them. `apt-get install webpack` still works.
_LEFT_OUT = (
    "Package: firecell-left-out\\nVersion: 1\\nArchitecture: all\\n"
    "Provides: webpack, python3-jedi (= 0.19)\\n"
    "Maintainer: firecell\\n"
    "Description: keeps npm and IPython from bringing what they never load\\n"
)
EARLY_COMMANDS = (
    'install -d -m 755 "$1/tmp/empty/DEBIAN"',
    f'printf "{_LEFT_OUT}" > "$1/tmp/empty/DEBIAN/control"',
    'chroot "$1" sh -c "dpkg-deb -b /tmp/empty && dpkg -i /tmp/empty.deb && rm -r /tmp/empty*"',
)
# Programs written for E2B expect sudo, which root can switch on by copying it onto PATH as setuid.
# dpkg forgets the package, so that `apt-get install sudo` still does what it says.
_SHELVE_SUDO = (
    "cd / && mv usr/bin/sudo usr/libexec/sudo/ && "
    "tar -cf tmp/sudo.tar usr/libexec/sudo etc/sudo.conf etc/sudoers* etc/pam.d/sudo* && "
    "SUDO_FORCE_REMOVE=yes dpkg --purge sudo && tar -xf tmp/sudo.tar && rm tmp/sudo.tar"
)
COMMANDS = (
    # Many programs ask for this locale by name. Its sources are eight times its size.
    'chroot "$1" localedef --no-archive -i en_US -f UTF-8 en_US.UTF-8',
    'chroot "$1" dpkg --purge locales libc-l10n',
    # For `npm install -g`. nvm would refuse a prefix in the user's own settings or variables.
    """echo 'prefix=${HOME}/.local' >> "$1/usr/share/nodejs/npm/npmrc" """,
    'echo prefix=/usr/local > "$1/root/.npmrc"',
    'mkdir -p "$1/etc/skel/.local/lib"',
    'chroot "$1" useradd --create-home --uid 1000 --shell /bin/bash --password "*" agent',
    # Where programs written for E2B expect to work.
    'chroot "$1" install -d -o agent -g agent /home/user',
    f'chroot "$1" sh -c "{_SHELVE_SUDO}"',
    'chroot "$1" python3 -m venv /opt/venv',
    # mmdebstrap turns back the times of new files, which would leave pip's bytecode stale.
    'chroot "$1" python3 -m compileall -qf --invalidation-mode checked-hash /opt/venv',
    'chroot "$1" chown -R agent:agent /opt/venv',
    """echo '[ "$USER" = root ] || PATH=/opt/venv/bin:$PATH' > "$1/etc/profile.d/venv.sh" """,
    # Without an identity, git refuses to commit.
    'chroot "$1" git config --system user.name agent',
    'chroot "$1" git config --system user.email agent@localhost',
    'chroot "$1" git config --system init.defaultBranch main',
    # mmdebstrap copies these from the host, of which a guest must learn nothing.
    'cd "$1/etc" && rm -f resolv.conf hostname hosts && touch resolv.conf hostname hosts',
    # Every machine would have the same.
    'rm -f "$1"/etc/ssh/ssh_host_*',
    # Each of these would be a way for the user `agent` to become root.
    'chroot "$1" find /usr -type f -perm /6000 -exec chmod ug-s {} +',
)
RECIPE = debian.Recipe(
    title="the base image",
    variant="apt",
    # umoci is for `firecell image import`, which unpacks layers in a machine of this image.
    # Without the other, sshd would bring all of systemd with it.
    packages=(*PACKAGES, "umoci", "systemd-standalone-sysusers"),
    commands=(
        *COMMANDS,
        f"""printf '#!/bin/sh\\nexec {TOOLS}/reboot -f\\n' > "$1/usr/local/sbin/reboot" """,
        'chmod +x "$1/usr/local/sbin/reboot"',
    ),
    early_commands=EARLY_COMMANDS,
)


def entry(mirror: str | None) -> str:
    return entry_name(NAME, repr(RECIPE), debian.SUITE, mirror or "", *APT_SOURCES.values())


async def ensure(cache: Cache, mirror: str | None, progress: Progress) -> Path:
    async def build(directory: Path) -> None:
        await debian.build_disk(RECIPE, directory / DISK, mirror, progress, save_apt_sources)

    return await cache.ensure(entry(mirror), build, progress)


def save_apt_sources(archive: Path, directory: Path) -> None:
    """Blocks. The host cannot read them from the packed disk, and must not ask a guest."""
    texts: dict[str, list[bytes]] = {suffix: [] for suffix in APT_SOURCES}
    with tarfile.open(archive, "r:") as tar:
        for member in tar:
            if not (member.isfile() and _APT_SOURCES_PATH.fullmatch(member.name)):
                continue
            suffix = Path(member.name).suffix
            if suffix in texts and (file := tar.extractfile(member)):
                texts[suffix].append(file.read(_MAX_APT_SOURCES_BYTES))
    for suffix, name in APT_SOURCES.items():
        (directory / name).write_bytes(b"\n\n".join(texts[suffix]))
