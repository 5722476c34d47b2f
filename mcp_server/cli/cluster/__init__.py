"""`firecell cluster` and its flags."""

from typing import Annotated

import typer

from mcp_server.cli.shared import AsJson, Yes, check_name, find_home

commands = typer.Typer(
    help="The nodes behind `firecell serve --cluster`. Run these in its home.", no_args_is_help=True
)

_Node = Annotated[str, typer.Argument(help="As `status` names it.", callback=check_name)]


@commands.command()
def status(as_json: AsJson = False) -> None:
    """List the nodes. Exits with 1 if one of them, or Ray, cannot be reached."""
    home = find_home()
    from mcp_server.cli.cluster import nodes

    raise typer.Exit(0 if nodes.print_status(home, as_json=as_json) else 1)


@commands.command()
def drain(node: _Node, as_json: AsJson = False) -> None:
    """Move a node's machines elsewhere, with their processes, and give it no new ones.

    Safe to repeat. Exits with 1 if any is left.
    """
    home = find_home()
    from mcp_server.cli.cluster import nodes

    raise typer.Exit(0 if nodes.drain(home, node, as_json=as_json) else 1)


@commands.command()
def undrain(node: _Node) -> None:
    """Give a drained node new machines again."""
    home = find_home()
    from mcp_server.cli.cluster import nodes

    nodes.undrain(home, node)


@commands.command()
def forget(node: _Node, yes: Yes = False) -> None:
    """Give up a node that will not return, and free the names and quota of its machines."""
    home = find_home()
    from mcp_server.cli.cluster import nodes

    nodes.forget(home, node, ask=not yes)
