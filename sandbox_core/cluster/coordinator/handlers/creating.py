"""New machines: their names and quota, which hold across the cluster, and their nodes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from policies.limits import Limits
from sandbox_core.api import machines as api
from sandbox_core.api.runs import CreateRun
from sandbox_core.api.saving import Fork, Forks
from sandbox_core.cluster import messages
from sandbox_core.cluster.coordinator.call import CoordinatorCall, handlers
from sandbox_core.cluster.coordinator.claims import Claim
from sandbox_core.cluster.coordinator.directory import Placed, Snapshot
from sandbox_core.cluster.coordinator.handlers.reports import describe
from sandbox_core.cluster.coordinator.remote_node import RemoteNode, or_elsewhere
from sandbox_core.cluster.coordinator.scheduler import Scheduler
from sandbox_core.daemon.handlers.machines import check_may_create, size_wanted, snapshot_size
from sandbox_core.engines.bundle import Manifest, Size
from sandbox_core.errors import HostFullError, invalid_argument, not_ready
from sandbox_core.images import custom, full
from sandbox_core.machines.naming import Wanted
from sandbox_core.machines.refusals import made_and_destroyed
from sandbox_core.machines.registry import Retry


@handlers.add
async def create_run(call: CoordinatorCall, request: CreateRun) -> api.MachineInfo:
    """Its login and its forwarded ports are on one host, and a cluster may move it to another."""
    call.caller.check_operator()
    raise invalid_argument("A cluster does not take runs. Use `firecell run` on a single host.")


@handlers.add
async def create(
    call: CoordinatorCall, request: api.CreateMachine | api.CreateService, scheduler: Scheduler
) -> api.MachineInfo:
    check_may_create(request, call.caller)
    retry = Retry.of(request.request_id, request, call.caller)
    async with call.claims.made_before(call.tenant, retry) as earlier:
        if earlier:
            for listed in await describe(call, earlier):
                return api.MachineInfo.model_validate(dict(listed))
            raise made_and_destroyed()
        limits, snapshot = await call.limits(), None
        if request.from_snapshot is None:
            size = size_wanted(request, limits)
        else:
            snapshot = call.directory.snapshot(call.tenant, request.from_snapshot)
            size = snapshot_size(request, snapshot.row, limits)
        with _claiming(call, request, size, limits, retry) as claim_on:

            async def attempt(node: RemoteNode) -> api.MachineInfo:
                with or_elsewhere():
                    await call.syncer.prepare_to_take(node, call.tenant)
                    if snapshot is not None:
                        await call.migrator.copy(snapshot, node, call.progress)
                made = await call.send_claimed(node, request, claim_on(node))
                return call.with_policy_notes(made)

            nodes = await scheduler.open_nodes()
            if snapshot is None:
                nodes = _able_to_boot(call, nodes, request, limits)
                return await scheduler.on_some_node(nodes, size, 1, attempt)
            nodes = _able_to_restore(nodes, snapshot)
            near = partial(call.migrator.nodes_with, snapshot)
            return await scheduler.on_some_node(nodes, size, 1, attempt, near)


def _able_to_boot(
    call: CoordinatorCall,
    nodes: list[RemoteNode],
    request: api.CreateMachine | api.CreateService,
    limits: Limits,
) -> list[RemoteNode]:
    """If none is, any will do to say why not."""
    image = request.image

    def has_image(node: RemoteNode) -> bool:
        return image in (None, *custom.BUILT_IN, *node.inventory.images.get(call.tenant, ()))

    def is_allowed(node: RemoteNode) -> bool:
        platform = node.inventory.platform
        return platform is not None and platform.can_boot(
            limits, persistent=request.persistent, runs_systemd=image == full.NAME
        )

    if not any(map(has_image, nodes)) and any(map(has_image, call.directory.nodes.values())):
        raise not_ready(
            f"No host that has the image `{image}` can take a machine. Try again later."
        )
    for is_able in (has_image, is_allowed):
        nodes = list(filter(is_able, nodes)) or nodes
    return nodes


def _able_to_restore(nodes: list[RemoteNode], snapshot: Snapshot) -> list[RemoteNode]:
    sources = snapshot.sources()
    manifest = Manifest.model_validate_json(snapshot.row.manifest)
    return [node for node in nodes if node in sources or node.can_take(manifest, sources[0])]


@handlers.add
async def fork(call: CoordinatorCall, request: Fork, scheduler: Scheduler) -> Forks:
    retry = Retry.of(request.request_id, request, call.caller)

    async def fork_from(parent: Placed) -> Forks:
        source, machine = parent
        size, limits = machine.manifest.size, await call.limits()
        with _claiming(call, request, size, limits, retry) as claim_on:
            if not source.is_drained:
                with suppress(HostFullError), source.counting([size] * request.count):
                    return await call.send_claimed(source, request, claim_on(source))

            async def attempt(node: RemoteNode) -> Forks:
                with call.migrator.ticket() as ticket:
                    offer = messages.OfferForks(ticket=ticket, machine=machine.name)
                    notes = (await call.send(source, offer)).notes
                    with or_elsewhere():
                        await call.migrator.fetch(call.tenant, ticket, source, node)
                    start = messages.StartForks(ticket=ticket)
                    forks = await call.send_claimed(node, start, claim_on(node))
                return forks.model_copy(update={"notes": notes})

            nodes = await scheduler.targets(machine.manifest, source)
            return await scheduler.on_some_node(nodes, size, request.count, attempt)

    async with call.claims.made_before(call.tenant, retry) as earlier:
        if earlier:
            return Forks(machines=[each.machine.name for each in earlier], parent=request.machine)
        return await call.on_machine(request.machine, fork_from)


@contextmanager
def _claiming(
    call: CoordinatorCall,
    request: api.CreateMachine | Fork,
    size: Size,
    limits: Limits,
    retry: Retry | None,
) -> Iterator[Callable[[RemoteNode], Claim]]:
    """Hold names and room in the quotas. It never waits, so it cannot race."""
    taken = call.directory.sizes(call.tenant)
    for claim in call.claims.of(call.tenant):
        taken |= claim.machines
    machines = dict.fromkeys(Wanted.of(request, call.caller).choose(taken, size, limits), size)
    with call.claims.before_placing(Claim(tenant=call.tenant, machines=machines)):
        yield lambda node: Claim(tenant=call.tenant, node=node.name, machines=machines, retry=retry)
