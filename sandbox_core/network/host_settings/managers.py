"""What the readers of each package manager's settings share."""

import netrc
import os
import re
import shutil
import socket
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from anyio import to_thread

from policies.network.presets import Source
from sandbox_core.network.host_settings.urls import SettingError, Url, basic
from sandbox_core.system.programs import capture_program

MAX_SETTINGS_BYTES = 1024 * 1024
QUERY_TIMEOUT_S = 20

_BAD_NETRC = "The netrc file cannot be read, so its passwords are unused. Correct it."

Variables = Mapping[str, str]


@dataclass
class PresetSettings:
    """What one package manager's settings come to. If nothing, its reader raises SettingError."""

    sources: list[Source] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    guest_files: dict[str, str] = field(default_factory=dict)
    guest_variables: dict[str, str] = field(default_factory=dict)
    ca_path: str | None = None
    # Those of pip or Cargo, whose files may be on other hosts.
    indexes: list[Url] = field(default_factory=list)

    def add(self, url: Url) -> str:
        """Open all that is under it. Returns what a guest calls it, with no final slash."""
        self.sources.append(url.source(url.directory))
        return url.in_guest.rstrip("/")

    async def with_netrc_login(self, url: Url, environment: Variables, *machines: str) -> Url:
        """From the first of those entries that the file has. Each tool looks for others."""
        path = user_path(environment.get("NETRC") or "~/.netrc", environment)
        try:
            login = url.authorization or await to_thread.run_sync(_netrc_login, path, machines)
        except (netrc.NetrcParseError, OSError, ValueError):
            self.problems.append(_BAD_NETRC)
            return url
        return replace(url, authorization=login)


def _netrc_login(path: Path, machines: Sequence[str]) -> str | None:
    entries = netrc.netrc(str(path)).hosts if path.is_file() else {}
    if not (login := next((entries[name] for name in machines if name in entries), None)):
        return None
    user, account, password = ((word or "").encode() for word in login)
    return basic(user or account, password)


def remedy(key: str) -> str:
    """The end of a sentence that says what to do to a tool."""
    return f"and run `firecell setup`, or set `{key}` in config.toml."


def bad_config(key: str, error: SettingError) -> SettingError:
    return SettingError(f"`{key}` in config.toml {error}. Correct it.")


def narrowest_first(sources: Iterable[Source]) -> tuple[Source, ...]:
    """Two mirrors on one server can have different passwords, or only one of them any."""
    distinct = dict.fromkeys(sources)
    return tuple(sorted(distinct, key=lambda s: (-len(s.path_prefix), s.authorization is None)))


def read_text(path: Path) -> str:
    """Blocks. Empty for a file that cannot be read, as the package managers have it."""
    with suppress(OSError, ValueError):
        if path.is_file():  # Opening a pipe would wait for ever.
            with path.open("rb") as file:
                return file.read(MAX_SETTINGS_BYTES).decode("utf-8-sig", errors="replace")
    return ""


def user_path(text: str, environment: Variables) -> Path:
    """With `~` as the recorded HOME, and relative to /, where the programs are run."""
    if text.startswith("~/"):
        return Path("/", environment.get("HOME") or os.path.expanduser("~"), text[2:])
    return Path("/", text)


def find_on_path(name: str, environment: Variables) -> str | None:
    """Blocks. In the user's order, unlike `find_program`: it is their npm that has the settings."""
    directories = filter(os.path.isabs, environment.get("PATH", os.defpath).split(":"))
    return shutil.which(name, path=":".join(directories))


async def require_tool(name: str, key: str, environment: Variables) -> str:
    """`key` is the one in config.toml that does instead."""
    if program := await to_thread.run_sync(find_on_path, name, environment):
        return program
    raise SettingError(f"This host has no {name} to follow. Install it {remedy(key)}")


async def query(
    command: Sequence[str], environment: Variables, *, with_errors: bool = False
) -> str | None:
    """It runs in /, so that no project's settings apply."""
    return await capture_program(
        command,
        environment=environment,
        timeout_s=QUERY_TIMEOUT_S,
        max_bytes=MAX_SETTINGS_BYTES,
        with_errors=with_errors,
    )


async def built_in_url(command: Sequence[str], environment: Variables, before: str) -> str | None:
    """For a tool that will not print its default registry, but names it when a download fails.

    It gets a proxy that refuses every connection, so nothing leaves this host. The result is the
    part of a URL in its error that comes before the path `before`.
    """
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        kept = {name: text for name, text in environment.items() if "_proxy" not in name.lower()}
        cut_off = kept | dict.fromkeys(("http_proxy", "https_proxy"), proxy)
        printed = await query(command, cut_off, with_errors=True)
    found = re.search(rf"(https://[\w./-]+?){re.escape(before)}", printed or "")
    return found[1] if found else None
