"""`firecell machine` and its flags."""

from typing import TYPE_CHECKING, Annotated

import typer

from mcp_server.cli.shared import AsJson, Tenant, find_home
from policies.names import LOCAL_TENANT

if TYPE_CHECKING:
    from mcp_server.cli.machine.operator import Operator

commands = typer.Typer(help="Machines and services, for people.", no_args_is_help=True)

Clear = Annotated[bool, typer.Option("--none", help="Clear the list.")]


def _operator(tenant: str) -> "Operator":
    home = find_home()
    from mcp_server.cli.machine.operator import Operator

    return Operator(home, tenant)


def _new_list(items: list[str] | None, clear: bool) -> list[str] | None:
    """None leaves the list as it is."""
    if clear and items:
        raise typer.BadParameter("give either this or a list", param_hint="--none")
    return [] if clear else items or None


@commands.command()
def new(
    name: Annotated[str | None, typer.Argument(help="Default: a generated name.")] = None,
    service: Annotated[
        bool, typer.Option("--service", help="Let the machines on its networks connect to it.")
    ] = False,
    network: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="One to join. Repeatable.")
    ] = None,
    egress: Annotated[
        list[str] | None,
        typer.Option(metavar="ENTRY", help="A host or preset that it may reach. Repeatable."),
    ] = None,
    from_snapshot: Annotated[str | None, typer.Option(help="Start as this was saved.")] = None,
    lifetime_s: Annotated[int | None, typer.Option(help="Default: by policy.")] = None,
    tenant: Tenant = LOCAL_TENANT,
    as_json: AsJson = False,
) -> None:
    """Create a machine, and print its name."""
    operator = _operator(tenant)
    from mcp_server.cli.machine.lifecycle import create_machine

    arguments = {
        "name": name,
        "egress": egress,
        "from_snapshot": from_snapshot,
        "lifetime_s": lifetime_s,
    }
    create_machine(operator, arguments, network or [], service=service, as_json=as_json)


@commands.command("list")
def list_machines(tenant: Tenant = LOCAL_TENANT, as_json: AsJson = False) -> None:
    """List machines and services."""
    operator = _operator(tenant)
    from mcp_server.cli.machine import lifecycle

    lifecycle.list_machines(operator, as_json=as_json)


@commands.command("exec")
def exec_command(
    machine: str,
    command: Annotated[list[str], typer.Argument(help="After --. Joined by spaces, for bash.")],
    user: Annotated[str, typer.Option(help="agent or root.")] = "agent",
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Run a command to its end, with no input, and exit with its code."""
    operator = _operator(tenant)
    from mcp_server.cli.machine.running import run_command

    raise typer.Exit(run_command(operator, machine, " ".join(command), user))


@commands.command()
def egress(
    machine: str,
    entries: Annotated[list[str] | None, typer.Argument(help="Hosts and presets.")] = None,
    clear: Clear = False,
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Replace the list of what a machine may reach, or show it."""
    wanted, operator = _new_list(entries, clear), _operator(tenant)
    from mcp_server.cli.machine.networking import set_or_show_egress

    set_or_show_egress(operator, machine, wanted)


@commands.command()
def networks(
    machine: str,
    names: Annotated[list[str] | None, typer.Argument(help="Networks to be on.")] = None,
    clear: Clear = False,
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Replace the list of networks that a machine is on, or show it."""
    wanted, operator = _new_list(names, clear), _operator(tenant)
    from mcp_server.cli.machine.networking import set_or_show_networks

    set_or_show_networks(operator, machine, wanted)


@commands.command()
def remove(
    machine: str,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Destroy a machine with its processes and files."""
    operator = _operator(tenant)
    from mcp_server.cli.machine.lifecycle import remove_machine

    remove_machine(operator, machine, ask=not yes)
