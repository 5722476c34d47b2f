"""A tenant's policy: a file laid over a shipped policy, and kept up to date with its edits."""

import functools
import threading
import time
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict

from policies import toml_file
from policies.credentials.providers import Credentials
from policies.limits import Limits
from policies.network.tables import Egress, Ingress, Networks, Upstream
from policies.toml_file import BadFileError, Table, TomlFile

ShippedName = Literal["locked", "standard", "open"]
SHIPPED_NAMES: tuple[str, ...] = get_args(ShippedName)

# How long a file must stay empty or absent before that counts as the operator's wish.
SETTLE_S = 0.5
_SETTLE_READS = 25

# Another tenant's user is not the operator, and is not at this host's loopback.
_UNLESS_LOCAL: Table = {
    "egress": {"ask": False},
    "ingress": {"allow": False},
    "upstream": {"mirror_logins": []},
}


class Policy(BaseModel):
    """The operator's ceiling. A new table is a field here and its values in `standard.toml`."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")

    limits: Limits
    egress: Egress
    ingress: Ingress
    networks: Networks
    upstream: Upstream
    credentials: Credentials


class _Header(BaseModel):
    """What must be known of a file before the rest of it can be judged."""

    extends: ShippedName = "standard"


class _Document(_Header, Policy):
    """Every key that a file may hold."""


def load_policy(path: Path, *, local: bool = True) -> Policy:
    """Read a policy file. Raises BadFileError, also when there is no such file."""
    return resolve(toml_file.load(path), local=local)


@functools.cache
def shipped_policy(name: str, *, local: bool = True) -> Policy:
    """Return a policy that comes with firecell. Raises ValueError for any other name."""
    if name not in SHIPPED_NAMES:
        raise ValueError(f"No shipped policy is named {name!r}. Use {', '.join(SHIPPED_NAMES)}.")
    return resolve(toml_file.parse(Path(name), f'extends = "{name}"'.encode()), local=local)


class PolicyFile:
    """The policy in force for a file that may be edited at any time. Safe to share among threads.

    `problem` says why the latest `current()` could not use the file, and is None if it could.
    `turns_ask_on` says whether the file itself sets `egress.ask`, as opposed to inheriting it.
    """

    def __init__(
        self, path: Path, *, local: bool = True, sleep: Callable[[float], None] = time.sleep
    ) -> None:
        self.path = path
        self._local = local
        self.problem: str | None = None
        self.turns_ask_on = False
        self._sleep = sleep
        self._lock = threading.Lock()
        self._policy: Policy | None = None
        self.content: bytes | None = None  # Of the last good policy; None for no file.

    def current(self) -> Policy:
        """Return the file's policy, `standard` if there is no file, or else the last good one.

        Blocks, for up to SETTLE_S after the file is emptied or removed. Raises BadFileError if
        the file is bad and there has been no good policy yet.
        """
        with self._lock:
            try:
                policy = self._refresh()
            except BadFileError as error:
                self.problem = str(error)
                if self._policy is None:
                    raise
                return self._policy
            self.problem = None
            return policy

    def _refresh(self) -> Policy:
        # Bytes are compared because two edits within one clock tick can share a size and a
        # timestamp, and reading a small file costs only microseconds.
        content = self._read_settled()
        if self._policy is None or content != self.content:
            file = toml_file.parse(self.path, content or b"")
            if content is None:
                self._policy = shipped_policy("standard", local=self._local)
            else:
                self._policy = resolve(file, local=self._local)
            self.turns_ask_on = file.table.get("egress", {}).get("ask", False)
            self.content = content
        return self._policy

    def _read_settled(self) -> bytes | None:
        # An editor saves by truncating the file, or by moving it aside, and then writing. Either
        # gap reads as `standard`, which may allow more than both the old and the new policy.
        content = toml_file.read_if_present(self.path)
        for _ in range(_SETTLE_READS):
            if content or content == self.content:
                break
            self._sleep(SETTLE_S / _SETTLE_READS)
            content = toml_file.read_if_present(self.path)
        return content


def resolve(file: TomlFile, *, local: bool) -> Policy:
    """Lay a file over the policy that it extends. Raises BadFileError."""
    document = file.validate(_Document, _with_inherited(file, local))
    return Policy(**{name: getattr(document, name) for name in Policy.model_fields})


def _with_inherited(file: TomlFile, local: bool) -> Table:
    parent = file.validate(_Header).extends
    inherited = _shipped_file("standard").table
    if parent != "standard":
        inherited = _merge(inherited, _shipped_file(parent).table)
    if not local:
        inherited = _merge(inherited, _UNLESS_LOCAL)
    _fit_default_lifetime(inherited["limits"], file.table.get("limits"))
    return _merge(inherited, file.table)


def _fit_default_lifetime(inherited: Table, own: object) -> None:
    """Lower the inherited default to a file's own maximum, so that one line is enough to set it."""
    max_s = own.get("max_lifetime_s") if isinstance(own, dict) else None
    # Any other maximum is about to be refused, and must not get the default blamed with it.
    if type(max_s) is int and max_s > 0:
        inherited["default_lifetime_s"] = min(inherited["default_lifetime_s"], max_s)


def _merge(base: Table, override: Table) -> Table:
    """Merge tables key by key. Any other value replaces, so that a file can shorten a list."""
    merged = dict(base)
    for key, value in override.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_tables else value
    return merged


def _shipped_file(name: str) -> TomlFile:
    resource = resources.files("policies") / "shipped" / f"{name}.toml"
    return toml_file.parse(Path(str(resource)), resource.read_bytes())
