"""`firecell image list` and `remove`, and having a built-in image ready."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from mcp_server.cli.shared import AsJson, Tenant, Yes, check_name, command_group, find_home
from mcp_server.cli.terminal import confirm_removal, print_table
from policies.names import LOCAL_TENANT
from sandbox_core.concurrency import clock
from sandbox_core.concurrency.progress import Progress
from sandbox_core.config import load_config
from sandbox_core.errors import FirecellError, invalid_argument
from sandbox_core.home import Home, cache_directory
from sandbox_core.images import base, custom, extra
from sandbox_core.images.cache import Cache

commands = command_group()
ImageName = Annotated[str, typer.Argument(callback=check_name)]


@commands.command("list")
def list_images(tenant: Tenant = LOCAL_TENANT, as_json: AsJson = False) -> None:
    """List images."""
    home = find_home()
    cache, mirror = cache_directory(), load_config(home).debian_mirror
    disks = {base.NAME: cache / base.entry(mirror) / base.DISK}
    disks |= {name: cache / extra.entry(name, mirror) / base.DISK for name in extra.RECIPES}
    disks |= {name: custom.disk(home, tenant, name) for name in custom.names(home, tenant)}
    images: list[dict[str, Any]] = []
    rows = []
    for name, disk in disks.items():
        try:
            status = disk.stat()
        except FileNotFoundError:
            images.append({"name": name, "size_bytes": None, "created_at": None})
            rows.append({"name": name, "size": "-", "created": "on first use"})
            continue
        size_bytes, made = status.st_size, datetime.fromtimestamp(int(status.st_mtime), UTC)
        images.append({"name": name, "size_bytes": size_bytes, "created_at": made.isoformat()})
        size = f"{size_bytes / 2**20:.0f} MiB"
        rows.append({"name": name, "size": size, "created": f"{made:%Y-%m-%d %H:%M} UTC"})
    if as_json:
        print(json.dumps({"images": images}))
    else:
        print_table(rows)


@commands.command()
def remove(name: ImageName, yes: Yes = False, tenant: Tenant = LOCAL_TENANT) -> None:
    """Remove an image. Machines and snapshots that came from it are not affected."""
    if custom.is_built_in(find_home(), tenant, name):
        raise _built_in(name)
    disk = custom.find(find_home(), tenant, name)
    confirm_removal(f"Remove the image {name}?", yes)
    disk.unlink(missing_ok=True)
    recipe_file(disk).unlink(missing_ok=True)
    print(f"Removed the image {name}.")


def recipe_file(disk: Path) -> Path:
    """What an agent's image was made from."""
    return disk.with_suffix(".json")


def refuse_reserved(name: str) -> None:
    if name in custom.RESERVED:
        raise _built_in(name)


def _built_in(name: str) -> FirecellError:
    return invalid_argument(f"`{name}` is built in. Name another image.")


def prepare(home: Home, tenant: str, image: str | None, progress: Progress) -> None:
    """The daemon would do this too, but tells its caller to come back later."""
    if image in extra.RECIPES and custom.is_built_in(home, tenant, image):
        cache, mirror = Cache(cache_directory()), load_config(home).debian_mirror
        clock.run(extra.ensure, image, cache, mirror, progress)
