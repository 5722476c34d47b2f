"""What the coordinator and its Ray driver say to each other: a line of JSON, and one in answer."""

from pydantic import BaseModel

from sandbox_core.cluster.messages import Contact

# vCPUs, and memory in MiB.
Load = tuple[int, int]


class RayQuestion(BaseModel):
    # Of the awake machines, by Ray's id for their host. Ray is made to count them first.
    loads: dict[str, Load]
    # The hosts on which to have a daemon join.
    join: list[str] = []
    # If set, Ray is asked for room for this: among the first list of hosts, then the next.
    wanted: Load | None = None
    among: list[list[str]] = []


class RayHost(BaseModel):
    id: str
    ip_address: str
    is_alive: bool


class JoinResult(BaseModel):
    # The daemon that has joined, or why none did.
    outcome: Contact | str
    # The host's public ones, on all its interfaces.
    ip_addresses: list[str] = []


class RayAnswer(BaseModel):
    # With one, the driver ends.
    problem: str | None = None
    hosts: list[RayHost] = []
    # By host.
    joined: dict[str, JoinResult] = {}
    placed_on: str | None = None
