"""`firecell machine new`, `list` and `remove`."""

import json
from typing import Annotated

import typer

from mcp_server.cli.machine.group import MachineName, commands
from mcp_server.cli.operator import Operator, operator_for, tell_notes
from mcp_server.cli.shared import AsJson, Tenant, Yes, parse_duration_s, parse_pairs
from mcp_server.cli.terminal import confirm_removal, print_table, tell, tell_progress
from policies.names import LOCAL_TENANT
from sandbox_core.api.machines import (
    CreateMachine,
    CreateService,
    DestroyMachine,
    ExtendMachine,
    ListMachines,
)
from sandbox_core.api.networks import NetworksResult, SetNetworks
from sandbox_core.errors import FirecellError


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
    image: Annotated[str | None, typer.Option(help="See `firecell image list`.")] = None,
    from_snapshot: Annotated[str | None, typer.Option(help="Start as this was saved.")] = None,
    vcpus: int | None = None,
    memory_mib: int | None = None,
    disk_gib: int | None = None,
    lifetime_s: Annotated[int | None, typer.Option(help="Default: by policy.")] = None,
    persistent: Annotated[
        bool, typer.Option("--persistent", help="Never expire, and outlive any crash.")
    ] = False,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A variable for every command. Repeatable."),
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="To find it by. Repeatable.")
    ] = None,
    tenant: Tenant = LOCAL_TENANT,
    as_json: AsJson = False,
) -> None:
    """Create a machine, and print its name."""
    operator = operator_for(tenant)
    arguments = {
        "name": name,
        "image": image,
        "egress": egress,
        "from_snapshot": from_snapshot,
        "vcpus": vcpus,
        "memory_mib": memory_mib,
        "disk_gib": disk_gib,
        "lifetime_s": lifetime_s,
        "persistent": persistent or None,
        "env": parse_pairs(env, "--env"),
        "labels": parse_pairs(label, "--label"),
    }
    request = (CreateService if service else CreateMachine).parse(arguments)
    # Before the machine has a name, so that a bad name of a network costs no boot.
    networks = SetNetworks.parse({"machine": "new", "networks": network or []}).networks
    if request.image is not None:
        from mcp_server.cli.image.keeping import prepare

        prepare(operator.home, operator.tenant, request.image, tell_progress)
    created = operator.call(request, tell_progress)
    joined = NetworksResult(machine=created.machine, networks=[], peers=[])
    if networks:
        joined = _join_or_destroy(operator, created.machine, networks)
    tell_notes(created)
    if as_json:
        more = {"service": service, "networks": joined.networks, "peers": joined.peers}
        print(json.dumps(created.model_dump(mode="json") | more))
    else:
        print(created.machine)


def _join_or_destroy(operator: Operator, machine: str, networks: list[str]) -> NetworksResult:
    try:
        return operator.call(SetNetworks(machine=machine, networks=networks))
    except BaseException:
        try:
            operator.call(DestroyMachine(machine=machine))
        except FirecellError:
            tell(f"{machine} is left over. Remove it with `firecell machine remove`.")
        raise


@commands.command("list")
def list_machines(
    label: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Only those with it. Repeatable.")
    ] = None,
    tenant: Tenant = LOCAL_TENANT,
    as_json: AsJson = False,
) -> None:
    """List machines and services."""
    request = ListMachines.parse({"labels": parse_pairs(label, "--label")})
    machines = operator_for(tenant).call(request).machines
    if as_json:
        print(json.dumps({"machines": [each.model_dump(mode="json") for each in machines]}))
        return
    rows = [
        {
            "name": each.machine,
            "kind": each.kind,
            "image": each.image,
            "state": each.state,
            "egress": " ".join(each.egress) or "-",
            "networks": " ".join(each.networks) or "-",
            "expires": f"{each.expires_at:%Y-%m-%d %H:%M} UTC" if each.expires_at else "never",
        }
        for each in machines
    ]
    print_table(rows, "There are no machines.")


@commands.command()
def extend(
    machine: MachineName,
    lifetime: Annotated[str, typer.Argument(help="From now, as in 12h.")],
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Set when a machine expires."""
    lifetime_s, operator = parse_duration_s(lifetime, "LIFETIME"), operator_for(tenant)
    extended = operator.call(ExtendMachine.parse({"machine": machine, "lifetime_s": lifetime_s}))
    tell_notes(extended)
    if extended.expires_at is not None:
        print(f"{machine} expires at {extended.expires_at:%Y-%m-%d %H:%M} UTC.")


@commands.command()
def remove(
    machine: MachineName,
    replace_with: Annotated[
        str | None, typer.Option(metavar="FORK", help="One to take its name and exposed URLs.")
    ] = None,
    yes: Yes = False,
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Destroy a machine with its processes and files."""
    request = DestroyMachine.parse({"machine": machine, "replace_with": replace_with})
    confirm_removal(f"Destroy {machine} with its processes and files?", yes)
    result = operator_for(tenant).call(request)
    print(f"Removed the machine {machine}.")
    if replace_with is not None:
        tell_notes(result)
