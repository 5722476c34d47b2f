"""Putting the entry in a client's config.

The client's own command adds a new entry. It is never used on an old one: `claude` refuses, so
that the entry would have to be removed first, and the others drop what its owner has added. An
edit of the file does the rest, and either happens whole or does not happen.
"""

import os
import sys
from collections.abc import Collection
from pathlib import Path

from mcp_server.cli.editing import documents
from mcp_server.cli.editing.documents import Document
from mcp_server.cli.editing.files import ConfigFile
from mcp_server.cli.install import entries, programs, targets
from mcp_server.cli.install.clients import CLIENTS, SERVER_NAME, TOKEN_VARIABLE, Client
from mcp_server.cli.install.targets import Stdio
from sandbox_core.errors import invalid_argument, not_ready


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
        kept = servers_in(client, ConfigFile.read(client.config()))[SERVER_NAME]
        for variable in sorted(defaults):
            if kept["env"].get(variable) != (ours := entry["env"][variable]):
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
            raise invalid_argument(
                f"The config of {client.title} cannot name a server on HTTP. Use --ssh USER@HOST."
            )
        return targets.over_http(url)
    if not targets.can_run_machines():
        ways = ["--ssh USER@HOST"]
        if client.authorization is not None:
            ways.append("--url https://firecell.example.com/mcp")
        raise not_ready(
            f"{targets.NEEDS_LINUX} Set firecell up on one, and register that:"
            + "".join(f"\n  firecell install {name} {way}" for way in ways)
        )
    return targets.on_this_host(workspace)


def _tell(message: str) -> None:
    print(message, file=sys.stderr)


def register(client: Client, entry: Document, defaults: Collection[str]) -> str:
    """Returns a sentence that says what was done. `defaults` is as for `entries.updated`."""
    file = ConfigFile.read(client.config())
    # Before any command runs, since some would start afresh from a file that they cannot parse.
    content = _with_entry(client, file, entry, defaults)
    if content == file.content:
        return f"firecell is already registered in {file.path}."
    is_new = SERVER_NAME not in servers_in(client, file)
    how = ""
    if is_new and client.add_command is not None and client.command_suits(file.text()):
        name, *arguments = client.add_command(entry)
        if program := programs.find_program(name):
            file = _run_guarded(client, file, program, arguments)
            # No command has a flag for everything.
            content, how = _with_entry(client, file, entry, defaults), f", with {program}"
    if content != file.content:
        file.replace(content)
    return f"{'Registered' if is_new else 'Updated'} firecell in {file.path}{how}."


def servers_in(client: Client, file: ConfigFile) -> Document:
    servers: Document = client.syntax.load(file.text()).get(client.servers_key, {})
    return servers


def _with_entry(
    client: Client, file: ConfigFile, entry: Document, defaults: Collection[str]
) -> bytes:
    try:
        document = client.syntax.load(file.text())
        servers = document.setdefault(client.servers_key, {})
        if not isinstance(servers, dict):
            raise ValueError(f"{client.servers_key} does not hold servers by name")
        servers[SERVER_NAME] = entries.updated(servers.get(SERVER_NAME), entry, defaults)
        return file.encode(documents.rewritten(client.syntax, file.text(), document))
    except ValueError as error:
        raise invalid_argument(
            f"Cannot edit {file.path}: {error}. It was left as it is. Correct it, or add the "
            "entry that --print shows by hand."
        ) from error


def _run_guarded(
    client: Client, before: ConfigFile, program: Path, arguments: list[str]
) -> ConfigFile:
    """Run the client's command, and undo it if it loses anything, whether or not it fails."""
    # What it does not have, it cannot write down.
    env = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}
    try:
        programs.run(program, arguments, env)
    finally:
        after = ConfigFile.read(before.path)
        if not _is_intact(client, before, after):
            after.replace(before.content)
            after = before
    return after


def _is_intact(client: Client, before: ConfigFile, after: ConfigFile) -> bool:
    try:
        if client.holds_state:
            # Only the servers can be compared, and to undo the rest would lose a session's state.
            old, new = servers_in(client, before), servers_in(client, after)
            return all(new.get(name) == server for name, server in old.items())
        return documents.only_adds(client.syntax, before.text(), after.text())
    except ValueError:
        return False
