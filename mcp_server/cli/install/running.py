"""`firecell install`, once its flags are parsed."""

import os
import sys

from mcp_server.cli.install import targets
from mcp_server.cli.install.clients import CLIENTS, SERVER_NAME, TOKEN_VARIABLE, Client
from mcp_server.cli.install.registering import register, registered
from mcp_server.cli.install.targets import Stdio
from sandbox_core.errors import FirecellError


def run_install(
    name: str, ssh: str | None, url: str | None, workspace: str | None, *, print_only: bool
) -> None:
    client = CLIENTS[name]
    target = _choose_target(name, client, ssh, url, workspace)
    entry = client.entry(target)
    if not targets.can_run_machines():
        _tell(f"{targets.NEEDS_LINUX} They will run on the host that you named.")
    if print_only:
        # The file is not read, so that no secret in it can be shown.
        _tell(f"For {client.config()}:")
        print(client.syntax.put("", (client.servers_key,), {SERVER_NAME: entry}), end="")
    else:
        defaults = target.default_env.keys() - target.env if isinstance(target, Stdio) else ()
        print(register(client, entry, defaults), flush=True)
        for variable in sorted(defaults):
            if registered(client)["env"].get(variable) != (ours := entry["env"][variable]):
                _tell(
                    f"The entry keeps its own setting for {variable}, which in this shell would be "
                    f"{ours!r}. To use that, take the setting out of the entry and repeat this."
                )
        _tell(f"If {client.title} is running, restart it.")
    if url is not None:
        unset = "" if os.environ.get(TOKEN_VARIABLE) else " It is not set here."
        _tell(
            f"Start {client.title} with a token in {TOKEN_VARIABLE}, unless the entry has its "
            f"own.{unset} `firecell token create TENANT` makes one, on the server."
        )
    elif ssh is not None:
        _tell("ssh must be able to log in there with no question. Try it once by hand.")


def _choose_target(
    name: str, client: Client, ssh: str | None, url: str | None, workspace: str | None
) -> targets.Target:
    if ssh is not None:
        return targets.over_ssh(ssh, workspace)
    if url is not None:
        if client.authorization is None:
            raise FirecellError(
                "invalid_argument",
                f"The config of {client.title} cannot name a server on HTTP. Use --ssh USER@HOST.",
            )
        return targets.over_http(url)
    if not targets.can_run_machines():
        ways = ["--ssh USER@HOST"]
        if client.authorization is not None:
            ways.append("--url https://firecell.example.com/mcp")
        raise FirecellError(
            "not_ready",
            f"{targets.NEEDS_LINUX} Set firecell up on one, and register that:"
            + "".join(f"\n  firecell install {name} {way}" for way in ways),
        )
    return targets.on_this_host(workspace)


def _tell(message: str) -> None:
    print(message, file=sys.stderr)
