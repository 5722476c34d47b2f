"""Keeping the coordinator and its nodes up to date, each second and after each change."""

import logging
from dataclasses import dataclass
from pathlib import Path

import anyio
from anyio import to_thread

from policies.names import LOCAL_TENANT
from sandbox_core.cluster.coordinator import records
from sandbox_core.cluster.coordinator.claims import OpenClaims
from sandbox_core.cluster.coordinator.directory import Directory, Placed, real
from sandbox_core.cluster.coordinator.remote_node import (
    SYNC_TIMEOUT_S,
    NodeLostError,
    RemoteNode,
    SyncRound,
)
from sandbox_core.cluster.messages import (
    LABEL_MARK,
    ClusterView,
    PlacedService,
    Sync,
    SyncReport,
    TenantConfig,
)
from sandbox_core.errors import FirecellError, not_ready
from sandbox_core.home import Home
from sandbox_core.network.authority import Authority
from sandbox_core.network.ingress import IngressProxy
from sandbox_core.store import Store
from sandbox_core.tenants.policies import Policies

logger = logging.getLogger(__name__)

INTERVAL_S = 1


@dataclass(eq=False)
class Syncer:
    _directory: Directory
    _claims: OpenClaims
    _home: Home
    _policies: Policies
    _ingress: IngressProxy
    _store: Store

    def __post_init__(self) -> None:
        # The view, and each tenant's config, is replaced only when it changes.
        self._view = ClusterView()
        self._configs: dict[str, TenantConfig] = {}

    async def config(self, tenant: str) -> TenantConfig | None:
        """None if it has had no usable policy. Each node then keeps what it was last given."""
        policy, _ = await self._policies.if_any(tenant, hosted=False)
        if policy is None or self._policies.latest(tenant) is None:
            return None
        source, config = self._policies.source(tenant), self._configs.get(tenant)
        if config is None:
            authority = await to_thread.run_sync(_read_authority, self._home.authority(tenant))
            self._configs.setdefault(tenant, TenantConfig(policy=source, authority=authority))
        elif config.policy != source:
            self._configs[tenant] = config.model_copy(update={"policy": source})
        return self._configs[tenant]

    async def forget_config(self, tenant: str) -> None:
        await to_thread.run_sync(self._home.authority(tenant).unlink, True)
        self._configs.pop(tenant, None)
        self._policies.forget(tenant)

    def update_view(self) -> None:
        nodes = self._directory.nodes.values()
        services = real(Placed(node, each) for node in nodes for each in node.services)
        view = ClusterView(
            nodes=[node.contact for node in nodes],
            ip_addresses=self._directory.ip_addresses,
            services=[
                PlacedService(
                    tenant=each.tenant,
                    name=each.name,
                    machine_id=each.id,
                    networks=tuple(each.networks),
                    node=node.name,
                )
                for node, each in services
            ],
            url=self._ingress.url(LABEL_MARK),
        )
        if view != self._view:
            self._view = view
            for node in nodes:
                node.next_sync.is_wanted.set()

    async def prepare(self, node: RemoteNode, tenant: str) -> None:
        """Before a call, so that an edit to the policy binds it. Raises NodeLostError."""
        if node.is_reachable:
            config = await self.config(tenant)
            if node.configs.get(tenant) is config and node.view is self._view:
                return
            node.new_tenants.add(tenant)
            # If it did not reach the store, the node has the policy all the same.
            if await node.refresh() or node.configs.get(tenant) is config:
                return
        raise NodeLostError(was_sent=False)

    async def prepare_to_take(self, node: RemoteNode, tenant: str) -> None:
        """Before it is given a machine or a snapshot."""
        # Without a usable one here, the node might have nothing but `standard` for this tenant.
        await self._policies.current(tenant)
        await self.prepare(node, tenant)
        if tenant in node.refused_tenants:
            raise not_ready(
                "A host of the cluster cannot use your policy. Ask the operator to look at "
                "`firecell cluster status`."
            )

    async def run(self, node: RemoteNode) -> None:
        """Until it is cancelled, after which the node is unreachable for good."""
        is_in_step = False
        try:
            while True:
                this, node.next_sync = node.next_sync, SyncRound()
                try:
                    this.has_worked = await self._sync(node, whole=not is_in_step)
                except Exception:
                    logger.exception("Could not record what the node %s has", node.name)
                finally:
                    this.has_ended.set()
                is_in_step = this.has_worked
                with anyio.move_on_after(INTERVAL_S):
                    await node.next_sync.is_wanted.wait()
        finally:
            node.is_reachable = False
            node.next_sync.has_ended.set()
            node.hang_up()

    async def _sync(self, node: RemoteNode, *, whole: bool) -> bool:
        request, view = self._request(node, whole=whole), self._view
        ended = self._claims.ended_on(node.name)
        try:
            report = await _exchange(node, request)
        except FirecellError as error:
            self._note(node, error.cause if isinstance(error, NodeLostError) else error.message)
            node.configs, node.view = {}, None
            return False
        node.configs |= request.configs
        for tenant in report.refused_tenants:
            node.configs.pop(tenant, None)
        node.view, node.status, node.refused_tenants = view, report.status, report.refused_tenants
        self._directory.usage.take(node.name, report.usage)
        if report.inventory is not None:
            node.take(report.inventory)
            self._directory.announce_change()
        self._note(node, None)
        ended = [claim for claim in ended if claim.id not in node.inventory.claims]
        if report.inventory is not None or report.usage or ended:
            made = {claim.id: claim.made(node) for claim in ended}
            await self._store.run(records.put_report, node.name, report, made)
            self._claims.drop(ended)
        return True

    def _request(self, node: RemoteNode, *, whole: bool) -> Sync:
        latest, usage = self._configs, self._directory.usage
        deleted = self._directory.deleted_snapshots
        tenants = (node.tenants | node.new_tenants) & latest.keys()
        return Sync(
            whole=whole,
            configs={t: latest[t] for t in tenants if node.configs.get(t) is not latest[t]},
            view=None if node.view is self._view else self._view,
            machine_s_elsewhere={t: usage.machine_s_beside(t, node.name) for t in tenants},
            deleted=[row.bundle for row in node.inventory.snapshots if row.bundle in deleted],
        )

    def _note(self, node: RemoteNode, problem: str | None) -> None:
        if problem is not None and node.problem is None:
            logger.warning("The node %s cannot be reached: %s", node.name, problem)
            node.close_idle_connections()
        elif problem is None and not node.is_reachable:
            logger.info("The node %s answers", node.name)
        node.problem = problem
        if node.is_reachable != (problem is None):
            node.is_reachable = problem is None
            self._directory.announce_change()


def _read_authority(path: Path) -> bytes:
    Authority.open(path)
    return path.read_bytes()


async def _exchange(node: RemoteNode, request: Sync) -> SyncReport:
    try:
        with node.last_chance, anyio.move_on_after(SYNC_TIMEOUT_S):
            return await node.tell(LOCAL_TENANT, request)
        if not node.last_chance.cancelled_caught:
            raise NodeLostError(was_sent=True, cause="it takes too long")
        node.hang_up()
        raise NodeLostError(was_sent=True, cause="Ray says that it has died")
    finally:
        node.last_chance = anyio.CancelScope()
