"""The `full` image: what `base` has, with systemd, Docker and a C toolchain."""

from sandbox_core.guest.agent.protocol import IMAGE_SETTINGS, SETUP_DIRECTORY
from sandbox_core.images import base, debian

NAME = "full"

_MASKED_UNITS = (
    # Nobody is at the console, and each `ssh` brings its own server.
    *("console-getty.service", "getty-static.service", "getty@tty1.service"),
    *("ssh.service", "ssh.socket", "sshd-keygen.service"),
    # These would change files, or reach for the network, in the middle of somebody's command.
    *("apt-daily.timer", "apt-daily-upgrade.timer", "dpkg-db-backup.timer", "fstrim.timer"),
    # /tmp stays on the disk, as in every other image.
    "tmp.mount",
)
RECIPE = debian.Recipe(
    title="the full image",
    variant="apt",
    packages=(
        *base.PACKAGES,
        *("systemd", "systemd-sysv", "dbus", "kmod"),
        *("docker.io", "docker-cli", "docker-buildx", "docker-compose", "iptables"),
        *("build-essential", "pkg-config", "python3-dev"),
    ),
    commands=(
        *base.COMMANDS,
        f'chroot "$1" systemctl mask {" ".join(_MASKED_UNITS)}',
        # The journal then stays in memory, and is not among the files that a command changed.
        'rm -rf "$1/var/log/journal"',
        'mkdir -p "$1/usr/lib/modules"',
        # Docker finds this before the real one. The guest agent's `containers` writes it.
        f'ln -s {SETUP_DIRECTORY}/runc "$1/usr/local/sbin/runc"',
        f"""echo '{{"systemd": true}}' > "$1{IMAGE_SETTINGS}" """,
    ),
    early_commands=base.EARLY_COMMANDS,
)
