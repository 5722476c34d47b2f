"""What this node fetches from others. `sender` has the steps."""

import logging
from contextlib import ExitStack, closing
from dataclasses import dataclass
from sqlite3 import Connection

import anyio
from anyio import to_thread
from pydantic import ValidationError

from sandbox_core.api import Result
from sandbox_core.api.saving import Forks
from sandbox_core.cluster import messages
from sandbox_core.cluster.connection import ConnectRequest
from sandbox_core.cluster.inventory import Platform
from sandbox_core.cluster.node import sparse, transfer
from sandbox_core.cluster.node.node import Node
from sandbox_core.cluster.node.transfer import TransferHeader, TransferRows
from sandbox_core.concurrency.keyed_lock import KeyedLock
from sandbox_core.concurrency.tasks import Background
from sandbox_core.daemon.call import Call
from sandbox_core.engines.bundle import Bundle, Size
from sandbox_core.engines.engine import Engine
from sandbox_core.engines.guests import remove_bundle
from sandbox_core.errors import FirecellError, HostFullError, not_ready
from sandbox_core.home import Home
from sandbox_core.images import base
from sandbox_core.machines.host_disk import HostDisk, is_for_want_of_room
from sandbox_core.machines.host_network import HostNetwork
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.naming import Wanted
from sandbox_core.machines.provisioning.provisioner import Provisioner
from sandbox_core.machines.provisioning.readiness import Readiness
from sandbox_core.machines.registry import Birth, Registry
from sandbox_core.machines.saved_states import SavedStates
from sandbox_core.machines.state import GONE
from sandbox_core.network.http import OutageError
from sandbox_core.store import Store, tables
from sandbox_core.store.tables import JobRow

logger = logging.getLogger(__name__)


def platform_of(readiness: Readiness) -> Platform | None:
    """Blocks the first time."""
    if (ready := readiness.host.result) is None:
        return None

    def of(engine: Engine, fallback: Platform | None = None) -> Platform:
        manifest = engine.manifest(ready.kit.image, Size(vcpus=1, memory_mib=1, disk_gib=1))
        return Platform.of(manifest).model_copy(update={"fallback": fallback})

    return of(ready.engine, of(ready.fallback) if ready.fallback else None)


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
    _node: Node
    _home: Home
    _store: Store
    _registry: Registry
    _saved_states: SavedStates
    _network: HostNetwork
    _readiness: Readiness
    _provisioner: Provisioner
    _disk: HostDisk
    _background: Background

    def __post_init__(self) -> None:
        # Whoever pops one owns its bundles.
        self.fetched: dict[str, Fetched] = {}
        # By machine id.
        self.former_nodes: dict[str, list[str]] = {}
        self._committing = KeyedLock[str]()

    async def load(self) -> None:
        stored = await self._store.run(tables.former_nodes)
        self.former_nodes = {machine_id: names.split() for machine_id, names in stored.items()}

    async def fetch(self, call: Call, request: messages.FetchTransfer) -> Result:
        ticket, source = request.ticket, request.source
        self._disk.check()
        ready = await self._readiness.wait(call.tenant, base.NAME, call.progress)
        own = await ready.engine.shared_files(ready.kit)
        dialer = await to_thread.run_sync(self._node.identity.dialer, source)
        try:
            connection = await dialer.dial(ConnectRequest(purpose="transfer", key=ticket))
            with closing(connection):
                header, jobs = await transfer.receive_rows(connection)
                await self._check(header, call.tenant)
                bundles = await transfer.receive_files(connection, self._home, header, own)
                self.fetched[ticket] = Fetched(header.rows, jobs, bundles)
        except (sparse.DamagedError, ValidationError):
            raise _failed("what came was not what had been sent") from None
        except (OSError, OutageError) as error:
            if is_for_want_of_room(error):
                raise HostFullError("limit_reached", "The host's disk is too full.") from None
            logger.warning("Could not fetch from %s: %r", source.name, error)
            raise _failed("the connection between them failed") from None
        return Result()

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

    async def start_forks(self, call: Call, request: messages.StartForks) -> Forks:
        grant, limits = call.caller.grant, await call.limits()
        if grant is None or not (fetched := self.fetched.pop(request.ticket, None)):
            raise not_ready("The host of the forks has restarted. Try again.")
        try:
            parent, (saved,) = fetched.rows.machine, fetched.bundles
            assert parent is not None
            size = fetched.rows.manifests()[0].size
            with self._registry.reserve(call.tenant, Wanted.granted(grant), size, limits) as names:
                guests = await self._provisioner.guests_from(saved, names, call.progress)
                birth = Birth.by_fork(parent, saved.name, fetched.jobs, call.caller.who)
                await self._registry.add(call.tenant, guests, birth, None)
        finally:
            await fetched.discard()
        return Forks(machines=names, parent=parent.name)

    async def commit(self, call: Call, request: messages.CommitTransfer) -> messages.Committed:
        """What is not committed now never can be."""
        with anyio.CancelScope(shield=True):
            async with self._committing.hold(request.ticket):
                if (fetched := self.fetched.pop(request.ticket, None)) is None:
                    is_committed = await self._store.run(tables.is_committed, request.ticket)
                    return messages.Committed(is_committed=is_committed)
                await self._commit(request.ticket, fetched)
                await self._store.flush()
        return messages.Committed(is_committed=True)

    async def _commit(self, ticket: str, fetched: Fetched) -> None:
        rows, row = fetched.rows, fetched.rows.machine

        def add(db: Connection) -> None:
            if row is not None:
                tables.add_machines(db, [row], fetched.jobs, None)
                tables.add_commit(db, ticket, row.id, " ".join(rows.former_nodes))
            for port in rows.ports:
                tables.add_port(db, port)
            for saved in rows.saved:
                tables.add_saved_state(db, saved)

        with ExitStack() as stack:
            try:
                if row is not None:
                    size = rows.manifests()[0].size
                    stack.enter_context(self._registry.holding(row.tenant, [row.name], size))
                await self._saved_states.measure(rows.saved)
                await self._store.run(add)
            except BaseException:
                await fetched.discard()
                raise
            self._saved_states.enter(rows.saved)
            if row is None:
                return
            machine = self._registry.enter(row)
        self.former_nodes[row.id] = rows.former_nodes
        for port in rows.ports:
            self._network.enter_port(machine.network, port.port, port.label)
        machine.lifecycle.trail.record("machine_moved", from_node=rows.former_nodes[-1])
        await machine.jobs.adopt()
        if rows.was_running:
            self._background.start_soon(_wake, machine)


async def _wake(machine: Machine) -> None:
    try:
        await machine.supervisor.wake()
    except FirecellError:
        if machine.lifecycle.state not in GONE:  # As it soon is, if it came to be replaced.
            raise


def _failed(why: str) -> FirecellError:
    return not_ready(f"It could not be copied from one host to another: {why}. Try again.")
