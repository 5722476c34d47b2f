"""For the operator and the servers. These are not tools, and no route leads straight to them."""

from sandbox_core.api.base import MachineRequest, Request, Result
from sandbox_core.api.trees import MachineIdentity


class DaemonStatus(Result):
    machines: int
    pooled: int
    readiness: str
    # Of the machines that are not hibernated, and the most that this host lets that be.
    awake_memory_mib: int
    max_awake_memory_mib: int
    audit_is_failing: bool
    # The engine of its new machines, once it has chosen one.
    backend: str | None = None


class GetStatus(Request[DaemonStatus], operation="get_status"):
    audited = False


class IdentifyMachine(MachineRequest[MachineIdentity], operation="identify_machine"):
    audited = False


class RemoveTenant(Request[Result], operation="remove_tenant"):
    """Ends its calls, and removes its machines, snapshots, images, templates, CA and usage."""
