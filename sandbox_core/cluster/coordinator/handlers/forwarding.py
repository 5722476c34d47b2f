"""Calls about one machine, which its node carries out."""

from contextlib import suppress
from typing import Any

from sandbox_core.api import Request, Result, trees
from sandbox_core.api.machines import DestroyMachine, ExtendMachine
from sandbox_core.api.networks import ExposePort, SetEgress, SetNetworks
from sandbox_core.api.saving import DeleteSavedState
from sandbox_core.audit.auditor import Auditor
from sandbox_core.cluster.coordinator.call import CoordinatorCall, handlers
from sandbox_core.cluster.coordinator.directory import Placed
from sandbox_core.cluster.coordinator.remote_node import NotHereError, refresh_all
from sandbox_core.daemon.handlers.trees import end_copy as record_end_of_copy
from sandbox_core.errors import FirecellError, invalid_argument, not_ready
from sandbox_core.machines.host_network import open_ingress
from sandbox_core.machines.replacing import check_is_fork
from sandbox_core.network.ingress import IngressProxy

# These change an inventory in a way that the very next call can depend on.
_CHANGES = DestroyMachine | ExtendMachine | DeleteSavedState | ExposePort | SetNetworks


async def forward(call: CoordinatorCall, request: Request[Any]) -> Result:
    if (name := getattr(request, "machine", None)) is None:
        raise invalid_argument("A cluster does not take this request.")

    async def attempt(placed: Placed) -> Result:
        result: Result = await call.send(placed.node, request)
        if isinstance(request, _CHANGES):
            await placed.node.refresh()
            if placed.machine.permissions.service:
                await refresh_all(call.directory.nodes_of(call.tenant))
        return result

    return await call.on_machine(name, attempt)


@handlers.add
async def destroy_machine(call: CoordinatorCall, request: DestroyMachine) -> Result:
    """Only a node can swap two machines in one step, so the one to be destroyed joins its fork."""
    fork_name = request.replace_with

    async def join(fork: Placed) -> None:
        await call.on_machine(request.machine, lambda placed: _move_beside(call, placed, fork))

    if fork_name is not None:
        await call.on_machine(fork_name, join)
    return await forward(call, request)


async def _move_beside(call: CoordinatorCall, placed: Placed, fork: Placed) -> None:
    machine = placed.machine
    check_is_fork(machine.name, machine.id, fork.machine.name, fork.machine.ancestors)
    if placed.node is not fork.node:
        await call.progress(f"Moving {machine.name} to the host of {fork.machine.name}")
        try:
            await call.migrator.migrate(placed, fork.node)
        except NotHereError as error:
            raise not_ready(f"Nothing was destroyed. {error.why.message}") from None


@handlers.add
async def set_egress(call: CoordinatorCall, request: SetEgress) -> Result:
    return call.with_policy_notes(await forward(call, request))


@handlers.add
async def expose_port(call: CoordinatorCall, request: ExposePort, ingress: IngressProxy) -> Result:
    call.find(request.machine)
    if not request.close and (await call.policy()).ingress.allow:
        await open_ingress(ingress)
        call.directory.announce_change()
    return await forward(call, request)


@handlers.add
async def end_copy(call: CoordinatorCall, request: trees.EndCopy, auditor: Auditor) -> Result:
    """In its node's log, for its timeline, unless the machine or that node has gone meanwhile."""
    with suppress(FirecellError):
        return await call.send(call.find(request.machine).node, request)
    return await record_end_of_copy(call, request, auditor)
