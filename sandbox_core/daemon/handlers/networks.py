"""Egress, networks and exposed ports."""

import re
from contextlib import suppress

import anyio

from policies.limits import Refusal
from policies.network.permissions import NetworkPermissions
from sandbox_core.api import networks as api
from sandbox_core.api.trees import MAX_BATCH_BYTES
from sandbox_core.daemon.call import Call, handlers
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.protocol import RefusedError
from sandbox_core.machines.guest_files import GuestFiles
from sandbox_core.machines.host_network import HostNetwork
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.state import State

_LOOK_S = 10
_SOCKET_TABLES = ("/proc/net/tcp", "/proc/net/tcp6")
# A row of those: the socket's own port, no peer, and the state LISTEN.
_LISTENER = rb":%04X 0{8,32}:0000 0A "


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
    machine = call.find(request.machine)
    network, notes = machine.network, []
    if request.close:
        await host.withdraw(network, request.port)
    elif (await call.policy()).ingress.allow:
        await host.expose(network, request.port)
        if await _nothing_listens(machine, request.port):
            notes.append(
                f"Nothing listens on port {request.port} yet, so the URL gives an error until a "
                "server does. Start one with exec, and end its command with `&`."
            )
    else:
        raise Refusal(
            "Exposing a port is refused by ingress.allow in the policy. Ask the operator to set it "
            "to true, or reach the server with exec."
        )
    return api.PortResult(
        machine=network.name, port=request.port, url=network.urls().get(request.port), notes=notes
    )


async def _nothing_listens(machine: Machine, port: int) -> bool:
    """False if that cannot be told soon. A trial connection could use up a simple server."""
    if machine.lifecycle.state is not State.RUNNING:
        return False
    files, listener = GuestFiles(machine.supervisor, "agent"), _LISTENER % port
    with anyio.move_on_after(_LOOK_S), suppress(FirecellError, RefusedError):
        tables = [(await files.read(path, 0, MAX_BATCH_BYTES)).data for path in _SOCKET_TABLES]
        return not any(re.search(listener, table) for table in tables)
    return False
