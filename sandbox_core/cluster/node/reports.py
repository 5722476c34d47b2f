"""What a node tells its coordinator: what it has, what has been used, and its audit log."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass

from anyio import to_thread

from sandbox_core.audit.log import AuditLog, Position
from sandbox_core.cluster.inventory import Inventory, InventoryMachine
from sandbox_core.cluster.messages import AuditPiece, ReadAudit, Sync, SyncReport
from sandbox_core.cluster.node.node import Node
from sandbox_core.cluster.node.receiver import TransferReceiver, platform_of
from sandbox_core.cluster.node.sender import TransferSender
from sandbox_core.cluster.node.tenant_configs import ReceivedConfigs
from sandbox_core.daemon.call import Call
from sandbox_core.daemon.handlers.reports import HostReports
from sandbox_core.home import Home
from sandbox_core.images import custom
from sandbox_core.machines.host_network import HostNetwork
from sandbox_core.machines.machine import Machine
from sandbox_core.store.tables import UsageRow

_MAX_AUDIT_PIECE_BYTES = 1024 * 1024


@dataclass(eq=False)
class SyncReports:
    _node: Node
    _configs: ReceivedConfigs
    _home: Home
    _host: HostReports
    _network: HostNetwork
    _sender: TransferSender
    _receiver: TransferReceiver

    def __post_init__(self) -> None:
        self._told_inventory: Inventory | None = None
        self._told_usage: set[UsageRow] = set()

    async def sync(self, call: Call, request: Sync) -> SyncReport:
        states, accept = self._host.saved_states, self._configs.accept
        async with self._node.changing:
            self._node.check_member()
            # First, since the rest may need the room.
            for row in [row for row in states.rows if row.bundle in request.deleted]:
                await states.remove(row)
            refused = [t for t, config in request.configs.items() if not await accept(t, config)]
            if request.view is not None:
                await self._node.take_view(request.view)
            self._host.meter.machine_s_elsewhere = request.machine_s_elsewhere
            return await self._report(refused, whole=request.whole)

    async def read_audit(self, call: Call, request: ReadAudit) -> AuditPiece:
        return await to_thread.run_sync(read_audit, self._host.auditor.log, request)

    async def _report(self, refused: list[str], *, whole: bool) -> SyncReport:
        platform, images = await to_thread.run_sync(
            lambda: (platform_of(self._host.readiness), custom.of_all_tenants(self._home))
        )
        # With no wait from here on, so that all of it is of one moment.
        status, usage = self._host.status(), self._host.meter.rows()
        inventory = Inventory(
            machines=[self._describe(machine) for machine in self._host.registry.machines()],
            snapshots=[
                row._replace(jobs="", egress_ceiling="", env="")
                for row in self._host.saved_states.rows
                if row.machine_id is None
            ],
            images=images,
            claims=list(self._node.claims),
            tickets=[*self._sender.offers, *self._receiver.fetched],
            handovers=self._sender.rows(),
            platform=platform,
            max_awake_memory_mib=status.max_awake_memory_mib,
        )
        report = SyncReport(
            inventory=inventory if whole or inventory != self._told_inventory else None,
            usage=list(usage if whole else usage - self._told_usage),
            status=status,
            refused_tenants=refused,
        )
        self._told_inventory, self._told_usage = inventory, usage
        return report

    def _describe(self, machine: Machine) -> InventoryMachine:
        row, network = machine.row, self._network
        return InventoryMachine(
            tenant=row.tenant,
            name=row.name,
            id=row.id,
            ancestors=row.ancestors,
            parent=row.parent,
            manifest=machine.supervisor.manifest,
            state=machine.lifecycle.shown_state,
            is_awake=machine.supervisor.guest is not None,
            created_at=row.created_at,
            expires_at=None if row.expires_at == math.inf else row.expires_at,
            permissions=machine.network.permissions,
            networks=machine.network.networks(),
            labels=[
                label for label in machine.network.ports.values() if network.find_exposed(label)
            ],
            checkpoints={each.name: each.size_bytes for each in machine.checkpoints()},
            former_nodes=self._receiver.former_nodes.get(row.id, []),
            own_labels=json.loads(row.labels),
        )


def read_audit(log: AuditLog, request: ReadAudit) -> AuditPiece:
    """Blocks."""
    first = next((path.name for path in log.segments()), "")
    if first and request.segment >= first and _tail(log, request) != request.tail:
        return AuditPiece(first_segment=first, has_diverged=True, segment="", data=b"")
    segment, data = "", bytearray()
    for line, position in log.read(Position(request.segment, request.offset_bytes)):
        if data and (position.segment != segment or len(data) > _MAX_AUDIT_PIECE_BYTES):
            break
        segment = position.segment
        data += line + b"\n"
    return AuditPiece(first_segment=first, has_diverged=False, segment=segment, data=bytes(data))


def _tail(log: AuditLog, request: ReadAudit) -> bytes:
    with suppress(FileNotFoundError), (log.directory / request.segment).open("rb") as file:
        file.seek(max(0, request.offset_bytes - len(request.tail)))
        return file.read(len(request.tail))
    return b""
