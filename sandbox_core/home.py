"""Where firecell keeps things: a home for state, and a cache for what can be made again."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from policies.names import LOCAL_TENANT
from sandbox_core.errors import FirecellError


def _directory(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().resolve()


def cache_directory() -> Path:
    return _directory("FIRECELL_CACHE", platformdirs.user_cache_path("firecell"))


def link_usual_places(home: "Home") -> None:
    """Blocks. So that a process without the user's XDG variables finds the same home and cache.

    A command over SSH, for one, would otherwise start a second daemon with another policy.
    """
    for variable, usual, real in (
        ("FIRECELL_HOME", "~/.local/state/firecell", home.path),
        ("FIRECELL_CACHE", "~/.cache/firecell", cache_directory()),
    ):
        link = Path(usual).expanduser()
        # These two variables choose one of several, and none of those is the user's usual one.
        if not os.environ.get(variable) and link.resolve() != real:
            with suppress(OSError):  # Something is there already, or the place is read-only.
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(real)


def holds_user_home(directory: Path) -> bool:
    """Blocks. Clients may start a server with another $HOME than the account's, or with none."""
    import pwd  # Windows has none, and `firecell install` runs there.

    homes = ["/", os.environ.get("HOME") or "/"]
    with suppress(KeyError):
        homes.append(pwd.getpwuid(os.geteuid()).pw_dir)
    real = os.path.realpath(directory)
    return any(Path(os.path.realpath(home)).is_relative_to(real) for home in homes)


@dataclass(frozen=True)
class Home:
    """The state of one daemon. Whoever can enter it controls every machine in it."""

    path: Path

    @classmethod
    def from_environment(cls) -> "Home":
        return cls(_directory("FIRECELL_HOME", platformdirs.user_state_path("firecell")))

    def create(self) -> None:
        """Make the home if need be, and see that it is private."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = self.path.stat()
            if status.st_uid != os.geteuid():
                raise PermissionError(0, "it belongs to another user")
            if status.st_mode & 0o077:
                self.path.chmod(0o700)
        except OSError as error:
            raise FirecellError(
                "not_ready",
                f"Cannot use {self.path} as the firecell home: {error.strerror}. "
                "Set FIRECELL_HOME to a directory of your own.",
            ) from error

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def store(self) -> Path:
        return self.path / "store.sqlite3"

    @property
    def socket(self) -> Path:
        return self.path / "daemon.sock"

    @property
    def lock(self) -> Path:
        return self.path / "daemon.lock"

    @property
    def log(self) -> Path:
        return self.path / "daemon.log"

    @property
    def setup_log(self) -> Path:
        """What the host's package manager printed."""
        return self.path / "setup.log"

    @property
    def reserve(self) -> Path:
        """Room that is kept for when the disk is full."""
        return self.path / "reserve"

    @property
    def bundles(self) -> Path:
        return self.path / "bundles"

    @property
    def imports(self) -> Path:
        """Copies of cached files, made when the cache is on another filesystem."""
        return self.path / "imports"

    @property
    def accounts(self) -> Path:
        return self.path / "accounts.sqlite3"

    @property
    def audit(self) -> Path:
        return self.path / "audit"

    @property
    def leases(self) -> Path:
        return self.path / "leases"

    @property
    def ingress_port(self) -> Path:
        return self.path / "ingress.port"

    @property
    def ssh_key(self) -> Path:
        return self.path / "ssh.key"

    @property
    def policies(self) -> Path:
        return self.path / "policies"

    @property
    def last_good_policies(self) -> Path:
        """Outside `policies`, which the operator's tools may empty or replace."""
        return self.path / "last-good-policies"

    @property
    def coordinator(self) -> Path:
        """What the coordinator of a cluster keeps."""
        return self.path / "front"

    @property
    def coordinator_socket(self) -> Path:
        return self.coordinator / "front.sock"

    def is_coordinator(self) -> bool:
        return self.coordinator.is_dir()

    @property
    def node_audits(self) -> Path:
        """The coordinator's copy of each node's audit log."""
        return self.coordinator / "audit"

    @property
    def node(self) -> Path:
        """What the daemon keeps as a node of a cluster."""
        return self.path / "node"

    @property
    def given(self) -> "Home":
        """The policies and authorities from a node's coordinator. They replace its own."""
        return Home(self.node)

    def images(self, tenant: str) -> Path:
        return self.path / "images" / tenant

    def authority(self, tenant: str) -> Path:
        return self.path / "authorities" / f"{tenant}.pem"

    def policy(self, tenant: str) -> Path:
        if tenant == LOCAL_TENANT:
            return self.path / "policy.toml"
        return self.policies / f"{tenant}.toml"
