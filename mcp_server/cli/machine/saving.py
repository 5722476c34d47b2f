"""`firecell machine fork`, `diff`, `checkpoint`, `suspend`, `pause` and `resume`."""

import json
from typing import Annotated

import typer

from mcp_server.cli.machine.group import MachineName, commands
from mcp_server.cli.operator import operator_for, tell_notes
from mcp_server.cli.shared import AsJson, Tenant, Yes
from mcp_server.cli.terminal import confirm_removal, print_list, tell_progress
from policies.names import LOCAL_TENANT
from sandbox_core.api import saving


@commands.command()
def fork(
    machine: MachineName,
    name: Annotated[str | None, typer.Argument(help="Several get -1, -2 and so on.")] = None,
    count: int = 1,
    tenant: Tenant = LOCAL_TENANT,
    as_json: AsJson = False,
) -> None:
    """Make live copies, and print their names."""
    request = saving.Fork.parse({"machine": machine, "name": name, "count": count})
    result = operator_for(tenant).call(request, tell_progress)
    tell_notes(result)
    print(json.dumps(result.model_dump(mode="json")) if as_json else "\n".join(result.machines))


@commands.command()
def diff(
    machine: MachineName,
    path: Annotated[str | None, typer.Argument(help="Print a patch of this instead.")] = None,
    since: Annotated[
        str | None, typer.Option(help="`copy_in`, or a checkpoint. Default: its birth.")
    ] = None,
    tenant: Tenant = LOCAL_TENANT,
    as_json: AsJson = False,
) -> None:
    """List the files that were added, modified or deleted."""
    request = saving.DiffMachine.parse({"machine": machine, "path": path, "since": since})
    result = operator_for(tenant).call(request, tell_progress)
    files = result.files
    if as_json:
        print(json.dumps(result.model_dump(mode="json")))
    elif result.patch:
        print(result.patch.removesuffix("\n"))
    else:
        kinds = {"A": files.added, "M": files.modified, "D": files.deleted}
        lines = [f"{letter} {path}" for letter, paths in kinds.items() for path in paths]
        print_list(lines, "No file has changed.")
    tell_notes(result)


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
    operator = operator_for(tenant)
    arguments = {"machine": machine, "name": name}
    if name is None:
        print_list(operator.find(machine).checkpoints, f"{machine} has no checkpoints.")
    elif restore:
        request = saving.RestoreCheckpoint.parse(arguments)
        confirm_removal(f"Lose all that {machine} has done since {name}?", yes)
        tell_notes(operator.call(request))
        print(f"Restored {machine} to {name}.")
    elif remove:
        operator.call(saving.DeleteSavedState.parse(arguments))
        print(f"Removed the checkpoint {name}.")
    else:
        tell_notes(operator.call(saving.Checkpoint.parse(arguments)))
        print(f"Saved {machine} as {name}.")


@commands.command()
def suspend(
    machine: MachineName,
    hibernate: Annotated[
        bool, typer.Option("--hibernate", help="To disk, so that it takes no memory.")
    ] = False,
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Stop a machine's processes where they are. Any use wakes it."""
    request = saving.SuspendMachine.parse({"machine": machine, "hibernate": hibernate})
    _show(operator_for(tenant).call(request))


@commands.command()
def pause(machine: MachineName, tenant: Tenant = LOCAL_TENANT) -> None:
    """Stop a machine's processes until you resume it, whatever its agent does."""
    _show(operator_for(tenant).call(saving.PauseMachine.parse({"machine": machine})))


@commands.command()
def resume(machine: MachineName, tenant: Tenant = LOCAL_TENANT) -> None:
    """Wake a paused or suspended machine."""
    _show(operator_for(tenant).call(saving.ResumeMachine.parse({"machine": machine})))


def _show(result: saving.Suspended) -> None:
    tell_notes(result)
    print(f"{result.machine} is {result.state}.")
