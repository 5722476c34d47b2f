"""The paths whose content git would run or obey in one work tree. Blocks.

A repository's settings may lie outside the workspace, as a linked worktree's do. They are read for
these paths only, and nothing of them reaches a machine or a caller.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sandbox_core.workspace.git import config as git_config

_MAX_CONFIG_BYTES = 1024 * 1024


def obeyed_paths(work_tree: Path) -> Iterator[Path]:
    """The conditions on includes are not judged, so this errs towards too many."""
    own = _named_in(work_tree / ".git", b"gitdir:") or work_tree / ".git"
    common = _named_in(own / "commondir") or own
    hooks = [common / "hooks"]
    configs = [common / "config", own / "config.worktree", *_shared_configs()]
    seen = set()
    while configs:
        config = configs.pop()
        if (real := os.path.realpath(config)) in seen:
            continue
        seen.add(real)
        yield config
        for setting in git_config.settings(_read(config)):
            value = os.path.expanduser((setting.value or "").replace('"', ""))
            if not value:
                continue
            if setting.section == "core" and setting.key in ("hookspath", "fsmonitor"):
                hooks.append(work_tree / value)
            elif setting.section in ("include", "includeif"):
                configs.append(config.parent / value)
    for place in hooks:
        yield place
        with suppress(OSError):
            yield from (each for each in place.iterdir() if each.is_symlink())


def _shared_configs() -> list[Path]:
    home = Path(os.path.expanduser("~"))
    config_home = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
    return [Path("/etc/gitconfig"), config_home / "git" / "config", home / ".gitconfig"]


def _named_in(file: Path, prefix: bytes = b"") -> Path | None:
    path = _read(file).removeprefix(prefix).strip()
    return file.parent / os.fsdecode(path) if path and b"\0" not in path else None


def _read(path: Path) -> bytes:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_MAX_CONFIG_BYTES)
    return b""
