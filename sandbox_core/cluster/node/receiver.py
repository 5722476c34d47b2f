"""What this node fetches from others. `sender` has the steps."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from sqlite3 import Connection

from anyio import to_thread
from pydantic import ValidationError

from sandbox_core.cluster.connection import ConnectRequest
from sandbox_core.cluster.identity import TlsIdentity
from sandbox_core.cluster.messages import Contact
from sandbox_core.cluster.node import sparse, transfer
from sandbox_core.cluster.node.sender import platform_of
from sandbox_core.cluster.node.transfer import TransferHeader, TransferRows
from sandbox_core.concurrency.keyed_lock import KeyedLock
from sandbox_core.concurrency.progress import Progress
from sandbox_core.concurrency.tasks import Background
from sandbox_core.engines.bundle import Bundle
from sandbox_core.engines.guests import remove_bundle
from sandbox_core.errors import FirecellError, HostFullError
from sandbox_core.home import Home
from sandbox_core.images import base
from sandbox_core.machines.host_disk import HostDisk, is_for_want_of_room
from sandbox_core.machines.host_network import HostNetwork
from sandbox_core.machines.provisioning.readiness import Readiness
from sandbox_core.machines.registry import Registry
from sandbox_core.machines.saved_states import SavedStates
from sandbox_core.network.http import OutageError
from sandbox_core.store import handovers, tables
from sandbox_core.store.store import Store
from sandbox_core.store.tables import JobRow, MachineRow

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fetched:
    rows: TransferRows
    jobs: list[JobRow]
    bundles: list[Bundle]

    async def discard(self) -> None:
        for bundle in self.bundles:
            await remove_bundle(bundle)


@dataclass(eq=False)
class TransferReceiver:
    _home: Home
    _store: Store
    _registry: Registry
    _saved_states: SavedStates
    _network: HostNetwork
    _readiness: Readiness
    _disk: HostDisk
    _background: Background

    def __post_init__(self) -> None:
        # Whoever pops one owns its bundles.
        self.fetched: dict[str, Fetched] = {}
        # By machine id.
        self.former_nodes: dict[str, list[str]] = {}
        self._committing = KeyedLock[str]()

    async def load(self) -> None:
        stored = await self._store.run(handovers.former_nodes)
        self.former_nodes = {machine_id: names.split() for machine_id, names in stored.items()}

    async def fetch(
        self, tenant: str, progress: Progress, identity: TlsIdentity, source: Contact, ticket: str
    ) -> None:
        self._disk.check()
        kit = (await self._readiness.wait(tenant, base.NAME, progress)).kit
        dialer = await to_thread.run_sync(identity.dialer, source)
        try:
            request = ConnectRequest(purpose="transfer", key=ticket)
            with closing(await dialer.dial(request)) as connection:
                header, jobs = await transfer.receive_rows(connection)
                await self._check(header, tenant)
                bundles = await transfer.receive_files(connection, self._home, header, kit.files)
                self.fetched[ticket] = Fetched(header.rows, jobs, bundles)
        except (sparse.DamagedError, ValidationError):
            raise _failed("what came was not what had been sent") from None
        except (OSError, OutageError) as error:
            if is_for_want_of_room(error):
                raise HostFullError("limit_reached", "The host's disk is too full.") from None
            logger.warning("Could not fetch from %s: %r", source.name, error)
            raise _failed("the connection between them failed") from None

    async def _check(self, header: TransferHeader, tenant: str) -> None:
        platform = await to_thread.run_sync(platform_of, self._readiness)
        if any(row.tenant != tenant for row in header.rows.with_bundles()):
            raise _failed("it is another tenant's")
        # A checkpoint from before an upgrade is no worse off here, so only the first one counts.
        if platform is None or not platform.can_take(header.rows.manifests()[0], header.platform):
            raise _failed("their processors or VMMs differ")

    async def discard(self, ticket: str) -> None:
        if fetched := self.fetched.pop(ticket, None):
            await fetched.discard()

    async def forget(self, tenant: str) -> None:
        for ticket, fetched in list(self.fetched.items()):
            if fetched.rows.with_bundles()[0].tenant == tenant:
                await self.discard(ticket)

    async def commit(self, ticket: str) -> bool:
        """The caller shields this. What is not committed now never can be."""
        async with self._committing.hold(ticket):
            if (fetched := self.fetched.pop(ticket, None)) is None:
                return await self._store.run(handovers.is_committed, ticket)
            if fetched.rows.machine is None:
                await self._save(fetched, lambda db: None)
            else:
                await self._commit_machine(ticket, fetched, fetched.rows.machine)
            await self._store.flush()
            return True

    async def _save(self, fetched: Fetched, first: Callable[[Connection], None]) -> None:
        def transaction(db: Connection) -> None:
            first(db)
            for row in fetched.rows.saved:
                tables.add_saved_state(db, row)

        try:
            await self._store.run(transaction)
        except BaseException:
            await fetched.discard()
            raise
        self._saved_states.enter(fetched.rows.saved)

    async def _commit_machine(self, ticket: str, fetched: Fetched, row: MachineRow) -> None:
        rows = fetched.rows

        def add(db: Connection) -> None:
            tables.add_machines(db, [row], fetched.jobs, None)
            for port in rows.ports:
                tables.add_port(db, port)
            handovers.add_commit(db, ticket, row.id, " ".join(rows.former_nodes))

        with ExitStack() as stack:
            try:
                size = rows.manifests()[0].size
                stack.enter_context(self._registry.holding(row.tenant, [row.name], size))
            except FirecellError:
                await fetched.discard()
                raise
            await self._save(fetched, add)
            machine = self._registry.enter(row)
        self.former_nodes[row.id] = rows.former_nodes
        for port in rows.ports:
            self._network.enter_port(machine.network, port.port, port.label)
        machine.lifecycle.trail.record("machine_moved", from_node=rows.former_nodes[-1])
        await machine.jobs.adopt()
        if rows.was_running:
            self._background.start_soon(machine.supervisor.wake)


def _failed(why: str) -> FirecellError:
    return FirecellError(
        "not_ready", f"It could not be copied from one host to another: {why}. Try again."
    )
