"""`firecell usage`."""

import json
from typing import Annotated

import typer

from mcp_server.cli.operator import operator_for
from mcp_server.cli.shared import AnyTenant, AsJson, command_group
from mcp_server.cli.terminal import print_table
from policies.names import LOCAL_TENANT
from sandbox_core.api.reports import GetUsage, ListUsage

commands = command_group()


@commands.command()
def usage(
    tenant: AnyTenant = None,
    month: Annotated[str | None, typer.Option(help="As 2030-01, in UTC. Default: this.")] = None,
    as_json: AsJson = False,
) -> None:
    operator = operator_for(tenant or LOCAL_TENANT)
    if tenant is None:
        usages = operator.call(ListUsage.parse({"month": month})).tenants
    else:
        usages = [operator.call(GetUsage.parse({"month": month}))]
    if as_json:
        print(json.dumps({"tenants": [each.model_dump(exclude={"notes"}) for each in usages]}))
        return
    if usages:
        print(f"{usages[0].month} (UTC). `machines` is how many there are now.")
    rows = [
        {
            "tenant": each.tenant,
            "machines": each.now.machines,
            "machine-h": f"{each.machine_hours:.2f}",
            "vCPU-h": f"{each.vcpu_hours:.2f}",
            "GiB-h": f"{each.memory_gib_hours:.2f}",
            "created": each.machines_created,
            "commands": each.commands,
            "sent": f"{each.uploaded_bytes / 2**20:.1f} MiB",
        }
        for each in usages
    ]
    print_table(rows, "No tenant has used anything in that month.")
