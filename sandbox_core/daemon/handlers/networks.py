"""Egress, networks and exposed ports."""

from policies.limits import Refusal
from policies.network.permissions import NetworkPermissions
from sandbox_core.api import networks as api
from sandbox_core.daemon.call import Call, handlers
from sandbox_core.machines.host_network import HostNetwork


@handlers.add
async def set_egress(call: Call, request: api.SetEgress, host: HostNetwork) -> api.EgressResult:
    network = call.find(request.machine).network
    # Cutting everything needs no policy, so it works whatever state that is in.
    policy = await call.policy() if request.allow else None

    def changed(permissions: NetworkPermissions) -> NetworkPermissions:
        if policy is None:
            return permissions.model_copy(update={"allow": ()})
        return permissions.with_egress(request.allow, policy, call.tenant, call.approved)

    await host.change(network, changed)
    notes = await host.proxy.settings.prepare(request.allow)
    notes += call.policy_notes()
    return api.EgressResult(machine=network.name, egress=network.egress(), notes=notes)


@handlers.add
async def set_networks(
    call: Call, request: api.SetNetworks, host: HostNetwork
) -> api.NetworksResult:
    network, policy = call.find(request.machine).network, await call.policy()
    await host.change(
        network, lambda permissions: permissions.with_networks(request.networks, policy)
    )
    return api.NetworksResult(
        machine=network.name, networks=network.networks(), peers=list(network.peers())
    )


@handlers.add
async def expose_port(call: Call, request: api.ExposePort, host: HostNetwork) -> api.PortResult:
    network = call.find(request.machine).network
    if request.close:
        await host.withdraw(network, request.port)
    elif (await call.policy()).ingress.allow:
        await host.expose(network, request.port)
    else:
        raise Refusal(
            "Exposing a port is refused by ingress.allow in the policy. Ask the operator to set it "
            "to true, or reach the server with exec."
        )
    return api.PortResult(
        machine=network.name, port=request.port, url=network.urls().get(request.port)
    )
