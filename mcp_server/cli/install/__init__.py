"""`firecell install` and its flags.

This runs on macOS and Windows too, so nothing in the package may import what only Linux has.
"""

from enum import StrEnum
from typing import Annotated

import typer


class ClientName(StrEnum):
    CLAUDE_CODE = "claude-code"
    CLAUDE_DESKTOP = "claude-desktop"
    CODEX = "codex"
    CURSOR = "cursor"
    VSCODE = "vscode"
    GEMINI = "gemini"


def install(
    client: Annotated[ClientName, typer.Argument(metavar="CLIENT")],
    ssh: Annotated[
        str | None,
        typer.Option(
            metavar="USER@HOST",
            help="Use firecell on that host. Add :/path/to/firecell if it is not on PATH there.",
        ),
    ] = None,
    url: Annotated[
        str | None,
        typer.Option(
            "--url",
            metavar="URL",
            help="Use that `firecell serve`. The client reads its token from FIRECELL_TOKEN.",
        ),
    ] = None,
    workspace: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="The directory that copies may use. Default: the open project."
        ),
    ] = None,
    print_only: Annotated[
        bool, typer.Option("--print", help="Print the entry, and change nothing.")
    ] = False,
) -> None:
    """Register firecell with an MCP client. Safe to repeat."""
    if ssh is not None and url is not None:
        raise typer.BadParameter("give either --ssh or --url")
    if workspace is not None and url is not None:
        raise typer.BadParameter("a server on HTTP has no workspace, so leave out --workspace")
    from mcp_server.cli.install.registering import run_install

    run_install(client, ssh, url, workspace, print_only=print_only)
