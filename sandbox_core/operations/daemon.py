"""What the operator and the fronts ask of the daemon itself."""

import shutil

import anyio
from anyio import to_thread

from sandbox_core.api import Result
from sandbox_core.api import daemon as api
from sandbox_core.api.trees import Identity
from sandbox_core.machines.meter import this_month
from sandbox_core.operations.base import Call, Daemon, operation
from sandbox_core.operations.reports import usage_of
from sandbox_core.store import tables


@operation
async def get_status(call: Call, request: api.GetStatus) -> api.DaemonStatus:
    return status_of(call.daemon)


def status_of(daemon: Daemon) -> api.DaemonStatus:
    services = daemon.services
    return api.DaemonStatus(
        machines=len(daemon.registry.entries()),
        pooled=len(daemon.supply.pool),
        readiness=daemon.supply.readiness.step,
        awake_memory_mib=services.capacity.awake_mib(),
        max_awake_memory_mib=services.capacity.max_awake_mib,
        audit_is_failing=services.auditor.is_failing,
    )


@operation
async def identify_machine(call: Call, request: api.IdentifyMachine) -> Identity:
    return Identity(machine_id=call.look_at(request.machine).machine.row.id)


@operation
async def remove_tenant(call: Call, request: api.RemoveTenant) -> Result:
    call.caller.check_operator()
    daemon, tenant = call.daemon, call.tenant
    async with daemon.under_way.barring(tenant):
        with anyio.CancelScope(shield=True):
            for entry in daemon.registry.entries(tenant):
                await daemon.registry.destroy(entry, "its tenant was removed")
            for row in daemon.saved_states.of(tenant, None):
                await daemon.saved_states.remove(row)
            daemon.supply.pool.forget(tenant)
            await daemon.supply.templates.forget(tenant)
            await to_thread.run_sync(shutil.rmtree, daemon.services.home.images(tenant), True)
            await daemon.node.arrivals.forget(tenant)
            await daemon.node.terms.forget(tenant)
            await daemon.network.proxy.forget(tenant)
            usage = usage_of(daemon, tenant, this_month(), None)
            last_usage = usage.model_dump(exclude={"notes", "now", "limits", "tenant"})
            fields = {"tenant": tenant, "who": call.caller.who, "usage": last_usage}
            daemon.services.auditor.record("tenant_removed", fields)
            daemon.services.meter.forget(tenant)
            daemon.policies.forget(tenant)
            await daemon.services.store.run(tables.remove_tenant, tenant)
    return Result()
