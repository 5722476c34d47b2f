"""Keeping the coordinator and its nodes up to date, each second and after each change."""

import logging
import math
from sqlite3 import Connection
from typing import TYPE_CHECKING

import anyio

from policies.names import LOCAL_TENANT
from sandbox_core.cluster.coordinator import records
from sandbox_core.cluster.coordinator.claims import Claim
from sandbox_core.cluster.coordinator.remote_node import NodeLostError, RemoteNode
from sandbox_core.cluster.messages import ClusterView, Sync, SyncReport, TenantConfig
from sandbox_core.errors import FirecellError

if TYPE_CHECKING:
    from sandbox_core.cluster.coordinator.members import Cluster

logger = logging.getLogger(__name__)

INTERVAL_S = 1

_SYNC_TIMEOUT_S = 120
# For a node that Ray has declared dead. It may be only Ray's own process there that has died.
_LAST_CHANCE_S = 3


class _Round:
    def __init__(self) -> None:
        self.is_wanted, self.has_ended = anyio.Event(), anyio.Event()
        self.has_worked = False


class Syncer:
    def __init__(self, cluster: "Cluster", node: RemoteNode) -> None:
        self._cluster = cluster
        self._node = node
        self._next = _Round()
        # What the node is known to have been given.
        self._configs: dict[str, TenantConfig] = {}
        self._view: ClusterView | None = None
        self._is_in_step = False
        # Those for whom a call waits, besides the ones that it has something of.
        self._new_tenants: set[str] = set()
        self._last_chance = anyio.CancelScope()
        self._problem: str | None = None

    async def run(self) -> None:
        while True:
            this, self._next = self._next, _Round()
            try:
                this.has_worked = await self._sync()
            except Exception:
                logger.exception("Could not record what the node %s has", self._node.name)
            finally:
                this.has_ended.set()
            with anyio.move_on_after(INTERVAL_S):
                await self._next.is_wanted.wait()

    def hurry(self) -> None:
        self._next.is_wanted.set()

    async def refresh(self, *, at_once: bool = True) -> bool:
        """Wait for a sync that begins after now. Returns whether it worked, and is in the store."""
        awaited = self._next
        if at_once:
            self.hurry()
        with anyio.move_on_after(2 * _SYNC_TIMEOUT_S):
            await awaited.has_ended.wait()
        return awaited.has_worked

    def stop(self) -> None:
        self._next.has_ended.set()

    async def prepare(self, tenant: str) -> None:
        """Before a call, so that an edit to the policy binds it. Raises NodeLostError."""
        if self._node.is_reachable:
            configs = await self._cluster.configs.current(tenant)
            if self._configs.get(tenant) is configs and self._view is self._cluster.view:
                return
            self._new_tenants.add(tenant)
            # If it did not reach the store, the node has its terms all the same.
            if await self.refresh() or self._configs.get(tenant) is configs:
                return
        raise NodeLostError(was_sent=False)

    def forget(self, tenant: str) -> None:
        self._configs.pop(tenant, None)
        self._new_tenants.discard(tenant)

    def doubt(self) -> None:
        """Ray says that its host has died. Unless it answers at once, its calls fail now."""
        if self._last_chance.deadline == math.inf:
            self._last_chance.deadline = anyio.current_time() + _LAST_CHANCE_S
            self.hurry()

    async def _sync(self) -> bool:
        cluster, node = self._cluster, self._node
        request, view, ended = self._request(), cluster.view, cluster.claims.ended_on(node.name)
        self._is_in_step = False
        try:
            report = await self._exchange(request)
        except FirecellError as error:
            self._note(error.cause if isinstance(error, NodeLostError) else error.message)
            self._configs, self._view = {}, None
            return False
        self._configs |= request.configs
        node.refused_tenants = report.refused_tenants
        for tenant in report.refused_tenants:
            self._configs.pop(tenant, None)
        self._view = view
        node.status = report.status
        cluster.usage.take(node.name, report.usage)
        if report.inventory is not None:
            node.take(report.inventory)
            cluster.on_change()
        self._note(None)
        await self._store(report, [each for each in ended if each.id not in node.inventory.claims])
        self._is_in_step = True
        return True

    def _request(self) -> Sync:
        cluster, node = self._cluster, self._node
        tenants = (node.tenants | self._new_tenants) & cluster.configs.latest.keys()
        latest = {tenant: cluster.configs.latest[tenant] for tenant in tenants}
        deleted = cluster.directory.deleted_snapshots
        return Sync(
            whole=not self._is_in_step,
            configs={
                t: configs for t, configs in latest.items() if self._configs.get(t) is not configs
            },
            view=None if self._view is cluster.view else cluster.view,
            machine_s_elsewhere={t: cluster.usage.machine_s_beside(t, node.name) for t in tenants},
            deleted=[row.bundle for row in node.inventory.snapshots if row.bundle in deleted],
        )

    async def _exchange(self, request: Sync) -> SyncReport:
        try:
            with self._last_chance, anyio.move_on_after(_SYNC_TIMEOUT_S):
                return await self._node.tell(LOCAL_TENANT, request)
            if not self._last_chance.cancelled_caught:
                raise NodeLostError(was_sent=True, cause="it takes too long")
            self._node.hang_up()
            raise NodeLostError(was_sent=True, cause="Ray says that it has died")
        finally:
            self._last_chance = anyio.CancelScope()

    def _note(self, problem: str | None) -> None:
        node = self._node
        if problem is None and not node.is_reachable:
            logger.info("The node %s answers", node.name)
        elif problem is not None and self._problem is None:
            logger.warning("The node %s cannot be reached: %s", node.name, problem)
            node.close_idle_connections()
        was_reachable, node.is_reachable, self._problem = (
            node.is_reachable,
            problem is None,
            problem,
        )
        if was_reachable != node.is_reachable:
            self._cluster.on_change()

    async def _store(self, report: SyncReport, ended: list[Claim]) -> None:
        node = self._node
        made = [(claim.id, claim.made(node)) for claim in ended]

        def transaction(db: Connection) -> None:
            if report.inventory is not None:
                records.set_inventory(db, node.name, report.inventory.model_dump_json())
            records.put_usage(db, node.name, report.usage)
            for claim_id, request in made:
                records.end_claim(db, claim_id, request)

        if report.inventory is not None or report.usage or ended:
            await self._cluster.store.run(transaction)
            self._cluster.claims.drop(ended)
