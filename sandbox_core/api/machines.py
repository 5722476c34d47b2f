"""Making, listing and ending machines."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from sandbox_core.api.base import MachineName, Name, Request, RequestId, Result

MachineState = Literal["running", "paused", "hibernated", "stopped", "failed"]

DEFAULT_VCPUS = 1
DEFAULT_MEMORY_MIB = 1024
DEFAULT_DISK_GIB = 8


class MachineInfo(Result):
    machine: str
    state: MachineState
    boundary: Literal["kvm", "emulated"]
    backend: Literal["firecracker", "qemu"]
    image: str
    vcpus: int
    memory_mib: int
    disk_gib: int
    egress: list[str]
    expires_at: datetime


class CreateMachine(Request[MachineInfo], operation="create_isolated_machine"):
    """Create a Linux microVM of your own for a task. It has its own kernel, shares nothing with
    the host or other machines, and has no network access. It lasts until `destroy_machine` or
    `expires_at`, also between conversations.

    The `base` image is Debian 13 with bash, python3 (a venv is on PATH), git, curl, jq and
    ripgrep.
    """

    name: Name | None = Field(
        None, description="Lower-case letters, digits and hyphens. Default: a generated name."
    )
    image: Name | None = Field(None, description="One of `images` in list_machines. Default: base.")
    from_snapshot: Name | None = Field(
        None, description="Start as this snapshot was saved, with its image and size."
    )
    vcpus: int | None = Field(None, ge=1, le=32, description=f"Default {DEFAULT_VCPUS}.")
    memory_mib: int | None = Field(
        None, ge=256, le=2**20, description=f"At least 256. Default {DEFAULT_MEMORY_MIB}."
    )
    disk_gib: int | None = Field(None, ge=1, le=1024, description=f"Default {DEFAULT_DISK_GIB}.")
    lifetime_s: int | None = Field(
        None, ge=1, description="When to destroy it, from now. Default: by policy, usually 8 hours."
    )
    request_id: RequestId | None = None


class RunningJob(BaseModel):
    job: str
    command: str


class ListedMachine(MachineInfo):
    jobs: list[RunningJob]
    checkpoints: list[str]
    parent: str | None


class MachineList(Result):
    machines: list[ListedMachine]
    images: list[str]
    snapshots: list[str]
    credentials: list[str] = []
    egress_ceiling: list[str] = []
    limits: dict[str, int | bool]


class ListMachines(Request[MachineList], operation="list_machines"):
    """List your machines with their jobs and checkpoints, and your snapshots, images and limits."""


class MachineResult(Result):
    machine: str


class DestroyMachine(Request[MachineResult], operation="destroy_machine"):
    """Destroy a machine with its processes and files, for good. Do this when the task is done."""

    machine: MachineName
