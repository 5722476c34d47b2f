"""Egress, networks and exposed ports."""

from policies.limits import Refusal
from policies.network.reach import Reach
from sandbox_core.api import networks as api
from sandbox_core.operations.base import Call, operation


@operation
async def set_egress(call: Call, request: api.SetEgress) -> api.EgressResult:
    link, network = call.find(request.machine).link, call.daemon.network
    # Cutting everything needs no policy, so it works whatever state that is in.
    policy = await call.policy() if request.allow else None

    def changed(reach: Reach) -> Reach:
        if policy is None:
            return reach.model_copy(update={"allow": ()})
        return reach.with_egress(request.allow, policy, call.tenant, call.approved)

    await network.change(link, changed)
    notes = await network.proxy.settings.prepare(request.allow)
    notes += call.policy_notes()
    return api.EgressResult(machine=link.name, egress=link.egress(), notes=notes)


@operation
async def set_networks(call: Call, request: api.SetNetworks) -> api.NetworksResult:
    link, policy = call.find(request.machine).link, await call.policy()
    await call.daemon.network.change(
        link, lambda reach: reach.with_networks(request.networks, policy)
    )
    return api.NetworksResult(machine=link.name, networks=link.networks(), peers=list(link.peers()))


@operation
async def expose_port(call: Call, request: api.ExposePort) -> api.PortResult:
    link, network = call.find(request.machine).link, call.daemon.network
    if request.close:
        await network.withdraw(link, request.port)
    elif (await call.policy()).ingress.allow:
        await network.expose(link, request.port)
    else:
        raise Refusal(
            "Exposing a port is refused by ingress.allow in the policy. Ask the operator to set it "
            "to true, or reach the server with exec."
        )
    return api.PortResult(
        machine=link.name, port=request.port, url=network.urls(link).get(request.port)
    )
