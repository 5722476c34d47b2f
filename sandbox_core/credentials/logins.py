"""The logins that `firecell login` keeps in the home. Everything here blocks."""

import fcntl
import os
from dataclasses import dataclass, field

from policies.logins import Login, login_for
from sandbox_core.errors import not_ready
from sandbox_core.home import Home
from sandbox_core.system.files import opened, replace_whole, sync_path


@dataclass(frozen=True)
class SavedLogin:
    login: Login
    secret: str = field(repr=False)


@dataclass(frozen=True)
class SavedLogins:
    _home: Home

    def read(self, tenant: str, agent: str) -> SavedLogin | None:
        path = self._home.logins(tenant) / agent
        try:
            secret = path.read_text("ascii", errors="replace").strip()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise not_ready(f"Cannot read {path}: {error.strerror}. Log in again.") from None
        # Whatever a person's editor may have left there must not reach a header.
        is_a_key = secret and secret.isascii() and secret.isprintable()
        return SavedLogin(login_for(agent, secret), secret) if is_a_key else None

    def save(self, tenant: str, agent: str, secret: str) -> None:
        directory = self._home.logins(tenant)
        self._home.create()
        for each in (directory.parent, directory):
            each.mkdir(mode=0o700, exist_ok=True)
        with opened(directory, os.O_RDONLY) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)  # Two at once would write the same draft.
            replace_whole(directory / agent, secret.encode())

    def remove(self, tenant: str, agent: str) -> bool:
        """Returns whether there was one."""
        directory = self._home.logins(tenant)
        try:
            (directory / agent).unlink()
        except FileNotFoundError:
            return False
        sync_path(directory)
        return True


def saved_login(home: Home, tenant: str, agent: str) -> Login | None:
    """Whether a login is saved, and its `kind`, `variable` and `hosts`. It holds no secret."""
    saved = SavedLogins(home).read(tenant, agent)
    return saved.login if saved else None
