"""`firecell machine egress`, `networks` and `expose`. Each prints what is in force."""

from typing import Annotated

import typer

from mcp_server.cli.machine.group import MachineName, commands
from mcp_server.cli.operator import operator_for, tell_notes
from mcp_server.cli.shared import Tenant
from mcp_server.cli.terminal import print_list, tell
from policies.names import LOCAL_TENANT
from sandbox_core.api.networks import ExposePort, SetEgress, SetNetworks

Clear = Annotated[bool, typer.Option("--none", help="Clear the list.")]


def _new_list(items: list[str] | None, clear: bool) -> list[str] | None:
    """None leaves the list as it is."""
    if clear and items:
        raise typer.BadParameter("give either this or a list", param_hint="--none")
    return [] if clear else items or None


@commands.command()
def egress(
    machine: MachineName,
    entries: Annotated[list[str] | None, typer.Argument(help="Hosts and presets.")] = None,
    clear: Clear = False,
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Replace the list of what a machine may reach, or show it."""
    wanted, operator = _new_list(entries, clear), operator_for(tenant)
    if wanted is None:
        egress = operator.find(machine).egress
    else:
        result = operator.call(SetEgress.parse({"machine": machine, "allow": wanted}))
        tell_notes(result)
        egress = result.egress
    print_list(egress, f"{machine} has no egress.")


@commands.command()
def networks(
    machine: MachineName,
    names: Annotated[list[str] | None, typer.Argument(help="Networks to be on.")] = None,
    clear: Clear = False,
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Replace the list of networks that a machine is on, or show it."""
    wanted, operator = _new_list(names, clear), operator_for(tenant)
    result = (
        operator.find(machine)
        if wanted is None
        else operator.call(SetNetworks.parse({"machine": machine, "networks": wanted}))
    )
    print_list(result.networks, f"{machine} is on no network.")
    if result.peers:
        tell(f"{machine} can reach {', '.join(result.peers)}.")


@commands.command()
def expose(
    machine: MachineName,
    port: Annotated[int | None, typer.Argument(help="Without one, list those exposed.")] = None,
    close: Annotated[bool, typer.Option("--close", help="Withdraw its URL.")] = False,
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Print a URL for an HTTP or WebSocket server in a machine."""
    if close and port is None:
        raise typer.BadParameter("give a port too", param_hint="--close")
    operator = operator_for(tenant)
    if port is None:
        lines = [f"{number} {url}" for number, url in operator.find(machine).ports.items()]
        print_list(lines, f"{machine} has no exposed port.")
    else:
        request = ExposePort.parse({"machine": machine, "port": port, "close": close})
        print(operator.call(request).url or f"Port {port} of {machine} is not exposed.")
