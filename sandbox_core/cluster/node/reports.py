"""What a node tells its front: what it has, what has been used, and its audit log."""

import math
from collections.abc import Collection
from contextlib import suppress

from anyio import to_thread

from sandbox_core.audit.log import AuditLog, Position
from sandbox_core.cluster.inventory import HeldMachine, Inventory
from sandbox_core.cluster.messages import AuditPiece, ReadAudit, Report
from sandbox_core.cluster.node.arrivals import Arrivals
from sandbox_core.cluster.node.departures import Departures, platform_of
from sandbox_core.images import custom
from sandbox_core.machines.registry import Entry
from sandbox_core.operations.base import Daemon
from sandbox_core.operations.daemon import status_of
from sandbox_core.store.tables import UsageRow

_MAX_AUDIT_PIECE_BYTES = 1024 * 1024


class Reports:
    def __init__(self, daemon: Daemon, departures: Departures, arrivals: Arrivals) -> None:
        self._daemon = daemon
        self._departures = departures
        self._arrivals = arrivals
        self._told_inventory: Inventory | None = None
        self._told_usage: set[UsageRow] = set()

    async def next(self, claims: Collection[str], *, whole: bool) -> Report:
        daemon = self._daemon
        platform, images = await to_thread.run_sync(
            lambda: (platform_of(daemon), custom.of_all_tenants(daemon.services.home))
        )
        # With no wait from here on, so that all of it is of one moment.
        inventory = Inventory(
            machines=[self._held(entry) for entry in daemon.registry.entries()],
            snapshots=[
                row._replace(jobs="", egress_ceiling="")
                for row in daemon.saved_states.rows()
                if row.machine_id is None
            ],
            images=images,
            claims=list(claims),
            tickets=[*self._departures.offers, *self._arrivals.fetched],
            departures=self._departures.rows(),
            platform=platform,
            max_awake_memory_mib=daemon.services.capacity.max_awake_mib,
        )
        usage = daemon.services.meter.rows()
        report = Report(
            inventory=inventory if whole or inventory != self._told_inventory else None,
            usage=list(usage if whole else usage - self._told_usage),
            status=status_of(daemon),
        )
        self._told_inventory, self._told_usage = inventory, usage
        return report

    def _held(self, entry: Entry) -> HeldMachine:
        machine, row, network = entry.machine, entry.machine.row, self._daemon.network
        return HeldMachine(
            tenant=row.tenant,
            name=row.name,
            id=row.id,
            ancestors=row.ancestors,
            parent=row.parent,
            manifest=machine.manifest,
            state=machine.state,
            is_awake=machine.guest is not None,
            created_at=row.created_at,
            expires_at=None if row.expires_at == math.inf else row.expires_at,
            reach=entry.link.reach,
            networks=entry.link.networks(),
            labels=[label for label in entry.link.ports.values() if network.find_exposed(label)],
            checkpoints={each.name: each.size_bytes for each in entry.checkpoints()},
            former_nodes=self._arrivals.former_nodes.get(row.id, []),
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
