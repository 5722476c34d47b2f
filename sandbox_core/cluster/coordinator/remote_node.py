"""One node as the coordinator knows it, and the connections on which it is called."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import anyio
from pydantic import ValidationError

from sandbox_core.api.base import Caller, Request, ResultT
from sandbox_core.api.daemon import DaemonStatus
from sandbox_core.cluster.connection import (
    IDLE_TIMEOUT_S,
    ConnectRequest,
    NodeConnection,
    NodeDialer,
)
from sandbox_core.cluster.inventory import Inventory, InventoryMachine
from sandbox_core.cluster.messages import ClusterView, Contact, TenantConfig
from sandbox_core.concurrency.progress import Progress, ignore_progress
from sandbox_core.concurrency.tasks import all_of
from sandbox_core.engines.bundle import Manifest, Size
from sandbox_core.errors import FirecellError
from sandbox_core.network.http import OutageError
from sandbox_core.rpc.client import ask

MAX_IDLE_CONNECTIONS = 16
SYNC_TIMEOUT_S = 120
# So that a node which hangs does not hold up what is asked of the others.
_LAGGARD_WAIT_S = 5
# For a node that Ray has declared dead. It may be only Ray's own process there that has died.
_LAST_CHANCE_S = 3

# Audit logs know the coordinator by this name.
AS_COORDINATOR = Caller(operator=True, who="front")


class NodeLostError(FirecellError):
    """It names no node, since a tenant reads it. `cause` is for the operator."""

    def __init__(self, *, was_sent: bool, cause: str = "") -> None:
        if was_sent:
            what = "was lost during this call, which may or may not have taken effect"
        else:
            what = "cannot be reached, so nothing was done"
        super().__init__(
            "not_ready",
            f"The host that this needs {what}. Its machines are kept, and are `unreachable` in "
            "list_machines until it returns. Try again later, or use another machine.",
        )
        self.was_sent, self.cause = was_sent, cause


class NotHereError(Exception):
    """Nothing was made on that node, so another can be tried."""

    def __init__(self, why: FirecellError) -> None:
        self.why = why


@contextmanager
def or_elsewhere() -> Iterator[None]:
    try:
        yield
    except FirecellError as error:
        raise NotHereError(error) from None


class Awake(NamedTuple):
    machines: int
    vcpus: int
    memory_mib: int

    def plus(self, sizes: Sequence[Size]) -> "Awake":
        return Awake(
            self.machines + len(sizes),
            self.vcpus + sum(size.vcpus for size in sizes),
            self.memory_mib + sum(size.memory_mib for size in sizes),
        )


class SyncRound:
    def __init__(self) -> None:
        self.is_wanted, self.has_ended = anyio.Event(), anyio.Event()
        self.has_worked = False


class RemoteNode:
    def __init__(self, contact: Contact, dialer: NodeDialer) -> None:
        self.name = contact.name
        self.contact, self.dialer = contact, dialer
        self.is_drained = False
        # Whether its last sync worked, and why not.
        self.is_reachable = False
        self.problem: str | None = None
        self.status: DaemonStatus | None = None
        # Those whose policy it cannot use.
        self.refused_tenants: list[str] = []
        # The machines that each call under way will start here.
        self.starting: list[list[Size]] = []
        self.next_sync = SyncRound()
        # Around the sync that is under way, or else the next one.
        self.last_chance = anyio.CancelScope()
        # What it is known to have been given.
        self.configs: dict[str, TenantConfig] = {}
        self.view: ClusterView | None = None
        # Those for whom a call waits, besides the ones that it has something of.
        self.new_tenants: set[str] = set()
        # The last used is last, with the time of that.
        self._idle: list[tuple[NodeConnection, float]] = []
        self._calls: set[anyio.CancelScope] = set()
        self.take(Inventory())

    def take(self, inventory: Inventory) -> None:
        self.inventory = inventory
        by_tenant = defaultdict[str, dict[str, InventoryMachine]](dict)
        for machine in inventory.machines:
            by_tenant[machine.tenant][machine.name] = machine
        self.machines = dict(by_tenant)
        self.tenants = {*by_tenant, *inventory.images, *(row.tenant for row in inventory.snapshots)}
        self.exposed = {label: each for each in inventory.machines for label in each.labels}
        self.services = [each for each in inventory.machines if each.permissions.service]
        sizes = [each.manifest.size for each in inventory.machines if each.is_awake]
        self._awake = Awake(0, 0, 0).plus(sizes)
        # The node to which each machine was handed over, by its id.
        self.handed_over = {row.machine_id: row.node for row in inventory.handovers}

    @property
    def awake(self) -> Awake:
        """With those that are about to be."""
        return self._awake.plus([size for sizes in self.starting for size in sizes])

    @contextmanager
    def counting(self, sizes: list[Size]) -> Iterator[None]:
        """Until its inventory has these machines."""
        self.starting.append(sizes)
        try:
            yield
        finally:
            self.starting.remove(sizes)

    async def refresh(self, *, at_once: bool = True) -> bool:
        """Wait for a sync that begins after now. Returns whether it worked, and is in the store."""
        awaited = self.next_sync
        if at_once:
            awaited.is_wanted.set()
        with anyio.move_on_after(2 * SYNC_TIMEOUT_S):
            await awaited.has_ended.wait()
        return awaited.has_worked

    def doubt(self) -> None:
        """Ray says that its host has died. Unless it answers at once, its calls fail now."""
        if self.last_chance.deadline == math.inf:
            self.last_chance.deadline = anyio.current_time() + _LAST_CHANCE_S
            self.next_sync.is_wanted.set()

    def has_snapshot(self, bundle: str) -> bool:
        return any(row.bundle == bundle for row in self.inventory.snapshots)

    def can_take(self, manifest: Manifest, source: "RemoteNode") -> bool:
        platform = self.inventory.platform
        return platform is not None and platform.can_take(manifest, source.inventory.platform)

    async def tell(self, tenant: str, request: Request[ResultT]) -> ResultT:
        """One of the coordinator's own steps."""
        return await self.call(tenant, request, ignore_progress, AS_COORDINATOR)

    async def call(
        self, tenant: str, request: Request[ResultT], progress: Progress, caller: Caller
    ) -> ResultT:
        """It is never sent twice. Raises the call's error, or NodeLostError."""
        connection = None
        with anyio.CancelScope() as scope:
            self._calls.add(scope)
            try:
                connection = await self._connection()
                try:
                    reply = await ask(connection, tenant, request, progress, caller)
                except BaseException:  # Or the next caller would get this call's replies.
                    connection.close()
                    raise
                self._idle.append((connection, anyio.current_time()))
                if len(self._idle) > MAX_IDLE_CONNECTIONS:
                    self._idle.pop(0)[0].close()
                return reply.result_of(request)
            except (OSError, OutageError, ValidationError) as error:
                cause = repr(error) if isinstance(error, OSError | OutageError) else "bad answer"
                raise NodeLostError(was_sent=connection is not None, cause=cause) from None
            finally:
                self._calls.remove(scope)
        raise NodeLostError(was_sent=connection is not None, cause="Ray says that it has died")

    async def _connection(self) -> NodeConnection:
        while self._idle:
            connection, used_at = self._idle.pop()
            if connection.stream.is_quiet() and anyio.current_time() - used_at < IDLE_TIMEOUT_S / 2:
                return connection
            connection.close()
        return await self.dialer.dial(ConnectRequest(purpose="calls"))

    def hang_up(self) -> None:
        """Fail the calls under way, and close every connection."""
        for scope in self._calls:
            scope.cancel()
        self.close_idle_connections()

    def close_idle_connections(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()


async def refresh_all(nodes: Iterable[RemoteNode], *, at_once: bool = True) -> None:
    with anyio.move_on_after(_LAGGARD_WAIT_S):
        await all_of(*(partial(node.refresh, at_once=at_once) for node in nodes))
