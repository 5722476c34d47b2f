"""Where firecell keeps things: a home for state, and a cache for what can be made again."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from policies.names import LOCAL_TENANT
from sandbox_core.errors import not_ready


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
class _Place:
    """An attribute of a home that is a path within it."""

    relative: str

    def __get__(self, home: "Home", owner: type) -> Path:
        return home.path / self.relative


@dataclass(frozen=True)
class Home:
    """The state of one daemon. Whoever can enter it controls every machine in it."""

    path: Path

    config = _Place("config.toml")
    store = _Place("store.sqlite3")
    socket = _Place("daemon.sock")
    lock = _Place("daemon.lock")
    log = _Place("daemon.log")
    # What the host's package manager printed.
    setup_log = _Place("setup.log")
    # Room that is kept for when the disk is full.
    reserve = _Place("reserve")
    bundles = _Place("bundles")
    # Copies of cached files, made when the cache is on another filesystem.
    imports = _Place("imports")
    accounts = _Place("accounts.sqlite3")
    e2b = _Place("e2b.sqlite3")
    audit = _Place("audit")
    leases = _Place("leases")
    ingress_port = _Place("ingress.port")
    ssh_key = _Place("ssh.key")
    policies = _Place("policies")
    # Outside `policies`, which the operator's tools may empty or replace.
    last_good_policies = _Place("last-good-policies")
    # What the coordinator of a cluster keeps, with its copy of each node's audit log.
    coordinator = _Place("front")
    coordinator_socket = _Place("front/front.sock")
    node_audits = _Place("front/audit")
    # What the daemon keeps as a node of a cluster.
    node = _Place("node")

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
            raise not_ready(
                f"Cannot use {self.path} as the firecell home: {error.strerror}. "
                "Set FIRECELL_HOME to a directory of your own."
            ) from error

    def is_coordinator(self) -> bool:
        return self.coordinator.is_dir()

    @property
    def given(self) -> "Home":
        """The policies and authorities from a node's coordinator. They replace its own."""
        return Home(self.node)

    def images(self, tenant: str) -> Path:
        return self.path / "images" / tenant

    def logins(self, tenant: str) -> Path:
        return self.path / "logins" / tenant

    def runs(self, tenant: str) -> Path:
        return self.path / "runs" / tenant

    def authority(self, tenant: str) -> Path:
        return self.path / "authorities" / f"{tenant}.pem"

    def policy(self, tenant: str) -> Path:
        if tenant == LOCAL_TENANT:
            return self.path / "policy.toml"
        return self.policies / f"{tenant}.toml"
