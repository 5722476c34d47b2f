"""What a node tells its coordinator: what it has, what has been used, and its audit log."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from anyio import to_thread

from sandbox_core.api.daemon import DaemonStatus
from sandbox_core.audit.log import AuditLog, Position
from sandbox_core.cluster.inventory import Inventory, InventoryMachine
from sandbox_core.cluster.messages import AuditPiece, ReadAudit, SyncReport
from sandbox_core.cluster.node.receiver import TransferReceiver
from sandbox_core.cluster.node.sender import TransferSender, platform_of
from sandbox_core.home import Home
from sandbox_core.images import custom
from sandbox_core.machines.host_network import HostNetwork
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.provisioning.readiness import Readiness
from sandbox_core.machines.registry import Registry
from sandbox_core.machines.saved_states import SavedStates
from sandbox_core.store.tables import UsageRow
from sandbox_core.tenants.meter import Meter

_MAX_AUDIT_PIECE_BYTES = 1024 * 1024


@dataclass(eq=False)
class SyncReports:
    _home: Home
    _registry: Registry
    _saved_states: SavedStates
    _network: HostNetwork
    _readiness: Readiness
    _meter: Meter
    _status: Callable[[], DaemonStatus]
    _sender: TransferSender
    _receiver: TransferReceiver

    def __post_init__(self) -> None:
        self._told_inventory: Inventory | None = None
        self._told_usage: set[UsageRow] = set()

    async def next(self, claims: Collection[str], refused: list[str], *, whole: bool) -> SyncReport:
        platform, images = await to_thread.run_sync(
            lambda: (platform_of(self._readiness), custom.of_all_tenants(self._home))
        )
        # With no wait from here on, so that all of it is of one moment.
        status, usage = self._status(), self._meter.rows()
        inventory = Inventory(
            machines=[self._describe(machine) for machine in self._registry.machines()],
            snapshots=[
                row._replace(jobs="", egress_ceiling="")
                for row in self._saved_states.rows()
                if row.machine_id is None
            ],
            images=images,
            claims=list(claims),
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
