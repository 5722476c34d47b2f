"""`firecell image build`, `import` and `agent`."""

import re
from pathlib import Path
from typing import Annotated

import typer
from anyio import to_thread

from mcp_server.cli.image import agents, keeping, scripts
from mcp_server.cli.image.keeping import ImageName, commands
from mcp_server.cli.image.workshop import NewImage, open_workshop, workshop_request
from mcp_server.cli.operator import operator_for
from mcp_server.cli.shared import Tenant
from mcp_server.cli.terminal import tell, tell_progress
from policies.names import LOCAL_TENANT
from sandbox_core.errors import (
    invalid_argument,
)
from sandbox_core.images import oci
from sandbox_core.system import packages

Replace = Annotated[bool, typer.Option("--replace", help="Replace an image of that name.")]
DiskGib = Annotated[int | None, typer.Option(help="Of the machine that does the work.")]

_PACKAGE = re.compile(r"[a-z0-9][a-zA-Z0-9+.:~=/-]*")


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
    target = NewImage(operator_for(tenant), name, replace)
    names = [word for each in package or () for word in each.replace(",", " ").split()]
    for word in names:
        if not _PACKAGE.fullmatch(word):
            raise invalid_argument(f"{word!r} is no package's name. Write one such as `make`.")
    egress = [*(egress or ()), "@apt"] if names else egress
    request = workshop_request({"image": parent, "egress": egress, "disk_gib": disk_gib})
    target.check()
    keeping.prepare(target.operator.home, tenant, parent, tell_progress)

    async def make(draft: Path) -> None:
        async with open_workshop(target.operator, request) as machine:
            if names:
                await machine.run("apt", scripts.INSTALL, {"PACKAGES": " ".join(names)})
            if script is not None:
                await machine.receive(script, scripts.SETUP_SCRIPT)
                await machine.run("The script", scripts.RUN_SETUP_SCRIPT, {})
            await machine.pack("/", draft)

    target.make(make)
    print(f"Made the image {name}.")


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
    target = NewImage(operator_for(tenant), name, replace)
    request = workshop_request({"disk_gib": disk_gib})
    target.check()
    packages.install(packages.unmet([packages.SKOPEO]), tell, target.operator.home.setup_log)

    async def make(draft: Path) -> None:
        layout = draft.with_name("layout")
        await to_thread.run_sync(layout.mkdir)
        await oci.fetch(source, layout, tell_progress, insecure=insecure)
        files = await to_thread.run_sync(lambda: [p for p in layout.rglob("*") if p.is_file()])
        async with open_workshop(target.operator, request) as machine:
            tell("Unpacking the layers, in a machine")
            for file in files:
                await machine.receive(file, f"{scripts.LAYOUT}/{file.relative_to(layout)}")
            await machine.run("Unpacking", scripts.UNPACK, {"TAG": oci.TAG})
            await machine.pack(scripts.UNPACKED, draft, machine.info.disk_gib)

    target.make(make)
    print(f"Made the image {name}.")


@commands.command()
def agent(
    name: Annotated[str, typer.Argument(metavar="AGENT", help="claude, codex or gemini.")],
    parent: Annotated[str, typer.Option("--from", help="The image to add to.")] = "base",
    version: Annotated[
        str, typer.Option(help="A version to stay on, or one of npm's tags.")
    ] = agents.LATEST,
    tenant: Tenant = LOCAL_TENANT,
) -> None:
    """Update or pin the agent that `firecell run` starts."""
    image = agents.AgentImage(operator_for(tenant), name, parent)
    image.install(version)
    print(f"Made the image {image.name}.")
