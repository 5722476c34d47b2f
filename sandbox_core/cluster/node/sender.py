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
    machine: Machine | None


@dataclass(eq=False)
class TransferSender:
    _home: Home
    _store: Store
    _registry: Registry
    _readiness: Readiness
    _background: Background

    def __post_init__(self) -> None:
        self.offers: dict[str, Offer] = {}
        # Only what is in the store.
        self._handed_over: dict[str, tuple[Machine, str]] = {}
        self._deciding = KeyedLock[str]()

    async def load(self) -> None:
        machines = {machine.row.id: machine for machine in self._registry.machines()}
        for ticket, machine_id, node in await self._store.run(handovers.rows):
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

    async def _offer(
        self, ticket: str, rows: TransferRows, jobs: list[JobRow], machine: Machine | None = None
    ) -> None:
        try:
            contents = await to_thread.run_sync(transfer.list_files, self._home, rows)
        except FileNotFoundError:
            raise FirecellError("not_ready", "Its files have been removed.") from None
        platform = await to_thread.run_sync(platform_of, self._readiness)
        header = TransferHeader(
            rows=rows, platform=platform, contents=contents, job_count=len(jobs)
        )
        self.offers[ticket] = Offer(header, jobs, machine)

    async def offer_snapshot(self, ticket: str, row: SavedRow) -> None:
        await self._offer(ticket, TransferRows(saved=[row]), [])

    async def offer_forks(self, ticket: str, parent: Machine) -> None:
        saved, jobs = await parent.save_for_forks()
        try:
            row = parent.latest_row()._replace(bundle=saved.name)
            await self._offer(ticket, TransferRows(machine=row), jobs)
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
                machine=machine.latest_row(),
                ports=[
                    tables.PortRow(label, machine.row.id, port)
                    for port, label in machine.network.ports.items()
                ],
                saved=machine.checkpoints(),
                former_nodes=former_nodes,
                was_running=was_running,
            )
            await self._offer(ticket, rows, jobs, machine)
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

    async def hand_over(self, ticket: str, node: str) -> None:
        """The caller shields this."""
        async with self._deciding.hold(ticket):
            offer = self.offers.get(ticket)
            if offer is None or offer.machine is None or offer.machine.lifecycle.state in GONE:
                raise FirecellError("not_ready", "It has expired, or its daemon has restarted.")
            row = handovers.HandoverRow(ticket, offer.machine.row.id, node)
            await self._store.run(handovers.add_handover, row)
            await self._store.flush()
            self._handed_over[ticket] = offer.machine, node

    async def end(self, ticket: str, *, is_committed: bool | None) -> None:
        """The caller shields this."""
        async with self._deciding.hold(ticket):
            machine, node = self._handed_over.get(ticket, (None, ""))
            # If it has expired, its row has gone with it.
            if machine is not None and machine.lifecycle.state not in GONE:
                if is_committed is None:
                    return
                if is_committed:
                    await self._registry.remove(machine, "machine_moved", to_node=node)
                else:
                    await self._store.run(handovers.remove_handover, ticket)
                    self._keep(machine, wake=False)
            self._handed_over.pop(ticket, None)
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
        elif offer.machine is None and rows.machine is not None:  # What forks start from.
            await remove_bundle(Bundle(self._home.bundles / rows.machine.bundle))
