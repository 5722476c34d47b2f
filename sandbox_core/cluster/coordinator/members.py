"""All that the coordinator has, and the work that it does in the background for each node."""

import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup

from sandbox_core.audit.auditor import Auditor
from sandbox_core.cluster.coordinator import records
from sandbox_core.cluster.coordinator.audit_copy import AuditCopy, prune_copies
from sandbox_core.cluster.coordinator.claims import OpenClaims
from sandbox_core.cluster.coordinator.directory import Directory, Placed, real
from sandbox_core.cluster.coordinator.migrator import Migrator
from sandbox_core.cluster.coordinator.ports import find_exposed
from sandbox_core.cluster.coordinator.ray_hosts import RayHosts
from sandbox_core.cluster.coordinator.remote_node import NodeLostError, RemoteNode
from sandbox_core.cluster.coordinator.scheduler import Scheduler
from sandbox_core.cluster.coordinator.syncer import INTERVAL_S, Syncer
from sandbox_core.cluster.coordinator.tenant_configs import TenantConfigs
from sandbox_core.cluster.coordinator.usage import Usage
from sandbox_core.cluster.identity import TlsIdentity
from sandbox_core.cluster.inventory import Inventory
from sandbox_core.cluster.messages import LABEL_MARK, ClusterView, Contact, PlacedService
from sandbox_core.concurrency.keyed_lock import KeyedLock
from sandbox_core.concurrency.tasks import all_of
from sandbox_core.config import Config
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home
from sandbox_core.machines.host_network import open_ingress
from sandbox_core.network.ingress import IngressProxy
from sandbox_core.store import tables
from sandbox_core.store.store import Store
from sandbox_core.tenants.calls import TenantCalls
from sandbox_core.tenants.policies import Policies

logger = logging.getLogger(__name__)

_TIDY_S = 60
# So that a node which hangs does not hold up what is asked of the others.
_LAGGARD_WAIT_S = 5
# Longer than any copy of a snapshot can be on its way.
_DELETION_KEPT_S = 24 * 3600


