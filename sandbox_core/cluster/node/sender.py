"""What this node offers to others.

A machine migrates in five steps: `OfferTransfer` here, `FetchTransfer` there, `HandOver` here,
`CommitTransfer` there and `EndTransfer` here. Until the handover is in the store, a crash leaves
the machine here. From then on it cannot wake here until the other node has said whether it
committed the transfer. So it never runs on both.
"""

from contextlib import suppress
from dataclasses import dataclass

import anyio
from anyio import to_thread

from sandbox_core.api import Result
from sandbox_core.cluster import messages
from sandbox_core.cluster.node import transfer
from sandbox_core.cluster.node.node import Node
from sandbox_core.cluster.node.receiver import TransferReceiver, platform_of
from sandbox_core.cluster.node.transfer import Offer, TransferHeader, TransferRows
from sandbox_core.concurrency.keyed_lock import KeyedLock
from sandbox_core.concurrency.tasks import Background
from sandbox_core.daemon.call import Call
from sandbox_core.daemon.handlers.saving import parent_of_forks
from sandbox_core.engines.bundle import Bundle
from sandbox_core.engines.guests import remove_bundle
from sandbox_core.errors import FirecellError, not_ready
from sandbox_core.home import Home
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.provisioning.readiness import Readiness
from sandbox_core.machines.refusals import moving
from sandbox_core.machines.registry import Registry
from sandbox_core.machines.saved_states import SavedStates
from sandbox_core.machines.state import FINISHED, GONE, Event, State
from sandbox_core.store import Store, tables
from sandbox_core.store.tables import JobRow

# Meanwhile its machine runs on, and not even a cut of its egress can reach it.
_CALLS_END_S = 5
_POLL_S = 0.02


