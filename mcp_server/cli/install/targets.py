"""Which firecell a client is to use: this one, one over SSH, or one over HTTP."""

import os
import re
import shlex
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from mcp_server.cli.install.programs import find_program
from policies.urls import is_safe_url
from sandbox_core.config import BackendChoice
from sandbox_core.errors import FirecellError, invalid_argument, not_ready
from sandbox_core.home import Home, cache_directory, holds_user_home
from sandbox_core.install.checks import require_supported_host

NEEDS_LINUX = "Machines need an x86-64 Linux host, and this is not one."

_OUR_VARIABLES = ("FIRECELL_HOME", "FIRECELL_CACHE")
# They move the user's git settings, which say where the hooks are that a copy must not write.
_GIT_VARIABLES = ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM")

# No part can start with a dash, or hold what a shell would act on in a ProxyCommand's %h or %r.
_SSH = re.compile(r"(?P<login>(?:\w[\w.-]*@)?\w[\w.-]*)(?::(?P<program>~?/.+))?", re.ASCII)
# A client has no terminal for ssh to ask on, and the host has no need of an agent or a display.
SSH_OPTIONS = (
    *("-T", "-a", "-x"),
    *("-o", "BatchMode=yes"),
    *("-o", "ConnectTimeout=10"),
    *("-o", "ServerAliveInterval=30"),
)
_URL = re.compile(
    r"(?P<scheme>https?)://(?P<host>\w[\w.-]*|\[[0-9a-fA-F:.]+\])(?::(?P<port>\d{1,5}))?"
    r"(?P<path>/[\w./~%-]*)?",
    re.ASCII,
)


@dataclass(frozen=True)
class Stdio:
    command: str
    args: list[str]
    env: dict[str, str] = field(default_factory=dict)
    # Like `env`, but a value that the entry already has is kept.
    default_env: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for text in (self.command, *self.args, *self.env.values(), *self.default_env.values()):
            # Clients expand variables in these, each in its own way and with no escape.
            if "$" in text or not text.isprintable():
                raise invalid_argument(
                    f"A client would misread {text!r}. Use a path with no $ and only printable "
                    "characters."
                )


# A text is the URL of a `firecell serve`.
Target = Stdio | str


def can_run_machines() -> bool:
    try:
        require_supported_host()
    except FirecellError:
        return False
    return sys.platform == "linux"


def on_this_host(workspace: str | None) -> Stdio:
    """A client may pass on none of this shell's variables, so the entry names what they decide."""
    places = {"FIRECELL_HOME": Home.from_environment().path, "FIRECELL_CACHE": cache_directory()}
    places |= {
        name: Path(value).absolute() for name in _GIT_VARIABLES if (value := os.environ.get(name))
    }
    defaults = {name: str(path) for name, path in places.items()}
    env = {name: defaults[name] for name in _OUR_VARIABLES if os.environ.get(name)}
    if backend := os.environ.get("FIRECELL_BACKEND"):
        if backend not in get_args(BackendChoice):
            raise invalid_argument(
                f"FIRECELL_BACKEND is {backend!r}. Use auto, firecracker, gvisor or qemu."
            )
        env["FIRECELL_BACKEND"] = backend
    args = ["mcp"] if workspace is None else ["mcp", "--workspace", _project(workspace)]
    for script in (Path(sys.argv[0]), Path(sysconfig.get_path("scripts"), "firecell")):
        if script.name == "firecell" and script.is_file() and os.access(script, os.X_OK):
            # A link is left as it is, since it may outlast an upgrade that moves its target.
            return Stdio(str(script.absolute()), args, env, defaults)
    # Without -P, a package in the agent's workspace could be imported in place of ours.
    return Stdio(sys.executable, ["-P", "-m", "mcp_server", *args], env, defaults)


def _project(workspace: str) -> str:
    path = Path(os.path.expanduser(workspace)).absolute()
    if not os.path.isdir(path) or holds_user_home(path):
        raise invalid_argument(
            f"{path} cannot be the workspace. Give a directory that exists, and is not your home "
            "directory or above it."
        )
    return str(path)


def over_ssh(destination: str, workspace: str | None) -> Stdio:
    if (found := _SSH.fullmatch(destination)) is None:
        raise invalid_argument(
            "Give --ssh as USER@HOST, or as USER@HOST:/path/to/firecell. For a port, a key or an "
            "IPv6 address, add a Host to ~/.ssh/config and give its name."
        )
    if (ssh := find_program("ssh")) is None:
        raise not_ready("There is no ssh on PATH. Install OpenSSH, or use --url.")
    flags = [] if workspace is None else ["--workspace", _remote_path(workspace)]
    program = _remote_path(found["program"] or "firecell")
    return Stdio(str(ssh), [*SSH_OPTIONS, "--", found["login"], program, "mcp", *flags])


def _remote_path(path: str) -> str:
    """ssh hands it to the remote shell. That starts in the home, and expands no quoted ~."""
    return shlex.quote(re.sub(r"^~", ".", path))


def over_http(url: str) -> str:
    # Neither error repeats the URL, in case a secret was put in it.
    found = _URL.fullmatch(url)
    if found is None or not 0 < int(found["port"] or 443) < 65536:
        raise invalid_argument(
            "Give --url as https://firecell.example.com/mcp, with no user, token or query."
        )
    if not is_safe_url(url):
        raise invalid_argument(
            "With http:// the token would cross the network in the clear. Use https://, or --ssh."
        )
    return url.rstrip("/") + ("/mcp" if found["path"] in (None, "/") else "")
