"""The default registries of npm and Yarn 1, as the base image's Node.js has them.

Its Corepack knows both. Nothing of the image is run, and no guest has written to it.
"""

import re
from typing import NamedTuple

from anyio import to_thread

from sandbox_core.images import base
from sandbox_core.images.cache import Cache
from sandbox_core.network.host_settings.managers import QUERY_TIMEOUT_S
from sandbox_core.system.programs import capture_program, find_program

COREPACK = "usr/share/nodejs/corepack/dist/lib/corepack.cjs"
MAX_COREPACK_BYTES = 16 * 1024 * 1024

_NPM = re.compile(r"DEFAULT_NPM_REGISTRY_URL = .(https://[\w.-]+)")
_YARN = re.compile(r'url: "(https://[\w.-]+)/yarn/-/yarn-')


class NodeDefaults(NamedTuple):
    npm: str
    yarn: str


async def node_defaults(cache: Cache, mirror: str | None) -> NodeDefaults | None:
    """None until the image is built."""
    if (sqfscat := await to_thread.run_sync(find_program, "sqfscat")) is None:
        return None
    command = [str(sqfscat), str(cache.path / base.entry(mirror) / base.DISK), COREPACK]
    text = await capture_program(
        command, environment={}, timeout_s=QUERY_TIMEOUT_S, max_bytes=MAX_COREPACK_BYTES
    )
    npm, yarn = (pattern.search(text or "") for pattern in (_NPM, _YARN))
    return NodeDefaults(npm[1], yarn[1]) if npm and yarn else None
