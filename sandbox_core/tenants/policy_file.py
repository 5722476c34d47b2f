"""A tenant's policy file, and the copy of its last good version. Everything here blocks.

The daemon, `firecell serve` and the command line each read the file for themselves. They share the
copy, so whichever of them last saw a good version, none falls back on an earlier one.
"""

import functools
import logging
import os
import threading
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import resources
from pathlib import Path

from policies import edits, toml_file
from policies.names import LOCAL_TENANT, is_name
from policies.policy import SHIPPED_NAMES, Policy, Version, resolve
from policies.toml_file import BadFileError
from sandbox_core.home import Home
from sandbox_core.system.files import replace_whole
from sandbox_core.system.locks import wait_for_lock
from sandbox_core.system.toml_files import read_if_present

logger = logging.getLogger(__name__)

_LOCK_TIMEOUT_S = 5
# Says that there has been a policy, and unlike a copy of it takes no room on a full disk.
_LOST = b""


# Read on import, so that the event loop never waits for them.
_SHIPPED = {
    name: tomllib.loads((resources.files("policies") / f"shipped/{name}.toml").read_text("utf-8"))
    for name in SHIPPED_NAMES
}


def parse_policy(path: Path, content: bytes | None, *, local: bool) -> Version:
    """`content` is None if there is no such file. Raises BadFileError."""
    file = toml_file.parse(path, content or b"")
    return Version(content, file, resolve(file, _SHIPPED, local=local))


def load_policy(path: Path, *, local: bool = True) -> Version:
    """Raises BadFileError, also when there is no such file."""
    if (content := read_if_present(path)) is None:
        raise BadFileError(path, "no such file", "Check the path, or create the file")
    return parse_policy(path, content, local=local)


@functools.cache
def shipped_policy(name: str, *, local: bool = True) -> Policy:
    return parse_policy(Path(name), f'extends = "{name}"'.encode(), local=local).policy


def tenants_with_a_policy(home: Home) -> set[str]:
    """Those that have a file, or have had one."""
    paths = (*home.policies.glob("*.toml"), *home.last_good_policies.glob("*.toml"))
    local = {LOCAL_TENANT} if os.path.lexists(home.policy(LOCAL_TENANT)) else set()
    return local | {path.stem for path in paths if is_name(path.stem)}


class PolicyFile:
    """The policy in force for a file that may be edited at any time. Threads may share it."""

    def __init__(self, home: Home, tenant: str) -> None:
        self.path = home.policy(tenant)
        self.copy = home.last_good_policies / f"{tenant}.toml"
        self._error: BadFileError | None = None
        self._home = home
        self._local = tenant == LOCAL_TENANT
        self._lock = threading.Lock()
        self._version: Version | None = None
        # The last good version, for as long as there is no copy of it.
        self._uncopied: Version | None = None

    def current(self) -> Version:
        """The file, or else its last good version, or `standard` if there has never been one.

        Raises BadFileError if the file is bad and there is nothing to fall back on.
        """
        with self._lock:
            if not self._is_unchanged():
                with self._locked():
                    self._refresh()
            assert self._version is not None
            return self._version

    def check(self) -> Version:
        """As `current`, but raises BadFileError unless it is the file itself that is in force."""
        version = self.current()
        if self._error is not None:
            raise self._error
        return version

    @property
    def problem(self) -> str | None:
        """Why the latest `current()` could not use the file."""
        return None if (error := self._error) is None else str(error)

    def _is_unchanged(self) -> bool:
        # Bytes are compared because two edits within one clock tick can share a size and a
        # timestamp, and reading a small file costs only microseconds.
        with suppress(BadFileError):
            if self._version is not None and self._error is None:
                content = read_if_present(self.path)
                return self._version.content == content == read_if_present(self.copy)
        return False

    def _refresh(self) -> None:
        try:
            self._version, self._error = self._accept(), None
        except BadFileError as error:
            self._error = error
            self._version = self._last_good()
            if self._version is None:
                raise

    def _accept(self) -> Version:
        version, last_good = self._parse(read_if_present(self.path)), self._last_good()
        has_had_one = os.path.lexists(self.copy) or not (last_good is None or last_good.is_blank)
        if version.is_blank and not has_had_one:
            self._uncopied = version
            return version
        edits.check_edit(version, last_good)
        if self._uncopied is not None or last_good is None or last_good.content != version.content:
            self._keep(version)
        return version

    def _last_good(self) -> Version | None:
        try:
            if content := read_if_present(self.copy):
                self._uncopied = None
                return self._parse(content)
        except BadFileError:
            return None
        if content == _LOST and self._uncopied is not None and self._uncopied.is_blank:
            return None  # Another process has seen a policy since.
        return self._uncopied

    def _parse(self, content: bytes | None) -> Version:
        if self._version is not None and self._version.content == content:
            return self._version
        return parse_policy(self.path, content, local=self._local)

    def _keep(self, version: Version) -> None:
        assert version.content is not None
        try:
            self._check_owner()
            replace_whole(self.copy, version.content)
            self._uncopied = None
        except OSError as error:
            if self._uncopied is not version:
                logger.warning("Cannot keep a copy of %s: %s", self.path, error)
            self._uncopied = version
            self._empty_copy()  # The earlier version may allow more.

    def _empty_copy(self) -> None:
        with suppress(OSError):
            self.copy.write_bytes(_LOST)

    def _check_owner(self) -> None:
        if self._home.path.stat().st_uid != os.geteuid():
            raise PermissionError("the home's owner could not read it")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Against other processes. Reading goes on without it, as on a disk that is read-only."""
        with ExitStack() as stack:
            with suppress(OSError):
                self._check_owner()
                self.copy.parent.mkdir(mode=0o700, exist_ok=True)
                stack.enter_context(wait_for_lock(self.copy.with_name("lock"), _LOCK_TIMEOUT_S))
            yield

    @contextmanager
    def replacing(self) -> Iterator[None]:
        """Around a command's writing of the file, which no earlier version then outweighs.

        Raises BadFileError if what was written is bad.
        """
        with self._lock, self._locked():
            yield
            self._uncopied = None
            self._empty_copy()
            self._refresh()

    def remove(self) -> None:
        """With its tenant, so that a later one of that name never falls back on it."""
        with self._lock, self._locked():
            self.path.unlink(missing_ok=True)
            self.copy.unlink(missing_ok=True)
            self._version = self._uncopied = self._error = None
