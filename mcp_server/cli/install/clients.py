"""Where each client keeps its servers, and how its own command adds one."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mcp_server.cli.editing import jsonc, toml
from mcp_server.cli.editing.documents import Document, Syntax
from mcp_server.cli.install.targets import Target
from mcp_server.mcp import PROJECT_VARIABLE

SERVER_NAME = "firecell"
TOKEN_VARIABLE = "FIRECELL_TOKEN"  # noqa: S105


@dataclass(frozen=True)
class Client:
    title: str
    config: Callable[[], Path]
    # What follows the URL in an entry. None if its file cannot name a server on HTTP.
    authorization: Document | None
    # Its own command to add an entry, and whether that can be let loose on a file with this text.
    add_command: Callable[[Document], list[str]] | None = None
    command_suits: Callable[[str], bool] = lambda _: True
    syntax: Syntax = jsonc
    servers_key: str = "mcpServers"
    names_transport: bool = True
    must_be_required: bool = False
    # The file also holds the client's state, which changes whenever the client runs.
    holds_state: bool = False
    # What it replaces with the open folder, if that is safe to use when none is open.
    project_reference: str | None = None

    def entry(self, target: Target) -> Document:
        entry: Document
        if isinstance(target, str):
            assert self.authorization is not None
            transport, entry = "http", {"url": target, **self.authorization}
        else:
            transport, entry = "stdio", {"command": target.command, "args": target.args}
            if env := target.default_env | target.env:
                entry["env"] = env
                if self.project_reference is not None:
                    env[PROJECT_VARIABLE] = self.project_reference
        if self.must_be_required:
            entry["required"] = True
        return {"type": transport, **entry} if self.names_transport else entry


def _directory(variable: str, *below_home: str) -> Path:
    return Path(os.environ.get(variable) or Path.home().joinpath(*below_home)).absolute()


def _applications_directory() -> Path:
    system = sys.platform
    if system == "darwin":
        return Path.home() / "Library" / "Application Support"
    if system == "win32":
        return _directory("APPDATA", "AppData", "Roaming")
    return _directory("XDG_CONFIG_HOME", ".config")


def _claude_desktop_config() -> Path:
    name, system = "claude_desktop_config.json", sys.platform
    if system == "win32":
        # Windows gives the packaged app a private copy, which hides the one in %APPDATA%.
        packages = _directory("LOCALAPPDATA", "AppData", "Local") / "Packages"
        if private := sorted(packages.glob("Claude_*/LocalCache/Roaming/Claude")):
            return private[0] / name
    return _applications_directory() / "Claude" / name


def _bearer(reference: str) -> Document:
    return {"headers": {"Authorization": f"Bearer ${{{reference}}}"}}


def _env_flags(entry: Document) -> list[str]:
    return [f"--env={name}={value}" for name, value in entry.get("env", {}).items()]


def _claude_command(entry: Document) -> list[str]:
    return ["claude", "mcp", "add-json", "--scope", "user", SERVER_NAME, json.dumps(entry)]


def _codex_command(entry: Document) -> list[str]:
    add = ["codex", "mcp", "add", SERVER_NAME]
    if "url" in entry:
        return [*add, "--url", entry["url"], "--bearer-token-env-var", TOKEN_VARIABLE]
    return [*add, *_env_flags(entry), "--", entry["command"], *entry["args"]]


def _gemini_command(entry: Document) -> list[str]:
    add = ["gemini", "mcp", "add", "--scope", "user", "--transport", entry["type"]]
    if "url" in entry:
        header = f"Authorization: {entry['headers']['Authorization']}"
        return [*add, "--header", header, SERVER_NAME, entry["url"]]
    return [*add, *_env_flags(entry), SERVER_NAME, entry["command"], "--", *entry["args"]]


def _vscode_command(entry: Document) -> list[str]:
    return ["code", "--add-mcp", json.dumps({"name": SERVER_NAME, **entry})]


CLIENTS = {
    "claude-code": Client(
        "Claude Code",
        lambda: _directory("CLAUDE_CONFIG_DIR") / ".claude.json",
        _bearer(TOKEN_VARIABLE),
        _claude_command,
        holds_state=True,
    ),
    "claude-desktop": Client("Claude Desktop", _claude_desktop_config, None, names_transport=False),
    "codex": Client(
        "Codex",
        lambda: _directory("CODEX_HOME", ".codex") / "config.toml",
        {"bearer_token_env_var": TOKEN_VARIABLE},
        _codex_command,
        syntax=toml,
        servers_key="mcp_servers",
        names_transport=False,
        # Otherwise `codex exec` goes ahead without a server that takes a second to start.
        must_be_required=True,
    ),
    "cursor": Client(
        "Cursor",
        lambda: Path.home() / ".cursor" / "mcp.json",
        _bearer(f"env:{TOKEN_VARIABLE}"),
        project_reference="${workspaceFolder}",
    ),
    "gemini": Client(
        "Gemini CLI",
        lambda: _directory("GEMINI_CLI_HOME") / ".gemini" / "settings.json",
        _bearer(TOKEN_VARIABLE),
        _gemini_command,
        # It saves the servers as it loaded them, with their secrets in place of their variables.
        command_suits=lambda text: "$" not in text,
    ),
    "vscode": Client(
        "VS Code",
        lambda: _applications_directory() / "Code" / "User" / "mcp.json",
        _bearer(f"env:{TOKEN_VARIABLE}"),
        _vscode_command,
        # It writes the whole file anew, without the comments.
        command_suits=lambda text: not jsonc.comments(text),
        servers_key="servers",
    ),
}
