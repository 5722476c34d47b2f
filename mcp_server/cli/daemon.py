"""`firecell daemon`."""

import json
from typing import Any

import typer

from mcp_server.cli.shared import AsJson, command_group, find_home
from policies.names import LOCAL_TENANT
from sandbox_core.api.daemon import GetStatus
from sandbox_core.concurrency import clock
from sandbox_core.daemon.warden import count_guests
from sandbox_core.errors import FirecellError, not_ready
from sandbox_core.home import Home
from sandbox_core.rpc import control
from sandbox_core.rpc.client import exchange

commands = command_group()


@commands.command()
def start() -> None:
    """Start the daemon. The first client does this by itself."""
    home = find_home()

    async def ask() -> None:
        async with await control.connect_or_start(home) as stream:
            await exchange(stream, home, LOCAL_TENANT, GetStatus())

    clock.run(ask)
    print_status(home, as_json=False)


@commands.command()
def stop() -> None:
    """Hibernate every machine and stop the daemon. Each machine wakes when it is next used."""
    home = find_home()
    was_running = clock.run(control.stop, home)
    print("The daemon has stopped." if was_running else "The daemon was not running.")
    if was_running and (count := count_guests(home)):
        raise not_ready(
            f"{count} of its machines could not be hibernated, and would not survive a reboot. "
            f"The cause is in {home.log}. If the disk lacks room, make some, then run `firecell "
            "daemon start` and stop it again."
        )


@commands.command()
def status(as_json: AsJson = False) -> None:
    """Say whether the daemon runs. Exits with 3 if it does not."""
    raise typer.Exit(0 if print_status(find_home(), as_json=as_json) else 3)


def print_status(home: Home, *, as_json: bool) -> bool:
    daemon = control.find_daemon(home)
    status = {"running": daemon is not None, "pid": daemon and daemon.pid, "home": str(home.path)}
    if daemon is not None:
        daemon.close()
        status |= clock.run(_details, home)
    if as_json:
        print(json.dumps(status))
    elif daemon is None:
        print("The daemon is not running.")
    else:
        print("\n".join(f"{name}: {value}" for name, value in status.items()))
    return daemon is not None


async def _details(home: Home) -> dict[str, Any]:
    """Asking must never start a daemon."""
    stream = await control.connect(home)
    if stream is None:
        return {"readiness": "Starting or stopping"}
    async with stream:
        try:
            details = await exchange(stream, home, LOCAL_TENANT, GetStatus())
        except FirecellError as error:
            return {"readiness": error.message}
    return details.model_dump(exclude={"notes"})
