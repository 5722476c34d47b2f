"""`firecell image list` and `remove`, and having a built-in image ready."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from mcp_server.cli.shared import AsJson, Tenant, Yes, check_name, command_group, find_home
from mcp_server.cli.tables import print_table
from mcp_server.cli.terminal import confirm_removal
from policies.names import LOCAL_TENANT
from sandbox_core.concurrency import clock
from sandbox_core.concurrency.progress import Progress
from sandbox_core.config import load_config
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home, cache_directory
from sandbox_core.images import base, custom, full
from sandbox_core.images.cache import Cache

commands = command_group()
ImageName = Annotated[str, typer.Argument(callback=check_name)]


@commands.command("list")
def list_images(tenant: Tenant = LOCAL_TENANT, as_json: AsJson = False) -> None:
    """List images."""
    home = find_home()
    cache, mirror = cache_directory(), load_config(home).debian_mirror
    disks = {image.NAME: cache / image.entry(mirror) / base.DISK for image in (base, full)}
    disks |= {name: custom.disk(home, tenant, name) for name in custom.names(home, tenant)}
    images = [_describe(name, disk) for name, disk in disks.items()]
    if as_json:
        print(json.dumps({"images": images}))
        return
    rows = [
        (each["name"], "-", "on first use")
        if each["size_bytes"] is None
        else (
            each["name"],
            f"{each['size_bytes'] / 2**20:.0f} MiB",
            f"{datetime.fromisoformat(each['created_at']):%Y-%m-%d %H:%M} UTC",
        )
        for each in images
    ]
    print_table(("name", "size", "created"), rows)


def _describe(name: str, disk: Path) -> dict[str, Any]:
    try:
        status = disk.stat()
    except FileNotFoundError:
        return {"name": name, "size_bytes": None, "created_at": None}
    created_at = datetime.fromtimestamp(int(status.st_mtime), UTC)
    return {"name": name, "size_bytes": status.st_size, "created_at": created_at.isoformat()}


@commands.command()
def remove(name: ImageName, yes: Yes = False, tenant: Tenant = LOCAL_TENANT) -> None:
    """Remove an image. Machines and snapshots that came from it are not affected."""
    refuse_built_in(name)
    disk = custom.find(find_home(), tenant, name)
    if not yes:
        confirm_removal(f"Remove the image {name}?")
    disk.unlink(missing_ok=True)
    print(f"Removed the image {name}.")


def refuse_built_in(name: str) -> None:
    if name in custom.BUILT_IN:
        raise FirecellError("invalid_argument", f"`{name}` is built in. Name another image.")


def prepare(home: Home, image: str | None, progress: Progress) -> None:
    """The daemon would do this too, but tells its caller to come back later."""
    if image == full.NAME:
        clock.run(full.ensure, Cache(cache_directory()), load_config(home).debian_mirror, progress)
