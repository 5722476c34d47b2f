"""Putting the entry in a client's config.

The client's own command adds a new entry. It is never used on an old one: `claude` refuses, so
that the entry would have to be removed first, and the others drop what its owner has added. An
edit of the file does the rest, and either happens whole or does not happen.
"""

import os
from collections.abc import Collection
from pathlib import Path

from mcp_server.cli.editing import documents
from mcp_server.cli.editing.documents import Document
from mcp_server.cli.editing.files import ConfigFile
from mcp_server.cli.install import entries, programs
from mcp_server.cli.install.clients import SERVER_NAME, TOKEN_VARIABLE, Client
from sandbox_core.errors import FirecellError


def register(client: Client, entry: Document, defaults: Collection[str]) -> str:
    """Returns a sentence that says what was done. `defaults` is as for `entries.updated`."""
    file = ConfigFile.read(client.config())
    # Before any command runs, since some would start afresh from a file that they cannot parse.
    content = _with_entry(client, file, entry, defaults)
    if content == file.content:
        return f"firecell is already registered in {file.path}."
    is_new = SERVER_NAME not in client.syntax.load(file.text()).get(client.servers_key, {})
    how, command = "", client.command
    if (
        is_new
        and command is not None
        and command.suits(file.text())
        and (program := programs.find_program(command.program))
    ):
        file = _run_guarded(client, file, program, command.arguments(entry))
        # No command has a flag for everything.
        content, how = _with_entry(client, file, entry, defaults), f", with {program}"
    if content != file.content:
        file.replace(content)
    return f"{'Registered' if is_new else 'Updated'} firecell in {file.path}{how}."


def registered(client: Client) -> Document:
    document = client.syntax.load(ConfigFile.read(client.config()).text())
    entry: Document = document[client.servers_key][SERVER_NAME]
    return entry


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
        raise FirecellError(
            "invalid_argument",
            f"Cannot edit {file.path}: {error}. It was left as it is. Correct it, or add the "
            "entry that --print shows by hand.",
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
            old, new = (
                client.syntax.load(file.text()).get(client.servers_key, {})
                for file in (before, after)
            )
            return all(new.get(name) == server for name, server in old.items())
        return documents.only_adds(client.syntax, before.text(), after.text())
    except ValueError:
        return False
