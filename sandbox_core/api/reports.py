"""Usage, and what the console shows. These are not tools."""

from typing import Annotated, Any

from pydantic import BaseModel, Field

from policies.limits import Boundary
from sandbox_core.api.base import MachineRequest, Request, Result
from sandbox_core.api.catalog import route
from sandbox_core.api.machines import ListedMachine, MachineState

CONSOLE = "console"

Month = Annotated[
    str,
    Field(pattern=r"^[0-9]{4}-(0[1-9]|1[0-2])$", description="As 2030-01, in UTC. Default: this."),
]


class Holdings(BaseModel):
    machines: int
    awake_machines: int
    vcpus: int
    memory_mib: int
    disk_gib: int
    saved_states: int
    saved_bytes: int


class Usage(Result):
    """Hours count while a machine is running or paused, and not while it is hibernated."""

    tenant: str
    month: str
    machine_hours: float
    vcpu_hours: float
    memory_gib_hours: float
    machines_created: int
    commands: int
    uploaded_bytes: int
    now: Holdings
    limits: dict[str, bool | int | float]


@route("GET", "/v1/usage")
class GetUsage(Request[Usage], operation="get_usage"):
    """What the tenant has used in a month, what it holds now, and its limits."""

    audited = False

    month: Month | None = None


class UsageList(Result):
    tenants: list[Usage]


class ListUsage(Request[UsageList], operation="list_usage"):
    """For the operator: every tenant that has a machine or a snapshot, or had any use."""

    audited = False

    month: Month | None = None


class ShownMachine(ListedMachine):
    machine_id: str
    # The nearest of those that it was forked from, among the machines shown.
    ancestor_id: str | None


class ShownService(BaseModel):
    machine: str
    state: MachineState
    boundary: Boundary


class Overview(Result):
    tenant: str
    machines: list[ShownMachine]
    services: list[ShownService]
    usage: Usage | None


@route("GET", "/console/overview")
class GetOverview(Request[Overview], operation="get_overview"):
    audited = False

    def tool_needed(self) -> str:
        return CONSOLE


class Timeline(Result):
    machine_id: str
    read_at: float
    records: list[dict[str, Any]]
    """Of the audit log, oldest first, with their texts sanitized."""


@route("GET", "/console/machines/{machine}/timeline")
class GetTimeline(MachineRequest[Timeline], operation="get_timeline"):
    audited = False

    # The last record's `hash` and the `read_at` of an earlier result, to get only what is new.
    after: str = Field("", max_length=64)
    read_at: float = 0

    def tool_needed(self) -> str:
        return CONSOLE
