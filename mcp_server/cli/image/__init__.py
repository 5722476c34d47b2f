"""`firecell image` and its flags."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mcp_server.cli.shared import AsJson, Tenant, Yes, check_name, find_home
from policies.names import LOCAL_TENANT

if TYPE_CHECKING:
    from mcp_server.cli.image.making import Target

commands = typer.Typer(help="The root filesystems that machines start from.", no_args_is_help=True)

ImageName = Annotated[str, typer.Argument(callback=check_name)]
Replace = Annotated[bool, typer.Option("--replace", help="Replace an image of that name.")]
DiskGib = Annotated[int | None, typer.Option(help="Of the machine that does the work.")]


def _target(tenant: str, name: str, replace: bool) -> "Target":
    home = find_home()
    from mcp_server.cli.image.making import Target
    from mcp_server.cli.machine.operator import Operator

    return Target(Operator(home, tenant), name, replace)


@commands.command("list")
def list_images(tenant: Tenant = LOCAL_TENANT, as_json: AsJson = False) -> None:
    """List images."""
    home = find_home()
    from mcp_server.cli.image import keeping

    keeping.list_images(home, tenant, as_json=as_json)


@commands.command()
def build(
    name: ImageName,
    parent: Annotated[str, typer.Option("--from", help="The image to add to.")] = "base",
    package: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="To install with apt. Repeatable.")
    ] = None,
    script: Annotated[
        Path | None,
        typer.Option(help="Then run by bash, as root, in a machine.", exists=True, dir_okay=False),
    ] = None,
    egress: Annotated[
        list[str] | None,
        typer.Option(metavar="ENTRY", help="A host or preset that the script needs. Repeatable."),
    ] = None,
    disk_gib: DiskGib = None,
    replace: Replace = False,
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Make an image from another, with more packages and a set-up script."""
    if not package and script is None:
        raise typer.BadParameter("give at least one", param_hint="--package, --script")
    target = _target(tenant, name, replace)
    from mcp_server.cli.image import making

    making.build(target, parent, package or [], script, egress or [], disk_gib)


@commands.command("import")
def import_image(
    name: ImageName,
    source: Annotated[
        str, typer.Argument(help="As registry.example.com/app:1.2, or an archive's path.")
    ],
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Allow a registry without verified TLS.")
    ] = False,
    disk_gib: DiskGib = None,
    replace: Replace = False,
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Make an image from an OCI or Docker image. Needs no Docker."""
    target = _target(tenant, name, replace)
    from mcp_server.cli.image import making

    making.import_image(target, source, disk_gib, insecure=insecure)


@commands.command()
def remove(name: ImageName, yes: Yes = False, tenant: Tenant = LOCAL_TENANT) -> None:
    """Remove an image. Machines and snapshots that came from it are not affected."""
    home = find_home()
    from mcp_server.cli.image import keeping

    keeping.remove_image(home, tenant, name, ask=not yes)