class Cluster:
    def __init__(
        self,
        home: Home,
        config: Config,
        identity: TlsIdentity,
        ray_address: str,
        store: Store,
        policies: Policies,
        auditor: Auditor,
        tasks: TaskGroup,
    ) -> None:
        self.home, self.identity, self.store, self.tasks = home, identity, store, tasks
        self.policies, self.auditor = policies, auditor
        self._config = config
        self.directory = Directory()
        self.claims = OpenClaims(store)
        self.usage = Usage()
        self.configs = TenantConfigs(home, policies)
        self.ray = RayHosts(self, ray_address)
        self.placing = Scheduler(self)
        self.shipping = Migrator(self)
        find = partial(find_exposed, self.directory)
        self.ingress = IngressProxy(home.coordinator / "ingress.port", find, config.ingress)
        # It is replaced only when it changes.
        self.view = ClusterView()
        # These three are by the name of their node.
        self.syncing: dict[str, Syncer] = {}
        self.audit_copies: dict[str, AuditCopy] = {}
        self._scopes: dict[str, anyio.CancelScope] = {}
        self.under_way = TenantCalls()
        self.has_started = False
        self.retries = KeyedLock[tuple[str, str]]()
        self.reading_timelines = anyio.Lock()

    async def start(self) -> None:
        await self.claims.load()
        self.directory.deleted_snapshots = await self.store.run(records.deleted_snapshots)
        for name, row in await self.store.run(records.usage):
            self.usage.take(name, [row])
        nodes = []
        for name, contact, inventory, is_drained in await self.store.run(records.nodes):
            node = await self._node(Contact.model_validate_json(contact))
            node.take(Inventory.model_validate_json(inventory))
            node.is_drained = bool(is_drained)
            nodes.append(self.directory.nodes.setdefault(name, node))
        # Before any node is told a view, which would lack the rest of these.
        await self._follow_tenants()
        await self._attempt(self._serve_ports)
        self.on_change()
        for node in nodes:
            self._look_after(node)
        self.tasks.start_soon(self.ray.run)
        self.tasks.start_soon(self.ingress.run)
        for chore, interval_s in (
            (self._follow_tenants, INTERVAL_S),
            (self._serve_ports, _TIDY_S),
            (self.ingress.follow_certificate, _TIDY_S),
            (self._tidy, _TIDY_S),
        ):
            self.tasks.start_soon(self._repeat, chore, interval_s)
        await self.refresh_all(nodes)
        self.has_started = True

    async def _node(self, contact: Contact) -> RemoteNode:
        return RemoteNode(contact, await to_thread.run_sync(self.identity.dialer, contact))

    async def add(self, contact: Contact) -> str | None:
        """A daemon that has joined, perhaps not for the first time. Returns why not, if not."""
        node = self.directory.nodes.get(contact.name)
        # Its machines' names, and even their tenants' names, may be others' by now.
        if node is None and await self.store.run(records.is_forgotten, contact.name):
            return f"Its daemon is {contact.name}, which has been forgotten. Give it an empty home."
        if node is not None and node.contact.certificate != contact.certificate:
            return f"Its daemon claims to be {contact.name}, which has another key."
        if node is None or node.contact != contact:
            new = await self._node(contact)
            await self.store.run(records.put_node, contact.name, contact.model_dump_json())
            if (node := self.directory.nodes.setdefault(contact.name, new)) is new:
                self.auditor.record("node_joined", {"node": node.name, "address": contact.address})
                self._look_after(node)
            node.contact, node.dialer = contact, new.dialer
            self.on_change()
        if not node.is_reachable:
            with anyio.move_on_after(INTERVAL_S):
                await self.refresh(node)
        return None

    async def forget(self, node: RemoteNode) -> None:
        await self.store.run(records.forget_node, node.name)
        await self.store.flush()
        if self.directory.nodes.pop(node.name, None) is node:
            self._scopes.pop(node.name).cancel()
            self.syncing.pop(node.name).stop()
            del self.audit_copies[node.name]
            self.claims.drop(self.claims.on(node.name))
            self.on_change()

    def _look_after(self, node: RemoteNode) -> None:
        syncing = self.syncing[node.name] = Syncer(self, node)
        copy = self.audit_copies[node.name] = AuditCopy(self.home.node_audits / node.name, node)
        scope = self._scopes[node.name] = anyio.CancelScope()

        def when_reachable(chore: Callable[[], Awaitable[None]]) -> Callable[[], Awaitable[None]]:
            async def guarded() -> None:
                with suppress(NodeLostError):
                    if node.is_reachable and self.has_started:
                        await chore()

            return partial(self._repeat, guarded, INTERVAL_S)

        async def run() -> None:
            try:
                with scope:
                    tidy = partial(self.shipping.tidy, node)
                    await all_of(syncing.run, when_reachable(tidy), when_reachable(copy.catch_up))
            finally:
                node.hang_up()

        self.tasks.start_soon(run)

    def on_change(self) -> None:
        """To anything that the view is made of."""
        nodes = self.directory.nodes.values()
        services = real(Placed(node, each) for node in nodes for each in node.services)
        view = ClusterView(
            nodes=[node.contact for node in nodes],
            ip_addresses=self.ray.ip_addresses,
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
            url=self.ingress.url(LABEL_MARK),
        )
        if view != self.view:
            self.view = view
            for syncing in self.syncing.values():
                syncing.hurry()
        self.ingress.review()
        self.ray.hurry()

    async def prepare(self, node: RemoteNode, tenant: str) -> None:
        """As `Syncer.prepare`."""
        if node.name not in self.syncing:
            raise NodeLostError(was_sent=False)
        await self.syncing[node.name].prepare(tenant)

    async def prepare_to_take(self, node: RemoteNode, tenant: str) -> None:
        """Before it is given a machine or a snapshot."""
        # Without a usable one here, the node might have nothing but `standard` for this tenant.
        await self.policies.current(tenant)
        await self.prepare(node, tenant)
        if tenant in node.refused_tenants:
            raise FirecellError(
                "not_ready",
                "A host of the cluster cannot use your policy. Ask the operator to look at "
                "`firecell cluster status`.",
            )

    async def refresh(self, node: RemoteNode, *, at_once: bool = True) -> bool:
        """As `Syncer.refresh`."""
        return node.name in self.syncing and await self.syncing[node.name].refresh(at_once=at_once)

    async def refresh_all(self, nodes: Iterable[RemoteNode], *, at_once: bool = True) -> None:
        with anyio.move_on_after(_LAGGARD_WAIT_S):
            await all_of(*(partial(self.refresh, node, at_once=at_once) for node in nodes))

    def nodes_of(self, tenant: str) -> list[RemoteNode]:
        return [node for node in self.directory.reachable() if tenant in node.tenants]

    async def open_ingress(self) -> None:
        await open_ingress(self.ingress)
        self.on_change()

    async def _serve_ports(self) -> None:
        if any(node.exposed for node in self.directory.nodes.values()):
            await self.open_ingress()

    async def _follow_tenants(self) -> None:
        """So that an edit binds machines about which no call is made."""
        await self.policies.follow()
        for tenant in {each for node in self.directory.nodes.values() for each in node.tenants}:
            with suppress(FirecellError), self.under_way.call(tenant):
                await self.configs.current(tenant)

    async def _tidy(self) -> None:
        now, config, deleted = time.time(), self._config, self.directory.deleted_snapshots
        await self.store.run(tables.prune_requests, now)
        held = {row.bundle for n in self.directory.nodes.values() for row in n.inventory.snapshots}
        for bundle in [b for b, at in deleted.items() if now - at > _DELETION_KEPT_S]:
            if bundle not in held:
                await self.store.run(records.remove_deleted_snapshot, bundle)
                del deleted[bundle]
        before = now - config.audit_retention_days * 24 * 3600
        await to_thread.run_sync(
            prune_copies, self.home.node_audits, set(self.directory.nodes), before
        )
        await self.auditor.prune(days=config.audit_retention_days, max_mib=config.audit_max_mib)

    async def _repeat(self, chore: Callable[[], Awaitable[None]], interval_s: float) -> None:
        while True:
            await anyio.sleep(interval_s)
            await self._attempt(chore)

    async def _attempt(self, chore: Callable[[], Awaitable[None]]) -> None:
        try:
            await chore()
        except Exception as error:
            is_fault = not isinstance(error, FirecellError | OSError)
            logger.warning("Work in the background failed: %s", error, exc_info=is_fault)
