"""`firecell usage`."""

import json

from mcp_server.cli.machine.operator import Operator
from mcp_server.cli.tables import print_table
from policies.names import LOCAL_TENANT
from sandbox_core.api.reports import GetUsage, ListUsage
from sandbox_core.home import Home

_HEADINGS = ("tenant", "machines", "machine-h", "vCPU-h", "GiB-h", "created", "commands", "sent")


def print_usage(home: Home, tenant: str | None, month: str | None, *, as_json: bool) -> None:
    operator = Operator(home, tenant or LOCAL_TENANT)
    if tenant is None:
        usages = operator.call(ListUsage.parse({"month": month})).tenants
    else:
        usages = [operator.call(GetUsage.parse({"month": month}))]
    if as_json:
        print(json.dumps({"tenants": [each.model_dump(exclude={"notes"}) for each in usages]}))
    elif not usages:
        print("No tenant has used anything in that month.")
    else:
        print(f"{usages[0].month} (UTC). `machines` is how many there are now.")
        rows = [
            (
                each.tenant,
                str(each.now.machines),
                *(f"{h:.2f}" for h in (each.machine_hours, each.vcpu_hours, each.memory_gib_hours)),
                str(each.machines_created),
                str(each.commands),
                f"{each.uploaded_bytes / 2**20:.1f} MiB",
            )
            for each in usages
        ]
        print_table(_HEADINGS, rows)
