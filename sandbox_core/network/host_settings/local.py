"""Reading the host's settings files, and asking its programs."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from sandbox_core.system.programs import capture_program

MAX_SETTINGS_BYTES = 1024 * 1024
QUERY_TIMEOUT_S = 20


def read_text(path: Path) -> str:
    """Blocks. Empty for a file that cannot be read, as the package managers have it."""
    try:
        # Opening a pipe would wait for ever.
        if not path.is_file():
            return ""
        with path.open("rb") as file:
            return file.read(MAX_SETTINGS_BYTES).decode("utf-8-sig", errors="replace")
    except (OSError, ValueError):
        return ""


def user_path(text: str, environment: Mapping[str, str]) -> Path:
    """With `~` as the recorded HOME, and relative to /, where the programs are run."""
    if text.startswith("~/"):
        return Path("/", environment.get("HOME") or os.path.expanduser("~"), text[2:])
    return Path("/", text)


def find_on_path(name: str, environment: Mapping[str, str]) -> str | None:
    """Blocks. In the user's order, unlike `find_program`: it is their npm that has the settings."""
    directories = filter(os.path.isabs, environment.get("PATH", os.defpath).split(":"))
    return shutil.which(name, path=":".join(directories))


async def query(command: Sequence[str], environment: Mapping[str, str]) -> str | None:
    return await capture_program(
        command, environment=environment, timeout_s=QUERY_TIMEOUT_S, max_bytes=MAX_SETTINGS_BYTES
    )