@dataclass(eq=False)
class TransferSender:
    offers: dict[str, Offer]
    _node: Node
    _receiver: TransferReceiver
    _home: Home
    _store: Store
    _registry: Registry
    _saved_states: SavedStates
    _readiness: Readiness
    _background: Background

    def __post_init__(self) -> None:
        # Only what is in the store.
        self._handed_over: dict[str, tuple[Machine, str]] = {}
        self._deciding = KeyedLock[str]()

    async def load(self) -> None:
        machines = {machine.row.id: machine for machine in self._registry.machines()}
        for ticket, machine_id, node in await self._store.run(tables.handovers):
            machine = machines[machine_id]
            machine.is_leaving = True
            machine.lifecycle.apply(Event.MIGRATE)
            self._handed_over[ticket] = machine, node

    def rows(self) -> list[tables.HandoverRow]:
        return [
            tables.HandoverRow(ticket, machine.row.id, node)
            for ticket, (machine, node) in self._handed_over.items()
            if machine.lifecycle.state not in GONE
        ]

    async def _offer(
        self, ticket: str, rows: TransferRows, jobs: list[JobRow], machine: Machine | None = None
    ) -> None:
        try:
            contents = await to_thread.run_sync(transfer.list_files, self._home, rows)
        except FileNotFoundError:
            raise not_ready("Its files have been removed.") from None
        platform = await to_thread.run_sync(platform_of, self._readiness)
        header = TransferHeader(
            rows=rows, platform=platform, contents=contents, job_count=len(jobs)
        )
        self.offers[ticket] = Offer(header, jobs, machine)

    async def offer(self, call: Call, request: messages.OfferTransfer) -> messages.Offered:
        if request.kind == "machine":
            return await self._offer_machine(request.ticket, call.look_at(request.name))
        row = self._saved_states.get(call.tenant, None, request.name)
        await self._offer(request.ticket, TransferRows(saved=[row]), [])
        return messages.Offered()

    async def offer_forks(self, call: Call, request: messages.OfferForks) -> Result:
        parent = await parent_of_forks(call, request.machine)
        saved, jobs = await parent.save_for_forks()
        try:
            row = parent.latest_row()._replace(bundle=saved.name)
            await self._offer(request.ticket, TransferRows(machine=row), jobs)
        except BaseException:
            await remove_bundle(saved)
            raise
        return Result()

    async def _offer_machine(self, ticket: str, machine: Machine) -> messages.Offered:
        here = self._node.identity.name
        earlier = self._receiver.former_nodes.get(machine.row.id, [])
        was_running = machine.lifecycle.state is State.RUNNING
        if machine.is_leaving:
            raise moving(machine.row.name)
        machine.is_leaving = True
        try:
            await self._hibernate(machine)
            jobs = await self._store.run(tables.all_jobs, machine.row.id)
            rows = TransferRows(
                machine=machine.latest_row(),
                ports=[
                    tables.PortRow(label, machine.row.id, port)
                    for port, label in machine.network.ports.items()
                ],
                saved=machine.checkpoints(),
                former_nodes=[*(name for name in earlier if name != here), here],
                was_running=was_running,
            )
            await self._offer(ticket, rows, jobs, machine)
        except BaseException:
            self._keep(machine, wake=was_running)
            raise
        return messages.Offered(was_running=was_running)

    async def _hibernate(self, machine: Machine) -> None:
        with anyio.move_on_after(_CALLS_END_S):
            while machine.open_calls:  # noqa: ASYNC110 (no call should pay for an event)
                await anyio.sleep(_POLL_S)
        if machine.open_calls:
            raise not_ready("A call to it is still under way. Try again.")
        with machine.jobs.copying():
            async with machine.supervisor.locked():
                machine.jobs.revoke_credentials()
                if machine.supervisor.guest is not None:
                    await machine.saver.hibernate()
                machine.lifecycle.apply(Event.MIGRATE)

    def _keep(self, machine: Machine, *, wake: bool) -> None:
        machine.is_leaving = False
        machine.lifecycle.call_off_migration()
        if wake and machine.lifecycle.state not in FINISHED:
            self._background.start_soon(machine.supervisor.wake)

    async def hand_over(self, call: Call, request: messages.HandOver) -> Result:
        async with self._deciding.hold(request.ticket):
            offer = self.offers.get(request.ticket)
            if offer is None or offer.machine is None or offer.machine.lifecycle.state in GONE:
                raise not_ready("It has expired, or its daemon has restarted.")
            row = tables.HandoverRow(request.ticket, offer.machine.row.id, request.node)
            with anyio.CancelScope(shield=True):
                await self._store.run(tables.add_handover, row)
                await self._store.flush()
            self._handed_over[request.ticket] = offer.machine, request.node
        return Result()

    async def end(self, call: Call, request: messages.EndTransfer) -> Result:
        with anyio.CancelScope(shield=True):
            async with self._deciding.hold(request.ticket):
                await self._end(request.ticket, request.is_committed)
            await self._receiver.discard(request.ticket)
        return Result()

    async def _end(self, ticket: str, is_committed: bool | None) -> None:
        machine, node = self._handed_over.get(ticket, (None, ""))
        # If it has expired, its row has gone with it.
        if machine is not None and machine.lifecycle.state not in GONE:
            if is_committed is None:
                return
            if is_committed:
                await self._registry.remove(machine, "machine_moved", to_node=node)
            else:
                await self._store.run(tables.remove_handover, ticket)
                self._keep(machine, wake=False)
        self._handed_over.pop(ticket, None)
        if (offer := self.offers.pop(ticket, None)) is None:
            return
        rows = offer.header.rows
        if offer.machine is not None and offer.machine.lifecycle.state not in GONE:
            self._keep(offer.machine, wake=False)
            if rows.was_running:  # Before we answer, or the next try would find it hibernated.
                with suppress(FirecellError):
                    await offer.machine.supervisor.wake()
        elif offer.machine is None and rows.machine is not None:  # What forks start from.
            await remove_bundle(Bundle(self._home.bundles / rows.machine.bundle))
