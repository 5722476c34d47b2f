"""The built-in images beyond `base`, each of which is built when it is first wanted."""

from pathlib import Path

from sandbox_core.concurrency.progress import Progress
from sandbox_core.images import base, data, debian, full
from sandbox_core.images.cache import Cache, entry_name

RECIPES = {full.NAME: full.RECIPE, data.NAME: data.RECIPE}


def entry(name: str, mirror: str | None) -> str:
    return entry_name(name, repr(RECIPES[name]), debian.SUITE, mirror or "")


async def ensure(name: str, cache: Cache, mirror: str | None, progress: Progress) -> Path:
    """Return its disk."""

    async def build(directory: Path) -> None:
        await debian.build_disk(RECIPES[name], directory / base.DISK, mirror, progress)

    return await cache.ensure(entry(name, mirror), build, progress) / base.DISK
