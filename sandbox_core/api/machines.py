"""Making, listing and ending machines."""

import json
import operator
from datetime import datetime
from http import HTTPStatus
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from policies.limits import Boundary
from sandbox_core.api.base import MachineRequest, Name, Request, RequestId, Result
from sandbox_core.api.catalog import AT_CONSOLE, MACHINE, route, tool
from sandbox_core.api.jobs import Env
from sandbox_core.api.networks import Entries

MachineState = Literal["running", "paused", "hibernated", "stopped", "failed", "unreachable"]
Kind = Literal["isolated", "service", "run", "delegated"]

DEFAULT_VCPUS = 1
DEFAULT_MEMORY_MIB = 1024
DEFAULT_DISK_GIB = 8
MAX_LABELS = 64
MAX_LABEL_KEY_CHARS = 128
# Of all keys and values together. Each listing carries them for each machine.
MAX_LABELS_BYTES = 8192


def _check_labels(labels: dict[str, str]) -> dict[str, str]:
    if len(labels) > MAX_LABELS:
        raise ValueError(f"give at most {MAX_LABELS}")
    if not all(0 < len(key) <= MAX_LABEL_KEY_CHARS for key in labels):
        raise ValueError(f"a key must have 1 to {MAX_LABEL_KEY_CHARS} characters")
    if sum(len((key + value).encode()) for key, value in labels.items()) > MAX_LABELS_BYTES:
        raise ValueError(f"they are over {MAX_LABELS_BYTES} bytes; keep large values elsewhere")
    return labels


def _from_query(labels: object) -> object:
    try:
        return json.loads(labels) if isinstance(labels, str) else labels
    except (ValueError, RecursionError):
        raise ValueError('give a JSON object, such as {"team":"search"}') from None


Labels = Annotated[dict[str, str], AfterValidator(_check_labels)]


class MachineInfo(Result):
    machine: str
    state: MachineState
    boundary: Boundary
    backend: Literal["firecracker", "gvisor", "qemu"]
    image: str
    vcpus: int
    memory_mib: int
    disk_gib: int
    egress: list[str]
    egress_ceiling: list[str] | None = None
    # As its creator gave them, and not sanitized.
    labels: dict[str, str] = {}
    created_at: datetime
    # None for a persistent machine.
    expires_at: datetime | None
    persistent: bool = False


@tool("Create an isolated machine", "open_world")
@route("POST", "/v1/machines", status=HTTPStatus.CREATED)
class CreateMachine(Request[MachineInfo], operation="create_isolated_machine"):
    """Create a Linux machine for a task. It shares nothing with the host or other machines, and
    reaches only `egress`. It lasts until destroy_machine or `expires_at`.

    The `base` image is Debian 13 with bash, python3 (a venv is on PATH), node, git, curl, jq and
    ripgrep. `full` adds systemd, Docker (for root) and a C toolchain.
    """

    name: Name | None = Field(None, description="Of a-z, 0-9 and hyphens. Default: generated.")
    image: Name | None = Field(None, description="From list_machines. Default: base.")
    from_snapshot: Name | None = Field(
        None, description="Start as this was saved, with its size and env."
    )
    vcpus: int | None = Field(None, ge=1, le=32, description=f"Default {DEFAULT_VCPUS}.")
    memory_mib: int | None = Field(
        None, ge=256, le=2**20, description=f"Default {DEFAULT_MEMORY_MIB}."
    )
    disk_gib: int | None = Field(None, ge=1, le=1024, description=f"Default {DEFAULT_DISK_GIB}.")
    egress: Entries = Field([], description="As `allow` in set_egress. Default: no network.")
    egress_ceiling: Entries | None = Field(
        None, description="The most that it and its forks may ever reach."
    )
    lifetime_s: int | None = Field(None, ge=1, description="Default: by policy, usually 8 hours.")
    persistent: bool = Field(
        False, description="Never expire, and survive crashes. If policy allows."
    )
    env: Env = Field({}, description="Variables for every command.")
    labels: Labels = Field({}, description="To find it by in list_machines.")
    request_id: RequestId | None = None

    @model_validator(mode="after")
    def _has_one_end(self) -> Self:
        if self.persistent and self.lifetime_s is not None:
            raise ValueError("a persistent machine never expires, so leave out `lifetime_s`")
        return self


class CreateService(CreateMachine, operation="create_service"):
    """For the operator: a machine that the others on its networks can connect to."""


class RunningJob(BaseModel):
    job: str
    command: str
    # Whether the command itself has ended, and it is its background processes that run.
    left_running: bool = Field(False, exclude_if=operator.not_)


class ListedMachine(MachineInfo):
    jobs: list[RunningJob]
    checkpoints: list[str]
    parent: str | None
    service: bool = False
    kind: Kind = Field("isolated", exclude_if=lambda kind: kind == "isolated")
    networks: list[str] = []
    peers: list[str] = []
    # The URL of each exposed port.
    ports: dict[int, str] = {}


class OfferedCredential(BaseModel):
    name: str
    hosts: list[str]
    env: list[str]
    delivery: Literal["proxy", "env"]
    methods: list[str] | None
    paths: list[str] | None


class MachineList(Result):
    machines: list[ListedMachine]
    images: list[str]
    snapshots: list[str]
    credentials: list[OfferedCredential] = []
    egress_ceiling: list[str] = []
    networks: list[str] = []
    limits: dict[str, bool | int | float]


@tool("List machines", "read_only", "idempotent")
@route("GET", "/v1/machines")
class ListMachines(Request[MachineList], operation="list_machines"):
    """List your machines, their jobs and checkpoints, snapshots, and what policy offers."""

    labels: Annotated[Labels, BeforeValidator(_from_query)] = Field(
        {}, description="Only machines with all these."
    )


@route("GET", MACHINE)
class GetMachine(MachineRequest[ListedMachine], operation="get_machine"):
    """One machine, as list_machines gives it."""

    def tool_needed(self) -> str:
        return ListMachines.operation


class MachineResult(Result):
    machine: str


class Extended(MachineResult):
    expires_at: datetime | None


@tool("Extend a machine", "destructive")
@route("POST", f"{MACHINE}/extend")
class ExtendMachine(MachineRequest[Extended], operation="extend_machine"):
    """Set when a machine expires, within limits.max_lifetime_s."""

    lifetime_s: int = Field(ge=1, description="From now.")


@tool("Destroy a machine", "destructive", "idempotent")
@route("DELETE", AT_CONSOLE)
@route("DELETE", MACHINE)
class DestroyMachine(MachineRequest[MachineResult], operation="destroy_machine"):
    """Destroy a machine and its files for good, when the task is done."""

    replace_with: Name | None = Field(None, description="A fork of it, to take its name and URLs.")
