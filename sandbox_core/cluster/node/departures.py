"""What this node offers to others.

A machine moves in five steps: `Pack` here, `Fetch` there, `Depart` here, `Arrive` there and
`Settle` here. Until `Depart` is in the store, a crash leaves the machine here. From then on it
cannot wake here until the other node has said whether it arrived. So it never runs on both.
"""

from contextlib import suppress
from dataclasses import dataclass

import anyio
from anyio import to_thread

from sandbox_core.cluster.inventory import Platform
from sandbox_core.cluster.node import parcels
from sandbox_core.cluster.node.parcels import Cargo, Parcel
from sandbox_core.deadlines import scaled
from sandbox_core.errors import FirecellError
from sandbox_core.machines import transitions
from sandbox_core.machines.guests import remove_bundle
from sandbox_core.machines.keyed_lock import KeyedLock
from sandbox_core.machines.refusals import moving
from sandbox_core.machines.registry import Entry
from sandbox_core.operations.base import Daemon
from sandbox_core.operations.saving import save_for_forks
from sandbox_core.store import moves, tables
from sandbox_core.store.tables import JobRow, SavedRow
from sandbox_core.system.cpu import cpu_model

# Meanwhile its machine runs on, and not even a cut of its egress can reach it.
_CALLS_END_S = 5
_POLL_S = 0.02


def platform_of(daemon: Daemon) -> Platform | None:
    """Blocks the first time."""
    if (ready := daemon.supply.readiness.ready) is None:
        return None
    backend = ready.guests.backend
    return Platform(backend=backend.name, vmm_version=backend.version, cpu=cpu_model())


@dataclass(frozen=True)
class Offer:
    parcel: Parcel
    jobs: list[JobRow]
    # The machine that would leave.
    entry: Entry | None = None


class Departures:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._store = daemon.services.store
        self.offers: dict[str, Offer] = {}
        # Only what is in the store.
        self._departed: dict[str, tuple[Entry, str]] = {}
        self._deciding = KeyedLock[str]()

    async def load(self) -> None:
        entries = {entry.machine.row.id: entry for entry in self._daemon.registry.entries()}
        for ticket, machine_id, node in await self._store.run(moves.departures):
            entry = entries[machine_id]
            entry.machine.is_leaving = entry.machine.is_packed = True
            self._departed[ticket] = entry, node

    def rows(self) -> list[moves.DepartureRow]:
        return [
            moves.DepartureRow(ticket, entry.machine.row.id, node)
            for ticket, (entry, node) in self._departed.items()
            if not entry.machine.destroyed
        ]

    async def _pack(self, cargo: Cargo, jobs: list[JobRow]) -> Parcel:
        home, daemon = self._daemon.services.home, self._daemon
        try:
            return await to_thread.run_sync(
                lambda: parcels.pack(home, cargo, platform_of(daemon), len(jobs))
            )
        except FileNotFoundError:
            raise FirecellError("not_ready", "Its files have been removed.") from None

    async def offer_snapshot(self, ticket: str, row: SavedRow) -> None:
        self.offers[ticket] = Offer(await self._pack(Cargo(kind="snapshot", saved=[row]), []), [])

    async def offer_forks(self, ticket: str, parent: Entry) -> None:
        saved, jobs = await save_for_forks(self._daemon.services, parent)
        try:
            cargo = Cargo(kind="forks", machine=parent.latest_row()._replace(bundle=saved.name))
            self.offers[ticket] = Offer(await self._pack(cargo, jobs), jobs)
        except BaseException:
            await remove_bundle(saved)
            raise

    async def offer_machine(self, ticket: str, entry: Entry, former_nodes: list[str]) -> None:
        machine, was_running = entry.machine, entry.machine.state == "running"
        if machine.is_leaving:
            raise moving(machine.name)
        machine.is_leaving = True
        try:
            await self._hibernate(entry)
            jobs = await self._store.run(tables.all_jobs, machine.row.id)
            cargo = Cargo(
                kind="machine",
                machine=entry.latest_row(),
                ports=[
                    tables.PortRow(label, machine.row.id, port)
                    for port, label in entry.link.ports.items()
                ],
                saved=entry.checkpoints(),
                former_nodes=former_nodes,
                was_running=was_running,
            )
            self.offers[ticket] = Offer(await self._pack(cargo, jobs), jobs, entry)
        except BaseException:
            self._keep(entry, wake=was_running)
            raise

    async def _hibernate(self, entry: Entry) -> None:
        machine = entry.machine
        with anyio.move_on_after(scaled(_CALLS_END_S)):
            while machine.calls:  # noqa: ASYNC110 (no call should pay for an event)
                await anyio.sleep(_POLL_S)
        if machine.calls:
            raise FirecellError("not_ready", "A call to it is still under way. Try again.")
        with entry.jobs.copying():
            async with machine.locked():
                entry.jobs.end_loans()
                if machine.guest is not None:
                    await transitions.hibernate(self._daemon.services, machine, entry.marks())
                machine.is_packed = True

    def _keep(self, entry: Entry, *, wake: bool) -> None:
        entry.machine.is_leaving = entry.machine.is_packed = False
        if wake and not entry.machine.finished:
            self._daemon.services.start_soon(entry.machine.wake)

    async def depart(self, ticket: str, node: str) -> None:
        """The caller shields this."""
        async with self._deciding.hold(ticket):
            offer = self.offers.get(ticket)
            if offer is None or offer.entry is None or offer.entry.machine.destroyed:
                raise FirecellError("not_ready", "It has expired, or its daemon has restarted.")
            row = moves.DepartureRow(ticket, offer.entry.machine.row.id, node)
            await self._store.run(moves.add_departure, row)
            await self._store.flush()
            self._departed[ticket] = offer.entry, node

    async def settle(self, ticket: str, *, has_arrived: bool | None) -> None:
        """The caller shields this."""
        async with self._deciding.hold(ticket):
            if ticket not in self._departed or self._departed[ticket][0].machine.destroyed:
                self._departed.pop(ticket, None)  # It has expired, and its row has gone with it.
                await self._withdraw(ticket)
            elif has_arrived is not None:
                entry, node = self._departed[ticket]
                if has_arrived:
                    await self._daemon.registry.remove(entry, "machine_moved", to_node=node)
                else:
                    await self._store.run(moves.remove_departure, ticket)
                    self._keep(entry, wake=False)
                del self._departed[ticket]
                await self._withdraw(ticket)

    async def _withdraw(self, ticket: str) -> None:
        if (offer := self.offers.pop(ticket, None)) is None:
            return
        cargo = offer.parcel.cargo
        if offer.entry is not None and not offer.entry.machine.destroyed:
            self._keep(offer.entry, wake=False)
            if cargo.was_running:  # Before we answer, or the next try would find it hibernated.
                with suppress(FirecellError):
                    await offer.entry.machine.wake()
        elif cargo.kind == "forks":
            await remove_bundle(self._daemon.services.bundle(cargo.rows()[0].bundle))
