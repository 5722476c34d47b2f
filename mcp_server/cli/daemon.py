"""`firecell daemon`."""

import json
from typing import Any

from policies.names import LOCAL_TENANT
from sandbox_core.api.daemon import GetStatus
from sandbox_core.concurrency import clock
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home
from sandbox_core.rpc import control
from sandbox_core.rpc.client import exchange


def start_daemon(home: Home) -> None:
    async def start() -> None:
        async with await control.connect_or_start(home) as stream:
            await exchange(stream, home, LOCAL_TENANT, GetStatus())

    clock.run(start)
    print_status(home, as_json=False)


def stop_daemon(home: Home) -> None:
    was_running = clock.run(control.stop, home)
    print("The daemon has stopped." if was_running else "The daemon was not running.")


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
