"""What the readers of pip's, npm's and apt's settings share."""

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from policies.network.presets import Source
from sandbox_core.network.host_settings.urls import Url
from sandbox_core.system.programs import capture_program

MAX_SETTINGS_BYTES = 1024 * 1024
QUERY_TIMEOUT_S = 20

Variables = Mapping[str, str]


@dataclass
class PresetSettings:
    """What one package manager's settings come to. If nothing, its reader raises SettingError."""

    sources: list[Source] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    guest_files: dict[str, str] = field(default_factory=dict)
    ca_path: str | None = None
    # Those of pip, whose files may be on other hosts.
    indexes: list[Url] = field(default_factory=list)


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


async def query(command: Sequence[str], environment: Variables) -> str | None:
    return await capture_program(
        command, environment=environment, timeout_s=QUERY_TIMEOUT_S, max_bytes=MAX_SETTINGS_BYTES
    )
