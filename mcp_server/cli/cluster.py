"""`firecell cluster`."""

from typing import Annotated

import typer

from mcp_server.cli.operator import Operator, tell_notes
from mcp_server.cli.shared import AsJson, Yes, check_name, command_group, find_home
from mcp_server.cli.terminal import confirm_removal, print_table, tell, tell_progress
from policies.names import LOCAL_TENANT
from sandbox_core.api import cluster as api
from sandbox_core.errors import not_ready

commands = command_group()
_Node = Annotated[str, typer.Argument(help="As `status` names it.", callback=check_name)]


def _coordinator() -> Operator:
    home = find_home()
    if not home.is_coordinator():
        raise not_ready(
            f"{home.path} is not the home of a coordinator. Run this where `firecell serve "
            "--cluster ADDRESS` runs, with the same FIRECELL_HOME."
        )
    return Operator(home, LOCAL_TENANT)


@commands.command()
def status(as_json: AsJson = False) -> None:
    """List the nodes. Exits with 1 if one of them, or Ray, cannot be reached."""
    status = _coordinator().call(api.GetCluster())
    if as_json:
        print(status.model_dump_json())
    else:
        rows = [
            {
                "node": each.node,
                "address": each.address,
                "state": each.state,
                "backend": each.backend or "",
                "machines": len(each.machines),
                "snapshots": len(each.snapshots),
                "awake MiB": f"{each.awake_memory_mib} of {each.max_awake_memory_mib}",
            }
            for each in status.nodes
        ]
        print_table(rows, "There are no nodes. Run `firecell daemon start` on each of Ray's hosts.")
        tell_notes(status)
    if not status.ray_is_reachable or any(each.state == "unreachable" for each in status.nodes):
        raise typer.Exit(1)


@commands.command()
def drain(node: _Node, as_json: AsJson = False) -> None:
    """Move a node's machines elsewhere, with their processes, and give it no new ones.

    Safe to repeat. Exits with 1 if any is left.
    """
    drained = _coordinator().call(api.DrainNode(name=node), tell_progress)
    if as_json:
        print(drained.model_dump_json())
    else:
        tell_notes(drained)
        for name, why in drained.left.items():
            tell(f"{name} is still there. {why}")
        moved, left = len(drained.moved), len(drained.left)
        print(f"{node} takes no new machines. Moved: {moved}. Left: {left}.")
    raise typer.Exit(1 if drained.left else 0)


@commands.command()
def undrain(node: _Node) -> None:
    """Give a drained node new machines again."""
    _coordinator().call(api.UndrainNode(name=node))
    print(f"{node} takes new machines again.")


@commands.command()
def forget(node: _Node, yes: Yes = False) -> None:
    """Give up a node that will not return, and free the names and quota of its machines."""
    coordinator = _coordinator()
    for each in coordinator.call(api.GetCluster()).nodes:
        if each.node == node and each.state == "unreachable":
            confirm_removal(f"Forget {node}, with its {len(each.machines)} machine(s)?", yes)
    coordinator.call(api.ForgetNode(name=node))
    print(f"Forgot the node {node}.")
