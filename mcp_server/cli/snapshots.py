"""`firecell snapshot`."""

import json

from mcp_server.cli.operator import operator_for
from mcp_server.cli.shared import AsJson, Tenant, command_group
from mcp_server.cli.terminal import print_table
from sandbox_core.api.saving import DeleteSavedState, ListSnapshots, SaveSnapshot

commands = command_group()


@commands.command("list")
def list_snapshots(tenant: Tenant = "local", as_json: AsJson = False) -> None:
    """List snapshots."""
    snapshots = operator_for(tenant).call(ListSnapshots()).snapshots
    if as_json:
        print(json.dumps({"snapshots": [each.model_dump(mode="json") for each in snapshots]}))
        return
    rows = [
        {
            "name": each.name,
            "image": each.image,
            "vcpus": each.vcpus,
            "memory": f"{each.memory_mib} MiB",
            "stored": f"{each.size_bytes / 2**20:.0f} MiB",
            "created": f"{each.created_at:%Y-%m-%d %H:%M} UTC",
        }
        for each in snapshots
    ]
    print_table(rows, "There are no snapshots.")


@commands.command("save")
def save_snapshot(machine: str, name: str, tenant: Tenant = "local") -> None:
    """Save a machine as a starting point, for `machine new --from-snapshot`."""
    operator_for(tenant).call(SaveSnapshot.parse({"machine": machine, "name": name}))
    print(f"Saved {machine} as the snapshot {name}.")


@commands.command("remove")
def remove_snapshot(name: str, tenant: Tenant = "local") -> None:
    """Remove a snapshot. Machines that came from it are not affected."""
    operator_for(tenant).call(DeleteSavedState.parse({"name": name}))
    print(f"Removed the snapshot {name}.")
