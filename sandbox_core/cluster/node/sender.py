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

from sandbox_core.cluster.inventory import Platform
from sandbox_core.cluster.node import transfer
from sandbox_core.cluster.node.transfer import TransferHeader, TransferRows
from sandbox_core.concurrency.keyed_lock import KeyedLock
from sandbox_core.concurrency.tasks import Background
from sandbox_core.engines.bundle import Bundle
from sandbox_core.engines.guests import remove_bundle
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.provisioning.readiness import Readiness
from sandbox_core.machines.registry import Registry
from sandbox_core.machines.state import FINISHED, GONE, Event, State
from sandbox_core.store import handovers, tables
from sandbox_core.store.store import Store
from sandbox_core.store.tables import JobRow, SavedRow
from sandbox_core.system.architecture import cpu_model

# Meanwhile its machine runs on, and not even a cut of its egress can reach it.
_CALLS_END_S = 5
_POLL_S = 0.02


def platform_of(readiness: Readiness) -> Platform | None:
    """Blocks the first time."""
    if (ready := readiness.ready) is None:
        return None
    engine = ready.engine
    return Platform(backend=engine.name, vmm_version=engine.version, cpu=cpu_model())


@dataclass(frozen=True)
class Offer:
    header: TransferHeader
    jobs: list[JobRow]
    # The machine that would leave.
    machine: Machine | None = None


class TransferSender:
    def __init__(
        self,
        home: Home,
        store: Store,
        registry: Registry,
        readiness: Readiness,
        background: Background,
    ) -> None:
        self._home = home
        self._store = store
        self._registry = registry
        self._readiness = readiness
        self._background = background
        self.offers: dict[str, Offer] = {}
        # Only what is in the store.
        self._handed_over: dict[str, tuple[Machine, str]] = {}
        self._deciding = KeyedLock[str]()

    async def load(self) -> None:
        machines = {machine.row.id: machine for machine in self._registry.machines()}
        for ticket, machine_id, node in await self._store.run(handovers.handovers):
            machine = machines[machine_id]
            machine.calls.is_closed = True
            machine.lifecycle.apply(Event.MIGRATE)
            self._handed_over[ticket] = machine, node

    def rows(self) -> list[handovers.HandoverRow]:
        return [
            handovers.HandoverRow(ticket, machine.row.id, node)
            for ticket, (machine, node) in self._handed_over.items()
            if machine.lifecycle.state not in GONE
        ]

    async def _pack(self, rows: TransferRows, jobs: list[JobRow]) -> TransferHeader:
        try:
            return await to_thread.run_sync(
                lambda: transfer.pack(self._home, rows, platform_of(self._readiness), len(jobs))
            )
        except FileNotFoundError:
            raise FirecellError("not_ready", "Its files have been removed.") from None

    async def offer_snapshot(self, ticket: str, row: SavedRow) -> None:
        self.offers[ticket] = Offer(
            await self._pack(TransferRows(kind="snapshot", saved=[row]), []), []
        )

    async def offer_forks(self, ticket: str, parent: Machine) -> None:
        saved, jobs = await parent.save_for_forks()
        try:
            rows = TransferRows(
                kind="forks", machine=parent.latest_row()._replace(bundle=saved.name)
            )
            self.offers[ticket] = Offer(await self._pack(rows, jobs), jobs)
        except BaseException:
            await remove_bundle(saved)
            raise

    async def offer_machine(self, ticket: str, machine: Machine, former_nodes: list[str]) -> None:
        was_running = machine.lifecycle.state is State.RUNNING
        machine.calls.check_open()
        machine.calls.is_closed = True
        try:
            await self._hibernate(machine)
            jobs = await self._store.run(tables.all_jobs, machine.row.id)
            rows = TransferRows(
                kind="machine",
                machine=machine.latest_row(),
                ports=[
                    tables.PortRow(label, machine.row.id, port)
                    for port, label in machine.network.ports.items()
                ],
                saved=machine.checkpoints(),
                former_nodes=former_nodes,
                was_running=was_running,
            )
            self.offers[ticket] = Offer(await self._pack(rows, jobs), jobs, machine)
        except BaseException:
            self._keep(machine, wake=was_running)
            raise

    async def _hibernate(self, machine: Machine) -> None:
        with anyio.move_on_after(_CALLS_END_S):
            while machine.calls.count:  # noqa: ASYNC110 (no call should pay for an event)
                await anyio.sleep(_POLL_S)
        if machine.calls.count:
            raise FirecellError("not_ready", "A call to it is still under way. Try again.")
        with machine.jobs.copying():
            async with machine.supervisor.locked():
                machine.jobs.revoke_credentials()
                if machine.supervisor.guest is not None:
                    await machine.saver.hibernate()
                machine.lifecycle.apply(Event.MIGRATE)

    def _keep(self, machine: Machine, *, wake: bool) -> None:
        machine.calls.is_closed = False
        machine.lifecycle.call_off_migration()
        if wake and machine.lifecycle.state not in FINISHED:
            self._background.start_soon(machine.supervisor.wake)

    async def depart(self, ticket: str, node: str) -> None:
        """The caller shields this."""
        async with self._deciding.hold(ticket):
            offer = self.offers.get(ticket)
            if offer is None or offer.machine is None or offer.machine.lifecycle.state in GONE:
                raise FirecellError("not_ready", "It has expired, or its daemon has restarted.")
            row = handovers.HandoverRow(ticket, offer.machine.row.id, node)
            await self._store.run(handovers.add_handover, row)
            await self._store.flush()
            self._handed_over[ticket] = offer.machine, node

    async def settle(self, ticket: str, *, is_committed: bool | None) -> None:
        """The caller shields this."""
        async with self._deciding.hold(ticket):
            if (
                ticket not in self._handed_over
                or self._handed_over[ticket][0].lifecycle.state in GONE
            ):
                self._handed_over.pop(ticket, None)  # It has expired, and its row has gone with it.
                await self._withdraw(ticket)
            elif is_committed is not None:
                machine, node = self._handed_over[ticket]
                if is_committed:
                    await self._registry.remove(machine, "machine_moved", to_node=node)
                else:
                    await self._store.run(handovers.remove_handover, ticket)
                    self._keep(machine, wake=False)
                del self._handed_over[ticket]
                await self._withdraw(ticket)

    async def _withdraw(self, ticket: str) -> None:
        if (offer := self.offers.pop(ticket, None)) is None:
            return
        rows = offer.header.rows
        if offer.machine is not None and offer.machine.lifecycle.state not in GONE:
            self._keep(offer.machine, wake=False)
            if rows.was_running:  # Before we answer, or the next try would find it hibernated.
                with suppress(FirecellError):
                    await offer.machine.supervisor.wake()
        elif rows.kind == "forks":
            await remove_bundle(Bundle(self._home.bundles / rows.with_bundles()[0].bundle))
