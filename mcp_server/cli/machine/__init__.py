"""`firecell machine` and its flags."""

from typing import TYPE_CHECKING, Annotated

import typer

from mcp_server.cli.shared import AsJson, Tenant, Yes, find_home, parse_duration_s
from policies.names import LOCAL_TENANT

if TYPE_CHECKING:
    from mcp_server.cli.machine.operator import Operator

commands = typer.Typer(help="Machines and services, for people.", no_args_is_help=True)


def _complete(context: typer.Context, incomplete: str) -> list[str]:
    from mcp_server.cli.machine.completion import machine_names
    from sandbox_core.concurrency import clock

    names = clock.run(machine_names, find_home(), context.params.get("tenant") or LOCAL_TENANT)
    return [name for name in names if name.startswith(incomplete)]


MachineName = Annotated[str, typer.Argument(autocompletion=_complete)]
Clear = Annotated[bool, typer.Option("--none", help="Clear the list.")]
Patterns = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="As in .gitignore. Repeatable.")
]
User = Annotated[str, typer.Option(help="agent or root.")]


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
    image: Annotated[str | None, typer.Option(help="See `firecell image list`.")] = None,
    from_snapshot: Annotated[str | None, typer.Option(help="Start as this was saved.")] = None,
    vcpus: int | None = None,
    memory_mib: int | None = None,
    disk_gib: int | None = None,
    lifetime_s: Annotated[int | None, typer.Option(help="Default: by policy.")] = None,
    persistent: Annotated[
        bool, typer.Option("--persistent", help="Never expire, and outlive any crash.")
    ] = False,
    tenant: Tenant = LOCAL_TENANT,
    as_json: AsJson = False,
) -> None:
    """Create a machine, and print its name."""
    operator = _operator(tenant)
    from mcp_server.cli.machine.lifecycle import create_machine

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
    machine: MachineName,
    command: Annotated[list[str], typer.Argument(help="After --. Joined by spaces, for bash.")],
    user: User = "agent",
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Run a command, with any piped input, and exit with its code. A third Ctrl-C kills it."""
    operator = _operator(tenant)
    from mcp_server.cli.machine.running import run_command

    arguments = {"machine": machine, "command": " ".join(command), "user": user}
    raise typer.Exit(run_command(operator, arguments))


@commands.command()
def connect(
    machine: MachineName,
    command: Annotated[list[str] | None, typer.Argument(help="After --. Default: a shell.")] = None,
    user: User = "agent",
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Open a terminal in a machine."""
    operator = _operator(tenant)
    from mcp_server.cli.machine import running

    raise typer.Exit(running.connect(operator, machine, " ".join(command or ()), user))


@commands.command("ssh-config")
def ssh_config(tenant: Tenant = LOCAL_TENANT) -> None:
    """Print lines for the top of ~/.ssh/config, for `ssh MACHINE.firecell` and scp."""
    operator = _operator(tenant)
    from mcp_server.cli.machine import ssh

    ssh.print_config(operator)


@commands.command("ssh-proxy", hidden=True)
def ssh_proxy(host: str, user: User = "agent", tenant: Tenant = LOCAL_TENANT) -> None:
    operator = _operator(tenant)
    from mcp_server.cli.machine import ssh

    raise typer.Exit(ssh.proxy(operator, host, user))


