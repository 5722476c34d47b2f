"""Where a guest's bytes would run on the host without anybody asking for that. Blocks.

This is a list of known places, and so cannot be complete. Source code that a person later builds
or runs is not on it: getting that back is what copying is for.
"""

import fnmatch
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sandbox_core.workspace.git import hooks as git_hooks
from sandbox_core.workspace.host_tree import HostTree
from sandbox_core.workspace.paths import Parts, fold, is_within
from sandbox_core.workspace.secrets import is_secret
from sandbox_core.workspace.summary import Reason

# Whole names, and never `.github/workflows`, which a link named `.github` would get around.
_NAMES = {
    "version control": """
        .git .gitmodules .gitconfig .lfsconfig .hg .svn .jj .sl .githooks .husky
        .pre-commit-config.y*ml lefthook*.y*ml .lefthook* .lintstagedrc*
    """,
    "agents": """
        .mcp.json mcp.json mcp_config.json .claude .claude.json .claude-plugin claude.md
        claude.local.md agents.md agents.override.md .agents .agent .codex .gemini gemini.md
        .cursor .cursorrules .windsurf .windsurfrules .clinerules .roo .roomodes .continue .aider*
        .opencode opencode.json opencode.jsonc .amazonq .kiro .junie .qwen .goosehints .rules
    """,
    "editors": """
        .vscode *.code-workspace .idea .run .zed .fleet .helix .devcontainer .devcontainer.json
        .vimrc .exrc .nvimrc .nvim.lua .lazy.lua .dir-locals*.el *.sublime-project
    """,
    "shells and tools that read the current directory": """
        .envrc .direnv .mise mise.toml .mise.toml mise.*.toml .mise.*.toml .bashrc .bash_profile
        .bash_login .profile .zshrc .zshenv .zprofile .config .cargo .yarn .yarnrc .yarnrc.yml
        .pnpmfile.cjs .gdbinit .lldbinit .pdbrc .rprofile
    """,
    "continuous integration": """
        .github .gitea .forgejo .gitlab .gitlab-ci.yml .circleci .buildkite .travis.yml .drone.yml
        .woodpecker* azure-pipelines.y*ml bitbucket-pipelines.yml jenkinsfile
    """,
    "installed code, which editors load and reviews pass over": """
        .venv pyvenv.cfg site-packages __pycache__ sitecustomize* usercustomize* node_modules
    """,
    "short names, by which a Windows disk knows all of these": "*~[0-9] *~[0-9].???",
}
_PROTECTED = re.compile("|".join(map(fnmatch.translate, " ".join(_NAMES.values()).split())))

# A virtualenv or a bare repository may have any name. Each is known by one file in it.
_PROTECTED_BESIDE = {
    "pyvenv.cfg": {"bin", "scripts", "lib", "lib64"},
    "HEAD": {"config", "config.worktree", "commondir", "hooks", "info", "objects", "refs"},
}
_IMPORTABLE = re.compile(r".*\.(py|pyc|so|dist-info|egg-info)")
# The directory from which firecell's own packages are imported.
CODE_ROOT = Path(__file__).resolve().parents[2]
_PACKAGES = ("mcp_server", "policies", "sandbox_core")
_MAX_LINK_HOPS = 40
# Links among settings are looked for as deep as `.claude/skills/NAME/SKILL.md`. These directories
# are large, and their links lead to the project's own packages, which must still come out.
_MAX_SETTINGS_DEPTH = 3
_NOT_SETTINGS = {
    *(".git", ".hg", ".svn", ".jj", ".sl", "worktrees"),
    *(".venv", ".direnv", ".yarn", "site-packages", "__pycache__", "node_modules"),
}
_ONLY_READ_BY_PEOPLE = re.compile(r"readme|contributing|licen[cs]e|security\.md|code_of_conduct")


class ProtectionByName:
    """The rules that hold wherever a tree is put."""

    def refusal(self, path: Parts, kind: str) -> Reason | None:
        """Why not to write a file, link or directory there."""
        if self._is_protected(path, kind):
            return Reason.PROTECTED
        return Reason.SECRET if is_secret(path, kind == "directory") else None

    def allows_link_to(self, path: Parts) -> bool:
        return not self.refusal(path, "directory") and not is_secret(path)

    def _is_protected(self, path: Parts, kind: str) -> bool:
        # Git takes a directory with a HEAD for a repository, and obeys the `config` beside it.
        if kind != "directory" and path and fold(path[-1]) == "head":
            return True
        return any(_PROTECTED.match(fold(name)) for name in path)


