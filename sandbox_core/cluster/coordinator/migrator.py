"""Having nodes transfer machines and snapshots to each other. `node.sender` has the steps."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import anyio

from policies.names import LOCAL_TENANT
from sandbox_core.cluster import messages
from sandbox_core.cluster.coordinator.directory import Directory, Placed, Snapshot
from sandbox_core.cluster.coordinator.remote_node import (
    NodeLostError,
    NotHereError,
    RemoteNode,
    or_elsewhere,
)
from sandbox_core.cluster.coordinator.syncer import Syncer
from sandbox_core.concurrency.progress import Progress
from sandbox_core.concurrency.tasks import Background
from sandbox_core.errors import FirecellError, not_ready
from sandbox_core.machines.provisioning.shared_work import SharedWork
from sandbox_core.tenants.calls import TenantCalls

_COPYING = "Copying the snapshot to another host"


@dataclass(eq=False)
class Migrator:
    _directory: Directory
    _syncer: Syncer
    _tenant_calls: TenantCalls
    _background: Background

    def __post_init__(self) -> None:
        self._tickets: set[str] = set()
        self._copies = SharedWork[tuple[str, str]](self._background, _COPYING)
        # By machine id. Each is set when that migration has ended, in whatever way.
        self.migrations: dict[str, anyio.Event] = {}

    @contextmanager
    def ticket(self) -> Iterator[str]:
        """After the block, `recover` clears up whatever is left of it on any node."""
        ticket = secrets.token_hex(16)
        self._tickets.add(ticket)
        try:
            yield ticket
        finally:
            self._tickets.remove(ticket)

    async def recover(self, node: RemoteNode) -> None:
        """End the transfers that nobody drives any more, as after the coordinator's death."""
        nodes, inventory = self._directory.nodes, node.inventory
        for machine in inventory.machines if inventory.handovers else ():
            for ticket, machine_id, target in inventory.handovers:
                if machine_id == machine.id and ticket not in self._tickets:
                    with suppress(FirecellError), self._tenant_calls.call(machine.tenant):
                        await self._finish(ticket, Placed(node, machine), nodes.get(target))
        awaited = {
            row.ticket
            for each in (nodes.values() if inventory.tickets else ())
            for row in each.inventory.handovers
            if each.is_reachable
        }
        for ticket in set(inventory.tickets) - awaited - self._tickets:
            with suppress(FirecellError):
                await node.tell(LOCAL_TENANT, messages.EndTransfer(ticket=ticket))

    async def fetch(self, tenant: str, ticket: str, source: RemoteNode, target: RemoteNode) -> None:
        await self._syncer.prepare(source, tenant)  # Each must know the other's certificate.
        await self._syncer.prepare_to_take(target, tenant)
        await target.tell(tenant, messages.FetchTransfer(ticket=ticket, source=source.contact))

    def nodes_with(self, snapshot: Snapshot) -> set[RemoteNode]:
        """Or to which it is being copied."""
        bundle = snapshot.row.bundle
        return {
            node
            for node in self._directory.nodes.values()
            if (bundle, node.name) in self._copies.under_way or node.has_snapshot(bundle)
        }

    async def copy(self, snapshot: Snapshot, target: RemoteNode, progress: Progress) -> None:
        if not target.has_snapshot(snapshot.row.bundle):
            key = (snapshot.row.bundle, target.name)
            await self._copies.do(key, partial(self._copy, snapshot, target), progress)

    async def _copy(self, snapshot: Snapshot, target: RemoteNode) -> None:
        row, source = snapshot.row, secrets.choice(snapshot.sources())
        with self._tenant_calls.call(row.tenant), self.ticket() as ticket:
            offer = messages.OfferTransfer(ticket=ticket, kind="snapshot", name=row.name)
            await source.tell(row.tenant, offer)
            await self.fetch(row.tenant, ticket, source, target)
            outcome = await target.tell(row.tenant, messages.CommitTransfer(ticket=ticket))
            if not outcome.is_committed:
                raise _target_restarted()
        await target.refresh()

    async def migrate(self, placed: Placed, target: RemoteNode) -> bool:
        """Returns whether it was running, in which case it is now waking.

        If this raises, `recover` leaves it whole on one of the two. After NotHereError, it is back.
        """
        (source, machine), tenant = placed, placed.machine.tenant
        if machine.id in self.migrations:
            raise not_ready("It is being moved already.")
        self.migrations[machine.id] = anyio.Event()
        try:
            with self._tenant_calls.call(tenant), self.ticket() as ticket:
                offer = messages.OfferTransfer(ticket=ticket, kind="machine", name=machine.name)
                offered = await source.tell(tenant, offer)
                with or_elsewhere():
                    try:
                        await self.fetch(tenant, ticket, source, target)
                    except FirecellError:
                        await source.tell(tenant, messages.EndTransfer(ticket=ticket))
                        raise
                await source.tell(tenant, messages.HandOver(ticket=ticket, node=target.name))
                # So that the directory can tell the two copies apart, whatever dies next.
                if not await source.refresh():
                    raise NodeLostError(was_sent=True)
                if not await self._finish(ticket, placed, target):
                    raise NotHereError(_target_restarted())
        finally:
            self.migrations.pop(machine.id).set()
        return offered.was_running

    async def _finish(self, ticket: str, handed_over: Placed, target: RemoteNode | None) -> bool:
        """Whether it is committed. With no target, the operator has said that that is gone."""
        (source, machine), tenant = handed_over, handed_over.machine.tenant
        if target is None:  # It may have gone on from there.
            copies = self._directory.machines(tenant)
            is_committed = any(n is not source and each.id == machine.id for n, each in copies)
        else:
            await self._syncer.prepare(target, tenant)
            outcome = await target.tell(tenant, messages.CommitTransfer(ticket=ticket))
            is_committed = outcome.is_committed
            # So that its name is never in no inventory.
            if not await target.refresh():
                raise NodeLostError(was_sent=True)
        await source.tell(tenant, messages.EndTransfer(ticket=ticket, is_committed=is_committed))
        await source.refresh()
        return is_committed


def _target_restarted() -> FirecellError:
    return not_ready("The host to which it was sent has restarted. Try again.")
