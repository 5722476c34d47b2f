"""`firecell snapshot`."""

import json

from mcp_server.cli.machine.operator import Operator
from mcp_server.cli.tables import print_table
from sandbox_core.api.saving import DeleteSavedState, ListSnapshots, SaveSnapshot
from sandbox_core.home import Home


def list_snapshots(home: Home, tenant: str, *, as_json: bool) -> None:
    snapshots = Operator(home, tenant).call(ListSnapshots()).snapshots
    if as_json:
        print(json.dumps({"snapshots": [each.model_dump(mode="json") for each in snapshots]}))
        return
    if not snapshots:
        print("There are no snapshots.")
        return
    rows = []
    for each in snapshots:
        sizes = (str(each.vcpus), f"{each.memory_mib} MiB", f"{each.size_bytes / 2**20:.0f} MiB")
        rows.append((each.name, each.image, *sizes, f"{each.created_at:%Y-%m-%d %H:%M} UTC"))
    print_table(("name", "image", "vcpus", "memory", "stored", "created"), rows)


def save_snapshot(home: Home, tenant: str, machine: str, name: str) -> None:
    Operator(home, tenant).call(SaveSnapshot.parse({"machine": machine, "name": name}))
    print(f"Saved {machine} as the snapshot {name}.")


def remove_snapshot(home: Home, tenant: str, name: str) -> None:
    Operator(home, tenant).call(DeleteSavedState.parse({"name": name}))
    print(f"Removed the snapshot {name}.")
