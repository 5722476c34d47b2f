"""The images that an operator has built or imported: one disk for each, in the home.

A machine links to its image's disk, so an image can be replaced or removed at any time. All that
is not async here blocks.
"""

from pathlib import Path

import anyio

from policies.names import is_name
from sandbox_core.errors import not_found, not_ready
from sandbox_core.guest.agent.protocol import IMAGE_SETTINGS
from sandbox_core.home import Home
from sandbox_core.images import base, extra, full
from sandbox_core.system.jailed import Jail, jailed

BUILT_IN = (base.NAME, *extra.RECIPES)
# An image of your own may take the place of any other.
RESERVED = (base.NAME, full.NAME)
_SUFFIX = ".img"
_READ_TIMEOUT_S = 30
_MAX_SUGGESTED_NAMES = 20


def disk(home: Home, tenant: str, name: str) -> Path:
    return home.images(tenant) / f"{name}{_SUFFIX}"


def names(home: Home, tenant: str) -> list[str]:
    stems = (path.stem for path in home.images(tenant).glob(f"*{_SUFFIX}"))
    return sorted(stem for stem in stems if is_name(stem) and stem not in RESERVED)


def is_built_in(home: Home, tenant: str, name: str) -> bool:
    return name in RESERVED or (name in BUILT_IN and not disk(home, tenant, name).exists())


def of_all_tenants(home: Home) -> dict[str, list[str]]:
    tenants = sorted(
        path.name for path in home.images("any").parent.glob("*") if is_name(path.name)
    )
    return {tenant: found for tenant in tenants if (found := names(home, tenant))}


def find(home: Home, tenant: str, name: str) -> Path:
    known = names(home, tenant)
    if name not in known:
        offered = ", ".join([*dict.fromkeys((*BUILT_IN, *known))][:_MAX_SUGGESTED_NAMES])
        raise not_found(
            f"There is no image `{name}`. Use one of: {offered}. The operator adds others with "
            "`firecell image`."
        )
    return disk(home, tenant, name)


async def runs_systemd(image: Path) -> bool:
    """As one does that was built on `full`. A guest may have written it, so a jail reads it."""
    script = f"sqfscat /image {IMAGE_SETTINGS} | grep -q '\"systemd\": *true'"
    with anyio.move_on_after(_READ_TIMEOUT_S):
        async with jailed(Jail(0, readable={"/image": image}), ("bash", "-c", script)) as program:
            return await program.wait() == 0
    raise not_ready(f"The image {image.stem} could not be read. Build or import it again.")
