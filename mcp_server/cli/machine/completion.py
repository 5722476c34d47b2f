"""Names for the shell's completion. Pressing Tab never starts a daemon, and never fails."""

from contextlib import suppress

import anyio

from mcp_server.cli.identity import as_operator
from sandbox_core.api.reports import GetOverview
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home
from sandbox_core.rpc import control
from sandbox_core.rpc.client import exchange

_TIMEOUT_S = 2


async def machine_names(home: Home, tenant: str) -> list[str]:
    with anyio.move_on_after(_TIMEOUT_S), suppress(FirecellError, OSError):
        connect = control.connect_to_host if home.is_coordinator() else control.connect
        if (stream := await connect(home)) is not None:
            async with stream:
                # Unlike a listing, this leaves nothing in the audit log.
                shown = await exchange(stream, home, tenant, GetOverview(), caller=as_operator())
            return [each.machine for each in shown.machines]
    return []
