"""Sandboxes, as E2B's SDKs read them."""

from datetime import UTC, datetime
from typing import Any

from mcp_server.http.e2b import envd
from mcp_server.http.e2b.access import Access
from mcp_server.http.e2b.lifecycle import Found, ends_at
from mcp_server.http.e2b.network import EVERYWHERE
from mcp_server.http.e2b.records import SandboxRecord
from sandbox_core.api.machines import MachineInfo

# `get_host` makes names under it without asking the server. None can resolve, where the SDKs'
# default would send a program's requests to E2B.
DOMAIN = "use-expose-port.invalid"
_NEVER = datetime(9999, 1, 1, tzinfo=UTC)


def state(machine: MachineInfo, record: SandboxRecord) -> str:
    """One that sleeps only because it is idle counts as running, since any call wakes it."""
    works = machine.state in ("running", "paused", "hibernated")
    return "running" if works and not record.is_paused else "paused"


def started_at(record: SandboxRecord) -> datetime:
    return datetime.fromtimestamp(record.started_at, UTC)


def connected(found: Found, access: Access) -> dict[str, Any]:
    record = found.record
    whose = found.principal, record.name, record.machine_id
    return _common(found.machine, record) | {
        "envdAccessToken": access.token_for(*whose),
        "trafficAccessToken": access.traffic_token_for(*whose),
        "domain": DOMAIN,
    }


def listed(machine: MachineInfo, record: SandboxRecord) -> dict[str, Any]:
    end, expires_at = ends_at(machine, record), machine.expires_at
    return _common(machine, record) | {
        "startedAt": started_at(record).isoformat(),
        "endAt": (_NEVER if end is None else datetime.fromtimestamp(end, UTC)).isoformat(),
        "diskSizeMB": machine.disk_gib * 1024,
        "state": state(machine, record),
        "metadata": machine.labels,
        "pausedRetentionSeconds": record.retention_s,
        "expiresAt": expires_at.isoformat() if expires_at and record.is_paused else None,
    }


def detailed(machine: MachineInfo, record: SandboxRecord) -> dict[str, Any]:
    """The rules are those in force, which may be tighter than those that were asked for."""
    on_timeout = "pause" if record.pauses_on_timeout else "kill"
    return listed(machine, record) | {
        "domain": DOMAIN,
        "allowInternetAccess": bool(machine.egress),
        "network": {"allowOut": machine.egress, "denyOut": [str(EVERYWHERE)]},
        "lifecycle": {"autoResume": record.auto_resume, "onTimeout": on_timeout},
    }


def _common(machine: MachineInfo, record: SandboxRecord) -> dict[str, Any]:
    return {
        "sandboxID": machine.machine,
        "templateID": record.template,
        "alias": record.template,
        "clientID": "firecell",
        "envdVersion": envd.VERSION,
        "cpuCount": machine.vcpus,
        "memoryMB": machine.memory_mib,
    }
