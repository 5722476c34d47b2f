"""The group of commands, and the arguments that they share."""

from contextlib import suppress
from typing import Annotated

import anyio
import typer

from mcp_server.cli.operator import as_operator
from mcp_server.cli.shared import command_group, find_home
from policies.names import LOCAL_TENANT
from sandbox_core.api.reports import GetOverview
from sandbox_core.concurrency import clock
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home
from sandbox_core.rpc import control
from sandbox_core.rpc.client import exchange

_TIMEOUT_S = 2


async def _machine_names(home: Home, tenant: str) -> list[str]:
    with anyio.move_on_after(_TIMEOUT_S), suppress(FirecellError, OSError):
        connect = control.connect_to_host if home.is_coordinator() else control.connect
        if (stream := await connect(home)) is not None:
            async with stream:
                # Unlike a listing, this leaves nothing in the audit log.
                shown = await exchange(stream, home, tenant, GetOverview(), caller=as_operator())
            return [each.machine for each in shown.machines]
    return []


def _complete(context: typer.Context, incomplete: str) -> list[str]:
    """Pressing Tab never starts a daemon, and never fails."""
    names = clock.run(_machine_names, find_home(), context.params.get("tenant") or LOCAL_TENANT)
    return [name for name in names if name.startswith(incomplete)]


commands = command_group()
MachineName = Annotated[str, typer.Argument(autocompletion=_complete)]
User = Annotated[str, typer.Option(help="agent, root or another account of the machine.")]