@commands.command()
def cp(
    source: Annotated[
        str, typer.Argument(help="A path, or MACHINE:PATH. DIR/. is what is in DIR.")
    ],
    destination: Annotated[str, typer.Argument(help="Likewise. A directory gets it inside.")],
    include: Patterns = None,
    exclude: Patterns = None,
    changed_only: Annotated[
        bool, typer.Option("--changed-only", help="Only what changed since it was copied in.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="On a conflict, replace the destination's file.")
    ] = False,
    user: User = "agent",
    tenant: Tenant = LOCAL_TENANT,
    as_json: AsJson = False,
) -> None:
    """Copy a file or a directory in or out. Skips secrets. Exits with 1 if incomplete."""
    operator = _operator(tenant)
    from mcp_server.cli.machine.copying import Flags, copy

    flags = Flags(user, include or [], exclude or [], changed_only, overwrite, as_json)
    raise typer.Exit(0 if copy(operator, source, destination, flags) else 1)


@commands.command()
def fork(
    machine: MachineName,
    name: Annotated[str | None, typer.Argument(help="Several get -1, -2 and so on.")] = None,
    count: int = 1,
    tenant: Tenant = LOCAL_TENANT,
    as_json: AsJson = False,
) -> None:
    """Make live copies, and print their names."""
    operator = _operator(tenant)
    from mcp_server.cli.machine import saving

    saving.fork(operator, machine, name, count, as_json=as_json)


@commands.command()
def diff(
    machine: MachineName,
    path: Annotated[str | None, typer.Argument(help="Print a patch of this instead.")] = None,
    since: Annotated[str | None, typer.Option(help="A checkpoint. Default: its birth.")] = None,
    tenant: Tenant = LOCAL_TENANT,
    as_json: AsJson = False,
) -> None:
    """List the files that were added, modified or deleted."""
    operator = _operator(tenant)
    from mcp_server.cli.machine import saving

    saving.diff(operator, machine, path, since, as_json=as_json)


@commands.command()
def checkpoint(
    machine: MachineName,
    name: Annotated[str | None, typer.Argument(help="Without one, list them.")] = None,
    restore: Annotated[bool, typer.Option("--restore", help="Go back to it instead.")] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Remove it instead.")] = False,
    yes: Yes = False,
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Save a machine as it is now, with its memory and processes."""
    if (restore and remove) or (name is None and (restore or remove)):
        raise typer.BadParameter("give one of these, and a name", param_hint="--restore, --remove")
    operator = _operator(tenant)
    from mcp_server.cli.machine import saving

    if name is None:
        saving.list_checkpoints(operator, machine)
    elif restore:
        saving.restore(operator, machine, name, ask=not yes)
    else:
        (saving.remove_checkpoint if remove else saving.checkpoint)(operator, machine, name)


@commands.command()
def suspend(
    machine: MachineName,
    hibernate: Annotated[
        bool, typer.Option("--hibernate", help="To disk, so that it takes no memory.")
    ] = False,
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Stop a machine's processes where they are. Any use wakes it."""
    operator = _operator(tenant)
    from mcp_server.cli.machine import saving

    saving.suspend(operator, machine, hibernate=hibernate)


@commands.command()
def resume(machine: MachineName, tenant: Tenant = LOCAL_TENANT) -> None:
    """Wake a suspended machine."""
    operator = _operator(tenant)
    from mcp_server.cli.machine import saving

    saving.resume(operator, machine)


@commands.command()
def extend(
    machine: MachineName,
    lifetime: Annotated[str, typer.Argument(help="From now, as in 12h.")],
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Set when a machine expires."""
    lifetime_s, operator = parse_duration_s(lifetime, "LIFETIME"), _operator(tenant)
    from mcp_server.cli.machine.lifecycle import extend_machine

    extend_machine(operator, machine, lifetime_s)


@commands.command()
def egress(
    machine: MachineName,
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
    machine: MachineName,
    names: Annotated[list[str] | None, typer.Argument(help="Networks to be on.")] = None,
    clear: Clear = False,
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Replace the list of networks that a machine is on, or show it."""
    wanted, operator = _new_list(names, clear), _operator(tenant)
    from mcp_server.cli.machine.networking import set_or_show_networks

    set_or_show_networks(operator, machine, wanted)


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
    operator = _operator(tenant)
    from mcp_server.cli.machine import networking

    networking.expose(operator, machine, port, close=close)


@commands.command()
def remove(
    machine: MachineName,
    yes: Yes = False,
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Destroy a machine with its processes and files."""
    operator = _operator(tenant)
    from mcp_server.cli.machine.lifecycle import remove_machine

    remove_machine(operator, machine, ask=not yes)
