"""`firecell snapshot`."""

import json

import anyio
from rich.console import Console
from rich.table import Table

from sandbox_core.api.saving import DeleteSavedState, ListSnapshots
from sandbox_core.daemon.client import SocketHost
from sandbox_core.home import Home


def list_snapshots(home: Home, tenant: str, *, as_json: bool) -> None:
    snapshots = anyio.run(SocketHost(home).call, tenant, ListSnapshots()).snapshots
    if as_json:
        print(json.dumps({"snapshots": [each.model_dump(mode="json") for each in snapshots]}))
        return
    if not snapshots:
        print("There are no snapshots.")
        return
    table = Table("name", "image", "vcpus", "memory", "stored", "created", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for each in snapshots:
        sizes = (str(each.vcpus), f"{each.memory_mib} MiB", f"{each.size_bytes / 2**20:.0f} MiB")
        table.add_row(each.name, each.image, *sizes, f"{each.created_at:%Y-%m-%d %H:%M} UTC")
    Console().print(table)


def remove_snapshot(home: Home, tenant: str, name: str) -> None:
    anyio.run(SocketHost(home).call, tenant, DeleteSavedState.parse({"name": name}))
    print(f"Removed the snapshot {name}.")
