"""Usage, and what the console shows. These are not tools."""

from typing import Annotated, Any

from pydantic import BaseModel, Field

from policies.limits import Boundary
from policies.network.permissions import NetworkPermissions
from sandbox_core.api.base import OPERATORS_CONSOLE, MachineRequest, Name, Request, Result
from sandbox_core.api.catalog import AT_CONSOLE, route
from sandbox_core.api.jobs import JobStatus, ReadJob, SendToJob
from sandbox_core.api.machines import DestroyMachine, Kind, ListedMachine, MachineState
from sandbox_core.api.saving import DiffMachine, RestoreCheckpoint, SuspendMachine

CONSOLE = "console"
# Those of the two kinds of console token, which work only on the console's routes.
VIEWERS_TOOLS: tuple[str, ...] = (
    OPERATORS_CONSOLE,
    CONSOLE,
    ReadJob.operation,
    DiffMachine.operation,
)
OPERATORS_TOOLS = VIEWERS_TOOLS + tuple(
    each.operation for each in (SendToJob, SuspendMachine, RestoreCheckpoint, DestroyMachine)
)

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


def kind_of(permissions: NetworkPermissions) -> Kind:
    if permissions.service:
        return "service"
    if permissions.delegator is not None:
        return "delegated"
    return "isolated" if permissions.run is None else "run"


class ShownMachine(ListedMachine):
    machine_id: str
    # The nearest of those that it was forked from, among the machines shown.
    ancestor_id: str | None
    # The one that it was forked from, which may have been destroyed.
    parent_id: str | None = None
    # Here it is never left out.
    kind: Kind = "isolated"
    # The `Rank` of the person who has paused it, or 0.
    pause_rank: int = 0


class ClosedMachine(BaseModel):
    """A service or a run, to a caller whose quota it counts in and who may not look inside."""

    machine: str
    state: MachineState
    boundary: Boundary
    kind: Kind


class Overview(Result):
    tenant: str
    machines: list[ShownMachine]
    closed: list[ClosedMachine] = []
    usage: Usage | None
    # The caller's own, so that the page offers only what will work.
    tools: tuple[str, ...] | None = None
    rank: int = 0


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
    has_earlier: bool = False
    """Whether more of those that were asked for come before these."""


@route("GET", f"{AT_CONSOLE}/timeline")
class GetTimeline(MachineRequest[Timeline], operation="get_timeline"):
    audited = False

    # The last record's `hash` and the `read_at` of an earlier result, to get only what is new.
    after: str = Field("", max_length=64)
    read_at: float = 0
    # The `hash` and `time` of a record, to get those before it.
    before: str = Field("", max_length=64)
    before_time: str = Field("", max_length=64)
    # The id of a machine that this one was forked from, to get that one's records instead.
    ancestor: str = Field("", max_length=64)

    def tool_needed(self) -> str:
        return CONSOLE


class ShownOutput(Result):
    untrusted = ("stdout", "stderr")

    status: JobStatus
    is_live: bool
    """Whether more may come."""
    has_terminal: bool
    size_bytes: int
    # None if they are as the caller has seen them, or cannot be read now.
    stdout: str | None = None
    stderr: str | None = None


@route("GET", f"{AT_CONSOLE}/jobs/{{job}}/output")
class ShowOutput(MachineRequest[ShownOutput], operation="show_output"):
    """A job's sanitized output. This never wakes its machine, and the job never waits for it."""

    audited = False

    job: Name
    # The `size_bytes` of an earlier result.
    seen_bytes: int | None = None
    # For a terminal: each line that was ever printed, instead of what is left on its screen.
    as_log: bool = False

    def tool_needed(self) -> str:
        return ReadJob.operation


@route("POST", f"{AT_CONSOLE}/jobs/{{job}}/stop")
class StopJob(MachineRequest[Result], operation="stop_job"):
    """Kill a job and its children. In a paused machine, that happens when it is resumed."""

    job: Name

    def tool_needed(self) -> str:
        return SendToJob.operation
