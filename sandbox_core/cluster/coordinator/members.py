"""The cluster's nodes: their joining and leaving, and the work that is done for each."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio
from anyio import to_thread

from sandbox_core.audit.auditor import Auditor
from sandbox_core.cluster.coordinator import records
from sandbox_core.cluster.coordinator.audit_copy import AuditCopy
from sandbox_core.cluster.coordinator.claims import OpenClaims
from sandbox_core.cluster.coordinator.directory import Directory
from sandbox_core.cluster.coordinator.migrator import Migrator
from sandbox_core.cluster.coordinator.remote_node import NodeLostError, RemoteNode, refresh_all
from sandbox_core.cluster.coordinator.syncer import INTERVAL_S, Syncer
from sandbox_core.cluster.identity import TlsIdentity
from sandbox_core.cluster.inventory import Inventory
from sandbox_core.cluster.messages import Contact
from sandbox_core.concurrency.tasks import Background, Work
from sandbox_core.errors import FirecellError
from sandbox_core.store import Store

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Members:
    _identity: TlsIdentity
    _audit_directory: Path
    _directory: Directory
    _claims: OpenClaims
    _syncer: Syncer
    _migrator: Migrator
    _store: Store
    _auditor: Auditor
    _background: Background

    def __post_init__(self) -> None:
        # These two are by the name of their node.
        self.audit_copies: dict[str, AuditCopy] = {}
        self._scopes: dict[str, anyio.CancelScope] = {}
        self._has_started = False
        # In turns, so that consoles leave a thread for other work.
        self.reading_audit_copies = anyio.Lock()

    async def load(self) -> None:
        for name, contact, inventory, is_drained in await self._store.run(records.nodes):
            node = await self._node(Contact.model_validate_json(contact))
            node.take(Inventory.model_validate_json(inventory))
            node.is_drained = bool(is_drained)
            self._directory.nodes[name] = node

    async def start(self) -> None:
        nodes = list(self._directory.nodes.values())
        for node in nodes:
            self._look_after(node)
        await refresh_all(nodes)
        self._has_started = True

    async def _node(self, contact: Contact) -> RemoteNode:
        return RemoteNode(contact, await to_thread.run_sync(self._identity.dialer, contact))

    async def add(self, contact: Contact) -> str | None:
        """A daemon that has joined, perhaps not for the first time. Returns why not, if not."""
        node = self._directory.nodes.get(contact.name)
        # Its machines' names, and even their tenants' names, may be others' by now.
        if node is None and await self._store.run(records.is_forgotten, contact.name):
            return f"Its daemon is {contact.name}, which has been forgotten. Give it an empty home."
        if node is not None and node.contact.certificate != contact.certificate:
            return f"Its daemon claims to be {contact.name}, which has another key."
        if node is None or node.contact != contact:
            new = await self._node(contact)
            await self._store.run(records.put_node, contact.name, contact.model_dump_json())
            if (node := self._directory.nodes.setdefault(contact.name, new)) is new:
                self._auditor.record("node_joined", {"node": node.name, "address": contact.address})
                self._look_after(node)
            node.contact, node.dialer = contact, new.dialer
            self._directory.announce_change()
        if not node.is_reachable:
            with anyio.move_on_after(INTERVAL_S):
                await node.refresh()
        return None

    async def forget(self, node: RemoteNode) -> None:
        await self._store.run(records.forget_node, node.name)
        await self._store.flush()
        if self._directory.nodes.pop(node.name, None) is node:
            self._scopes.pop(node.name).cancel()
            del self.audit_copies[node.name]
            self._claims.drop(self._claims.on(node.name))
            self._directory.announce_change()

    def _look_after(self, node: RemoteNode) -> None:
        copy = self.audit_copies[node.name] = AuditCopy(self._audit_directory / node.name, node)
        scope = self._scopes[node.name] = anyio.CancelScope()

        async def if_reachable(chore: Work) -> None:
            try:
                with suppress(NodeLostError):
                    if node.is_reachable and self._has_started:
                        await chore()
            except (FirecellError, OSError) as error:
                logger.warning("Work for the node %s failed: %s", node.name, error)

        async def run() -> None:
            with scope:
                async with anyio.create_task_group() as tasks:
                    for chore in (partial(self._migrator.recover, node), copy.catch_up):
                        Background(tasks).repeat(partial(if_reachable, chore), INTERVAL_S)
                    await self._syncer.run(node)

        self._background.start_soon(run)
