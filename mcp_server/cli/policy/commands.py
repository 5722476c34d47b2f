"""The commands and their flags."""

from pathlib import Path
from typing import Annotated

import typer

from mcp_server.cli.policy.allowing import allow_entries
from mcp_server.cli.policy.checking import check_file
from mcp_server.cli.policy.one_host import explain_host
from mcp_server.cli.policy.overview import explain_policy
from mcp_server.cli.shared import AsJson, Tenant, command_group, find_home
from policies.names import LOCAL_TENANT

commands = command_group()


@commands.command()
def check(file: Path, tenant: Tenant = LOCAL_TENANT, as_json: AsJson = False) -> None:
    """Validate a policy file. Exits with 1 if it is bad."""
    raise typer.Exit(0 if check_file(find_home(), file, tenant, as_json=as_json) else 1)


@commands.command()
def explain(
    host: Annotated[str | None, typer.Argument(help="A host, host:port or URL.")] = None,
    method: Annotated[str | None, typer.Option(help="Of a request to that host or URL.")] = None,
    tenant: Tenant = LOCAL_TENANT,
    as_json: AsJson = False,
) -> None:
    """Show the policy, or what it decides for one host. Exits with 1 if that is refused."""
    if host is None and method is not None:
        raise typer.BadParameter("give a host or a URL too", param_hint="--method")
    home = find_home()
    if host is None:
        explain_policy(home, tenant, as_json=as_json)
        return
    raise typer.Exit(0 if explain_host(home, tenant, host, method, as_json=as_json) else 1)


@commands.command()
def allow(
    entries: Annotated[
        list[str], typer.Argument(help="Such as @pip, example.com, *.example.com or host:port.")
    ],
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Add to the policy's egress.allow. Asks first, and only on a terminal."""
    allow_entries(find_home(), tenant, entries)
