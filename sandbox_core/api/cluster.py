"""What the operator asks of a coordinator. These are not tools, and no route leads to them."""

from typing import Literal

from pydantic import BaseModel

from sandbox_core.api.base import Name, Request, Result

# `outside_ray`: its daemon answers, but Ray does not list it, so it gets no new machines.
NodeState = Literal["ready", "setting_up", "drained", "outside_ray", "unreachable"]


class NodeStatus(BaseModel):
    node: str
    address: str
    state: NodeState
    backend: str | None
    # Each as TENANT/NAME.
    machines: list[str]
    snapshots: list[str]
    awake_memory_mib: int
    max_awake_memory_mib: int


class ClusterStatus(Result):
    ray_is_reachable: bool
    nodes: list[NodeStatus]


class GetCluster(Request[ClusterStatus], operation="get_cluster"):
    audited = False


class Drained(Result):
    """By TENANT/NAME: the node to which each machine went, or why it could not."""

    moved: dict[str, str]
    left: dict[str, str]


class DrainNode(Request[Drained], operation="drain_node"):
    name: Name


class UndrainNode(Request[Result], operation="undrain_node"):
    name: Name


class ForgetNode(Request[Result], operation="forget_node"):
    name: Name
