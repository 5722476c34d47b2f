"""What a person has asked `firecell run` for."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from sandbox_core.errors import invalid_argument
from sandbox_core.home import holds_user_home


@dataclass(frozen=True, kw_only=True)
class Options:
    arguments: list[str]
    project: Path
    egress: list[str]
    credentials: list[str]
    env: dict[str, str]
    image: str | None
    forwards: list[int]
    delegate: bool
    vcpus: int | None
    memory_mib: int | None
    keep: bool
    detach: bool
    take_over: bool

    @property
    def shapes_the_machine(self) -> bool:
        given = self.egress, self.credentials, self.env, self.image, self.forwards, self.delegate
        return any((*given, self.vcpus, self.memory_mib, self.keep))

    @property
    def guest_directory(self) -> str:
        # A hidden one could be where the agent keeps its settings.
        is_plain = re.fullmatch(r"\w[\w.+-]*", self.project.name, re.ASCII)
        return f"/home/agent/{self.project.name if is_plain else 'project'}"


def is_checkout(directory: Path) -> bool:
    return os.path.lexists(directory / ".git")


def find_project(given: Path | None) -> Path:
    """Blocks. If none is given: the git checkout that this directory is in, or this directory."""
    project = Path(os.path.realpath(given or "."))
    if given is None:
        around = (each for each in (project, *project.parents) if not holds_user_home(each))
        project = next(filter(is_checkout, around), project)
    if not project.is_dir():
        raise invalid_argument(
            f"{str(given)!r} is not a directory. Arguments for the agent go after `--`."
        )
    if holds_user_home(project):
        raise invalid_argument(f"{project} holds all your home. Name a project's directory.")
    return project
