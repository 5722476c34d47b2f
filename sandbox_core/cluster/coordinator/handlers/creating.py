"""New machines: their names and quota, which hold across the cluster, and their nodes."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import anyio

from policies.limits import Limits
from sandbox_core.api import machines as api
from sandbox_core.api.saving import Fork, Forks
from sandbox_core.cluster import messages
from sandbox_core.cluster.coordinator.call import Call, handlers
from sandbox_core.cluster.coordinator.claims import Claim
from sandbox_core.cluster.coordinator.directory import Placed, Snapshot
from sandbox_core.cluster.coordinator.handlers.reports import survey
from sandbox_core.cluster.coordinator.remote_node import NodeLostError, RemoteNode
from sandbox_core.cluster.coordinator.scheduler import or_elsewhere
from sandbox_core.daemon.handlers.machines import check_may_make_service, size_wanted, snapshot_size
from sandbox_core.engines.bundle import Manifest, Size
from sandbox_core.engines.catalog import CAPABILITIES
from sandbox_core.errors import FirecellError, HostFullError
from sandbox_core.images import custom
from sandbox_core.machines.naming import Wanted
from sandbox_core.machines.refusals import made_and_destroyed, reused_request_id
from sandbox_core.machines.registry import Retry
from sandbox_core.store import tables

_EARLIER_CALL_WAIT_S = 30
_EARLIER_CALL_POLL_S = 0.1


@handlers.add
async def create(call: Call, request: api.CreateMachine | api.CreateService) -> api.MachineInfo:
    if isinstance(request, api.CreateService):
        check_may_make_service(call.caller)
    call.caller.check_whole_tenant("create another")
    retry = Retry.of(request.request_id, request, call.caller)
    async with _made_before(call, retry) as earlier:
        if earlier:
            for listed in await survey(call, earlier):
                return api.MachineInfo.model_validate(dict(listed))
            raise made_and_destroyed()
        return call.with_policy_notes(await _create(call, request, retry))


async def _create(call: Call, request: api.CreateMachine, retry: Retry | None) -> api.MachineInfo:
    cluster, limits, snapshot = call.cluster, (await call.policy()).limits, None
    if request.from_snapshot is None:
        size = size_wanted(request, limits)
    else:
        snapshot = cluster.directory.snapshot(call.tenant, request.from_snapshot)
        size = snapshot_size(request, snapshot.row, limits)
    with _claiming(call, request, size, limits, retry) as claim_on:
        nodes = await cluster.placing.open_nodes()

        async def attempt(node: RemoteNode) -> api.MachineInfo:
            with or_elsewhere():
                await cluster.prepare_to_take(node, call.tenant)
                if snapshot is not None:
                    await cluster.shipping.copy(snapshot, node, call.progress)
            return await call.send_claimed(node, request, claim_on(node))

        if snapshot is None:
            nodes = _able_to_boot(call, nodes, request.image, limits)
            return await cluster.placing.on_some_node(nodes, size, 1, attempt)
        nodes = _able_to_restore(nodes, snapshot)
        return await cluster.placing.on_some_node(
            nodes, size, 1, attempt, partial(cluster.shipping.nodes_with, snapshot)
        )


def _able_to_boot(
    call: Call, nodes: list[RemoteNode], image: str | None, limits: Limits
) -> list[RemoteNode]:
    """If none is, any will do to say why not."""

    def has_image(node: RemoteNode) -> bool:
        return image in (None, *custom.BUILT_IN, *node.inventory.images.get(call.tenant, ()))

    def is_allowed(node: RemoteNode) -> bool:
        platform = node.inventory.platform
        return platform is not None and (
            limits.allow_emulated or CAPABILITIES[platform.backend].boundary == "kvm"
        )

    if not any(map(has_image, nodes)) and any(
        map(has_image, call.cluster.directory.nodes.values())
    ):
        raise FirecellError(
            "not_ready",
            f"No host that has the image `{image}` can take a machine. Try again later.",
        )
    for is_able in (has_image, is_allowed):
        nodes = list(filter(is_able, nodes)) or nodes
    return nodes


def _able_to_restore(nodes: list[RemoteNode], snapshot: Snapshot) -> list[RemoteNode]:
    sources = [node for node in snapshot.nodes if node.is_reachable]
    if not sources:
        raise NodeLostError(was_sent=False)
    manifest = Manifest.model_validate_json(snapshot.row.manifest)
    return [node for node in nodes if node in sources or node.can_take(manifest, sources[0])]


@handlers.add
async def fork(call: Call, request: Fork) -> Forks:
    retry = Retry.of(request.request_id, request, call.caller)
    async with _made_before(call, retry) as earlier:
        if earlier:
            return Forks(machines=[each.machine.name for each in earlier], parent=request.machine)
        return await call.on_machine(request.machine, lambda at: _fork(call, request, retry, at))


async def _fork(call: Call, request: Fork, retry: Retry | None, parent: Placed) -> Forks:
    cluster, (source, machine) = call.cluster, parent
    size, limits = machine.manifest.size, (await call.policy()).limits
    with _claiming(call, request, size, limits, retry) as claim_on:
        if not source.is_drained:
            try:
                with cluster.placing.counting(source, size, request.count):
                    return await call.send_claimed(source, request, claim_on(source))
            except HostFullError:
                pass
        nodes = await cluster.placing.open_nodes()

        async def attempt(node: RemoteNode) -> Forks:
            with cluster.shipping.ticket() as ticket:
                pack = messages.OfferForks(ticket=ticket, machine=machine.name)
                notes = (await call.send(source, pack)).notes
                with or_elsewhere():
                    await cluster.shipping.fetch(call.tenant, ticket, source, node)
                start = messages.StartForks(ticket=ticket)
                forks = await call.send_claimed(node, start, claim_on(node))
            return forks.model_copy(update={"notes": notes})

        nodes = [n for n in nodes if n is not source and n.can_take(machine.manifest, source)]
        return await cluster.placing.on_some_node(nodes, size, request.count, attempt)


@contextmanager
def _claiming(
    call: Call, request: api.CreateMachine | Fork, size: Size, limits: Limits, retry: Retry | None
) -> Iterator[Callable[[RemoteNode], Claim]]:
    """Hold names and room in the quotas. It never waits, so it cannot race."""
    cluster = call.cluster
    taken = cluster.directory.sizes(call.tenant)
    for claim in cluster.claims.of(call.tenant):
        taken |= claim.machines
    machines = dict.fromkeys(Wanted.of(request, call.caller).choose(taken, size, limits), size)
    with cluster.claims.before_placing(Claim(tenant=call.tenant, machines=machines)):
        yield lambda node: Claim(tenant=call.tenant, node=node.name, machines=machines, retry=retry)


@asynccontextmanager
async def _made_before(call: Call, retry: Retry | None) -> AsyncIterator[list[Placed]]:
    """The machines that this request has made already. Its repeats wait for the block."""
    if retry is None:
        yield []
        return
    cluster = call.cluster
    async with cluster.retries.hold((call.tenant, retry.request_id)):
        await _wait_for_earlier_call(call, retry)
        row = await cluster.store.run(tables.find_request, call.tenant, retry.request_id)
        if row is not None and row.digest != retry.digest:
            raise reused_request_id()
        ids = row.machine_ids.split() if row else []
        by_id = (
            {each.machine.id: each for each in cluster.directory.machines(call.tenant)}
            if ids
            else {}
        )
        if ids and by_id.keys().isdisjoint(ids):
            raise made_and_destroyed()
        yield [by_id[each] for each in ids if each in by_id]


async def _wait_for_earlier_call(call: Call, retry: Retry) -> None:
    """One that was cut short. Only its node knows what came of it."""
    cluster, deadline = call.cluster, anyio.current_time() + _EARLIER_CALL_WAIT_S
    for claim in cluster.claims.of(call.tenant):
        is_earlier = claim.retry is not None and claim.retry.request_id == retry.request_id
        while is_earlier and claim in cluster.claims.on(claim.node):
            node = cluster.directory.nodes.get(claim.node)
            if node is None or not node.is_reachable or anyio.current_time() > deadline:
                raise NodeLostError(was_sent=True)
            await cluster.refresh(node)
            await anyio.sleep(_EARLIER_CALL_POLL_S)