class Protection(ProtectionByName):
    """Paths are from the workspace."""

    def __init__(self, tree: HostTree) -> None:
        self._tree = tree
        self._beside: dict[Parts, set[str]] = {}
        self._import_root = tree.resolve(CODE_ROOT)
        programs = [each for each in os.get_exec_path() if os.path.isabs(each)]
        code = [sys.prefix, sys.base_prefix, *(f"{CODE_ROOT}/{name}" for name in _PACKAGES)]
        places = [*programs, *code, *map(str, tree.protected)]
        self._places = {place for each in places if (place := tree.resolve(each))}
        # The workspace may be only a part of a work tree.
        for parent in tree.path.parents:
            if os.path.lexists(parent / ".git"):
                self._protect(git_hooks.obeyed_paths(parent))

    def look_around(self, path: Parts) -> None:
        """Learn what the directories on the way to `path` protect in other places."""
        for depth in range(len(path) + 1):
            self._protected_in(path[:depth])

    def _is_protected(self, path: Parts, kind: str) -> bool:
        for depth, name in enumerate(map(fold, path)):
            if _PROTECTED.match(name) or name in self._protected_in(path[:depth]):
                return True
        if super()._is_protected(path[-1:], kind):
            return True
        # A link above a protected place that is not there yet would decide where that place is.
        if kind == "link" and any(is_within(place, path) for place in self._places):
            return True
        return (
            self._tree.is_firecells(path)
            or any(is_within(path, place) for place in self._places)
            or self._would_be_imported(path, kind)
        )

    def _would_be_imported(self, path: Parts, kind: str) -> bool:
        """Run from a checkout, firecell would find there any optional module that it tries."""
        if self._import_root is None or not is_within(path, self._import_root):
            return False
        match [fold(name) for name in path[len(self._import_root) :]]:
            case [name]:
                return kind == "link" or _IMPORTABLE.fullmatch(name) is not None
            case [top, name, *_]:
                return name.startswith("__init__.") or _IMPORTABLE.fullmatch(top) is not None
        return False

    def _protected_in(self, directory: Parts) -> set[str]:
        if directory not in self._beside:
            names = self._names(directory)
            self._beside[directory] = {
                name
                for marker in _PROTECTED_BESIDE.keys() & names
                for name in _PROTECTED_BESIDE[marker]
            }
            self._protect(self._referred_to(directory, names))
        return self._beside[directory]

    def _protect(self, paths: Iterator[Path]) -> None:
        for path in paths:
            self._places.update(filter(None, self._hops(self._tree.path / path)))

    def _hops(self, path: Path) -> Iterator[Parts | None]:
        """Where a path ends, and the links on the way, since replacing one would move the end."""
        yield self._tree.resolve(path)
        for _ in range(_MAX_LINK_HOPS):
            path = Path(os.path.normpath(path))
            if path.is_relative_to(self._tree.path):
                yield path.relative_to(self._tree.path).parts
            try:
                path = path.parent / path.readlink()
            except OSError:
                return

    def _referred_to(self, directory: Parts, names: list[str]) -> Iterator[Path]:
        """Ordinary paths that the user's own links and git settings have made as dangerous."""
        if ".git" in names:
            yield from git_hooks.obeyed_paths(self._tree.path.joinpath(*directory))
        for name in names:
            if _PROTECTED.match(fold(name)):
                yield from self._links_at((*directory, name), _MAX_SETTINGS_DEPTH)

    def _links_at(self, path: Parts, depth_left: int) -> Iterator[Path]:
        mode = self._tree.mode(path)
        if stat.S_ISLNK(mode):
            yield Path(*path)
        elif stat.S_ISDIR(mode) and depth_left and fold(path[-1]) not in _NOT_SETTINGS:
            for name in self._names(path):
                if not _ONLY_READ_BY_PEOPLE.match(fold(name)):
                    yield from self._links_at((*path, name), depth_left - 1)

    def _names(self, directory: Parts) -> list[str]:
        with suppress(OSError):
            return self._tree.names(directory)
        return []
