"""What a coordinator asks of a node, besides the calls that it forwards."""

from typing import Annotated, Generic, Literal

from pydantic import BaseModel, Field

from sandbox_core.api.base import Data, MachineName, Name, Request, Result, ResultT
from sandbox_core.api.daemon import DaemonStatus
from sandbox_core.api.saving import Fork, Forks
from sandbox_core.cluster.inventory import Inventory
from sandbox_core.store.tables import UsageRow

LABEL_MARK = "{label}"

# Of an audit log. It becomes the name of a file.
Segment = Annotated[str, Field(pattern=r"^([0-9]{16}\.jsonl)?$")]


class Contact(Result):
    """How to reach a node, and to know it."""

    name: Name
    address: str
    certificate: str


class NodeRequest(Request[ResultT], Generic[ResultT]):
    """Only the operator may send one, and a coordinator counts as that."""

    audited = False


class JoinCluster(NodeRequest[Contact], operation="join_cluster"):
    """This one comes from a Ray actor, on the daemon's socket. Safe to repeat."""

    coordinator_certificate: str
    ip_address: str


class TenantConfig(BaseModel, frozen=True):
    policy: Data = Field(repr=False)
    # The key and certificate of the proxy, so that a machine trusts it on every node.
    authority: Data = Field(repr=False)


class PlacedService(BaseModel, frozen=True):
    tenant: str
    name: str
    machine_id: str
    networks: tuple[str, ...]
    node: str


class ClusterView(BaseModel):
    """The rest of the cluster. A node stores it, so fields can only be added."""

    nodes: list[Contact] = []
    # Of all of Ray's hosts, with a daemon or not. Empty if the coordinator has yet to reach Ray.
    ip_addresses: list[str] = []
    services: list[PlacedService] = []
    # That of an exposed port, with LABEL_MARK for its label.
    url: str | None = None


class SyncReport(Result):
    """Unless the whole was asked for, it has only what has changed since the last one."""

    inventory: Inventory | None
    usage: list[UsageRow]
    status: DaemonStatus
    # The tenants whose config it could not put in force. It refuses them until it has.
    refused_tenants: list[str] = []


class Sync(NodeRequest[SyncReport], operation="sync"):
    """`configs` and `view` are sent only when they have changed."""

    whole: bool
    configs: dict[Name, TenantConfig]
    view: ClusterView | None = None
    machine_s_elsewhere: dict[str, float]
    # The bundles of snapshots that were deleted on another node.
    deleted: list[str]


class AuditPiece(Result):
    first_segment: Segment
    # Whether the log no longer has the `tail` there, as after a power cut.
    has_diverged: bool
    segment: Segment
    data: Data


class ReadAudit(NodeRequest[AuditPiece], operation="read_audit"):
    segment: Segment
    offset_bytes: int = Field(ge=0)
    # What the coordinator's copy has just before that.
    tail: Data


class WakePort(NodeRequest[Result], operation="wake_port"):
    """Wake the machine of an exposed port."""

    label: str


class Offered(Result):
    was_running: bool = False


class OfferTransfer(NodeRequest[Offered], operation="offer_transfer"):
    """Offer a machine or a snapshot to the node that shows `ticket`, until `EndTransfer`."""

    ticket: str
    kind: Literal["machine", "snapshot"]
    name: Name


class ForkStep(Request[ResultT], Generic[ResultT]):
    """Half of a fork onto another node. It is sent as the caller, so their limits bind it."""

    audited = False
    ticket: str

    def tool_needed(self) -> str:
        return Fork.operation


class OfferForks(ForkStep[Result], operation="offer_forks"):
    machine: MachineName


class StartForks(ForkStep[Forks], operation="start_forks"):
    pass


class FetchTransfer(NodeRequest[Result], operation="fetch_transfer"):
    """Bring a transfer's files to this node. Nothing is on record until it is committed."""

    ticket: str
    source: Contact


class HandOver(NodeRequest[Result], operation="hand_over"):
    ticket: str
    node: str


class Committed(Result):
    is_committed: bool


class CommitTransfer(NodeRequest[Committed], operation="commit_transfer"):
    """Take in what has been fetched. Safe to repeat, and its first answer stands for ever."""

    ticket: str


class EndTransfer(NodeRequest[Result], operation="end_transfer"):
    """Drop all that is kept for a ticket. A handed-over machine waits for `is_committed`."""

    ticket: str
    is_committed: bool | None = None
