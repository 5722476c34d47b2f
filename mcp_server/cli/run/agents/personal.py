"""The user's own instructions and settings, on their way from this host to a guest's home.

Only what an agent's module names is read. Whatever is wrong with a file costs that file and gives
a note, since none of them is needed for a run. All of this blocks.
"""

import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from mcp_server.cli.run.agents.secrets import looks_secret
from policies.output import clean_line
from sandbox_core.system.files import opened

MAX_FILE_BYTES = 2 * 2**20
MAX_TOTAL_BYTES = 32 * 2**20
# Claude Code keeps its history in one of these.
MAX_SETTINGS_BYTES = 32 * 2**20
# Of files and directories together.
MAX_ENTRIES = 4000
MAX_DEPTH = 8
_MAX_NOTES = 10
_NEVER_WANTED = ("node_modules", "__pycache__")
_FRONT_MATTER = re.compile(rb"\A(?:\xef\xbb\xbf)?\s*---(.*?)^---", re.DOTALL | re.MULTILINE)
_CONNECTS_OR_RUNS = re.compile(
    rb"""^[ \t\["']*(hooks|mcpServers|mcp_servers|model_providers|shell_environment_policy|env)"""
    rb"""["']?[ \t]*[:=.\]]""",
    re.MULTILINE,
)

Settings = dict[str, Any]


@dataclass(frozen=True)
class GuestFile:
    content: bytes
    is_executable: bool = False


class _LeftOutError(Exception):
    """Says why."""


def directory_from(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default)


class PersonalFiles:
    def __init__(self) -> None:
        # By their paths from the guest's home.
        self.files: dict[str, GuestFile] = {}
        self._notes: list[str] = []
        self._total_bytes = 0
        self._entries = 0

    @property
    def notes(self) -> list[str]:
        more = len(self._notes) - _MAX_NOTES
        return self._notes[:_MAX_NOTES] + [f"Left out {more} more of your files."] * (more > 0)

    def write(self, destination: str, text: str) -> None:
        self.files[destination] = GuestFile(text.encode())

    def copy(self, source: Path, destination: str) -> None:
        """One file, which may be a link to another of its kind, as in a repository of dotfiles."""
        with self._noting(source):
            if source.is_symlink() and _target(source).suffix != source.suffix:
                raise _LeftOutError("it is a link to another kind of file")
            self._take(source, destination)

    def copy_all(self, source: Path, destination: str, suffix: str) -> None:
        """The files with this suffix, from a directory and those below it."""
        for child in self._children(source):
            with self._noting(child):
                if child.is_dir():
                    self._copy_tree(child, f"{destination}/{child.name}", _target(child), suffix)
                elif child.suffix == suffix:
                    self.copy(child, f"{destination}/{child.name}")

    def copy_skills(self, source: Path, destination: str) -> None:
        for child in self._children(source):
            with self._noting(child):
                if (child / "SKILL.md").exists():
                    self._copy_tree(child, f"{destination}/{child.name}", _target(child), "")

    def read_settings(
        self, source: Path, load: Callable[[str], Any], allowed: Mapping[str, type]
    ) -> Settings:
        """Those that `allowed` names by dotted paths. A `list` there is one of strings."""
        kept: Settings = {}
        with self._noting(source):
            content = _read(source, MAX_SETTINGS_BYTES).content
            try:
                text = content.decode("utf-8-sig")
                document = load(text) if text.strip() else {}
            except (ValueError, RecursionError) as error:
                raise _LeftOutError(f"it does not parse ({error})") from None
            if not isinstance(document, dict):
                raise _LeftOutError("it does not hold settings by name")
            for path, kind in allowed.items():
                with self._noting(f"`{path}` in {source}"):
                    _keep(document, kept, path.split("."), kind)
        return kept

    def _copy_tree(self, source: Path, destination: str, root: Path, suffix: str) -> None:
        """Somebody else may have written it, so a link in it must not lead out of `root`."""
        if destination.count("/") > MAX_DEPTH:
            raise _LeftOutError("it is nested too deeply")
        for child in self._children(source):
            with self._noting(child):
                if child.is_symlink() and not _is_shown_within(_target(child), root):
                    raise _LeftOutError("it is a link that leads out of its directory")
                if child.is_dir():
                    self._copy_tree(child, f"{destination}/{child.name}", root, suffix)
                elif child.name.endswith(suffix):
                    self._take(child, f"{destination}/{child.name}")

    def _children(self, directory: Path) -> list[Path]:
        with self._noting(directory), os.scandir(directory) as entries:
            room = MAX_ENTRIES - self._entries
            names = [entry.name for entry in islice(entries, room + 1)]
            if len(names) > room:
                raise _LeftOutError(f"at most {MAX_ENTRIES} files come along")
            self._entries += len(names)
            return [directory / name for name in sorted(names) if _is_shown(name)]
        return []

    def _take(self, source: Path, destination: str) -> None:
        file = _read(source, MAX_FILE_BYTES)
        if self._total_bytes + len(file.content) > MAX_TOTAL_BYTES:
            raise _LeftOutError(f"at most {MAX_TOTAL_BYTES // 2**20} MiB come along")
        self._total_bytes += len(file.content)
        if looks_secret(_target(source).name, file.content):
            raise _LeftOutError("it seems to hold a secret")
        if _CONNECTS_OR_RUNS.search(_settings_in(source, file.content)):
            raise _LeftOutError("it sets hooks, MCP servers or variables")
        self.files[destination] = file

    @contextmanager
    def _noting(self, what: Path | str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except (_LeftOutError, OSError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            note = f"Left out {what}: {reason}.".encode(errors="backslashreplace").decode()
            self._notes.append(clean_line(note)[0])


def _target(path: Path) -> Path:
    return Path(os.path.realpath(path, strict=True))


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name not in _NEVER_WANTED


def _is_shown_within(path: Path, root: Path) -> bool:
    return path.is_relative_to(root) and all(map(_is_shown, path.relative_to(root).parts))


def _read(path: Path, max_bytes: int) -> GuestFile:
    # To open a named pipe would otherwise wait for a writer.
    with opened(path, os.O_RDONLY | os.O_NONBLOCK) as descriptor:
        mode = os.fstat(descriptor).st_mode
        if not stat.S_ISREG(mode):
            raise _LeftOutError("it is not a regular file")
        with open(descriptor, "rb", closefd=False) as file:
            content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise _LeftOutError(f"it is over {max_bytes // 2**20} MiB")
    return GuestFile(content, bool(mode & stat.S_IXUSR))


def _settings_in(path: Path, content: bytes) -> bytes:
    """A subagent or a skill can carry settings of its own."""
    if path.suffix == ".toml":
        return content
    found = _FRONT_MATTER.match(content)
    return found[1] if found else b""


def _keep(document: Settings, kept: Settings, keys: list[str], kind: type) -> None:
    value: Any = document
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    if value is None:
        return
    if kind is list and isinstance(value, str):
        value = [value]
    has_other_items = isinstance(value, list) and not all(isinstance(x, str) for x in value)
    if has_other_items or type(value) is not kind:
        raise _LeftOutError("its value is of the wrong kind")
    if looks_secret("", str(value).encode(errors="replace")):
        raise _LeftOutError("it seems to hold a secret")
    for key in keys[:-1]:
        kept = kept.setdefault(key, {})
    kept[keys[-1]] = value
