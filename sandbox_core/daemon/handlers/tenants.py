"""Removing a tenant."""

import shutil
from typing import Protocol

import anyio
from anyio import to_thread

from sandbox_core.api import Result
from sandbox_core.api.daemon import RemoveTenant
from sandbox_core.audit.auditor import Auditor
from sandbox_core.daemon.call import Call, handlers
from sandbox_core.daemon.handlers.reports import HostReports
from sandbox_core.home import Home
from sandbox_core.store import Store, tables
from sandbox_core.tenants.calls import TenantCalls
from sandbox_core.tenants.meter import Meter, this_month
from sandbox_core.tenants.policies import Policies


class Holder(Protocol):
    async def forget(self, tenant: str) -> None: ...


class TenantHoldings(list[Holder]):
    """Each part that holds something of a tenant's, in the order in which they let go of it."""


@handlers.add
async def remove_tenant(
    call: Call,
    request: RemoveTenant,
    tenant_calls: TenantCalls,
    holdings: TenantHoldings,
    reports: HostReports,
    auditor: Auditor,
    meter: Meter,
    policies: Policies,
    store: Store,
    home: Home,
) -> Result:
    call.caller.check_operator()
    tenant = call.tenant
    async with tenant_calls.barring(tenant):
        with anyio.CancelScope(shield=True):
            for holder in holdings:
                await holder.forget(tenant)
            for directory in (home.logins(tenant), home.runs(tenant), home.images(tenant)):
                await to_thread.run_sync(shutil.rmtree, directory, True)
            usage = reports.usage(tenant, this_month(), None)
            last_usage = usage.model_dump(exclude={"notes", "now", "limits", "tenant"})
            fields = {"tenant": tenant, "who": call.caller.who, "usage": last_usage}
            auditor.record("tenant_removed", fields)
            meter.forget(tenant)
            policies.forget(tenant)
            await store.run(tables.remove_tenant, tenant)
    return Result()
