"""Forks, checkpoints, snapshots and suspending."""

from datetime import datetime
from http import HTTPStatus
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from sandbox_core.api.base import (
    GuestPath,
    MachineRequest,
    Name,
    Request,
    RequestId,
    Result,
    check_name,
)
from sandbox_core.api.catalog import MACHINE, route, tool
from sandbox_core.api.jobs import FileChanges
from sandbox_core.api.machines import ListMachines, MachineState

_NEW_NAME = "A new name: lower-case letters, digits and hyphens."
# No checkpoint can have this name.
COPY_IN = "copy_in"


class Forks(Result):
    machines: list[str]
    parent: str


@tool("Fork a machine")
@route("POST", f"{MACHINE}/forks", status=HTTPStatus.CREATED)
class Fork(MachineRequest[Forks], operation="fork_before_risky_op"):
    """Make live copies of a machine, with its files, memory and running processes, in a moment.
    Try something risky in a copy, or several attempts side by side; the original does not change.
    Destroy the copies that you do not keep.
    """

    name: Name | None = Field(None, description="For the copy. Several get `-1`, `-2` and so on.")
    count: int = Field(1, ge=1, le=1000, description="Default 1.")
    request_id: RequestId | None = None


class CheckpointResult(Result):
    machine: str
    name: str


@tool("Save a checkpoint")
@route("POST", f"{MACHINE}/checkpoints", status=HTTPStatus.CREATED)
class Checkpoint(MachineRequest[CheckpointResult], operation="checkpoint"):
    """Save a machine as it is now, files, memory and processes, so that restore_checkpoint can go
    back to it. The machine runs on. To undo one command, exec's `rollback` is simpler.
    """

    name: Name = Field(description=_NEW_NAME)


@tool("Restore a checkpoint", "destructive", "idempotent")
@route("POST", f"{MACHINE}/checkpoints/{{name}}/restore")
class RestoreCheckpoint(MachineRequest[CheckpointResult], operation="restore_checkpoint"):
    """Put a machine back as it was at a checkpoint, even one that has crashed. All that it did
    since is lost, but every checkpoint stays and can be restored again.
    """

    name: Name = Field(description="The checkpoint.")


class Diff(Result):
    untrusted = ("files", "patch")

    files: FileChanges
    patch: str | None = None
    sanitized: dict[str, int]


def _check_since(since: str) -> str:
    return since if since == COPY_IN else check_name(since)


@tool("Show what changed", "read_only", "idempotent")
@route("GET", f"{MACHINE}/diff")
class DiffMachine(MachineRequest[Diff], operation="diff_machine"):
    """List the files that were added, modified or deleted in a machine. With `path`, also get a
    unified patch of that file or directory.
    """

    since: Annotated[str, AfterValidator(_check_since)] | None = Field(
        None, description=f"`{COPY_IN}`, or a checkpoint. Default: its creation or fork."
    )
    path: GuestPath | None = Field(None, description="Absolute, or from /home/agent.")


class SavedResult(Result):
    name: str


@tool("Save a snapshot")
@route("POST", f"{MACHINE}/snapshots", status=HTTPStatus.CREATED)
class SaveSnapshot(MachineRequest[SavedResult], operation="save_snapshot"):
    """Save a machine as a starting point that outlives it: install a toolchain once, then pass
    `from_snapshot` to create_isolated_machine. It stays until delete_saved_state.
    """

    name: Name = Field(description=_NEW_NAME)


@tool("Delete a saved state", "destructive", "idempotent")
@route("DELETE", f"{MACHINE}/checkpoints/{{name}}", name="delete_checkpoint")
@route("DELETE", "/v1/snapshots/{name}", name="delete_snapshot")
class DeleteSavedState(Request[SavedResult], operation="delete_saved_state"):
    """Delete a snapshot or a checkpoint. Machines that came from it are not affected."""

    name: Name = Field(description="The snapshot or checkpoint.")
    machine: Name | None = Field(None, description="For a checkpoint: its machine.")


class Suspended(Result):
    machine: str
    state: MachineState


@tool("Suspend a machine", "idempotent")
@route("POST", f"{MACHINE}/suspend")
class SuspendMachine(MachineRequest[Suspended], operation="suspend_machine"):
    """Stop a machine's processes where they are. Any later use wakes it. It still expires."""

    hibernate: bool = Field(False, description="Save it to disk, so that it takes no memory.")


class ResumeMachine(MachineRequest[Suspended], operation="resume_machine"):
    """Not a tool: any use wakes a machine."""


class SnapshotInfo(BaseModel):
    name: str
    image: str
    vcpus: int
    memory_mib: int
    disk_gib: int
    size_bytes: int
    created_at: datetime


class SnapshotList(Result):
    snapshots: list[SnapshotInfo]


@route("GET", "/v1/snapshots")
class ListSnapshots(Request[SnapshotList], operation="list_snapshots"):
    """List the snapshots, with their sizes."""

    def tool_needed(self) -> str:
        return ListMachines.operation
