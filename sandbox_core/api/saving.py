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
from sandbox_core.api.catalog import AT_CONSOLE, MACHINE, route, tool
from sandbox_core.api.jobs import FileChanges
from sandbox_core.api.machines import ListMachines, MachineState

_NEW_NAME = "New, of a-z, 0-9 and hyphens."
# No checkpoint can have this name.
COPY_IN = "copy_in"


class Forks(Result):
    machines: list[str]
    parent: str


@tool("Fork a machine")
@route("POST", f"{MACHINE}/forks", status=HTTPStatus.CREATED)
class Fork(MachineRequest[Forks], operation="fork_before_risky_op"):
    """Make live copies of a machine, with its files and processes, in a moment: for something
    risky, or attempts side by side. Destroy those that you do not keep.
    """

    name: Name | None = Field(None, description="For the copy. Several get -1, -2...")
    count: int = Field(1, ge=1, le=1000, description="Default 1.")
    request_id: RequestId | None = None


class CheckpointResult(Result):
    machine: str
    name: str


@tool("Save a checkpoint")
@route("POST", f"{MACHINE}/checkpoints", status=HTTPStatus.CREATED)
class Checkpoint(MachineRequest[CheckpointResult], operation="checkpoint"):
    """Save a machine's files and processes for restore_checkpoint. It runs on. To undo one
    command, exec's `rollback` is simpler.
    """

    name: Name = Field(description=_NEW_NAME)


@tool("Restore a checkpoint", "destructive", "idempotent")
@route("POST", f"{AT_CONSOLE}/checkpoints/{{name}}/restore")
@route("POST", f"{MACHINE}/checkpoints/{{name}}/restore")
class RestoreCheckpoint(MachineRequest[CheckpointResult], operation="restore_checkpoint"):
    """Put a machine, even a crashed one, back to a checkpoint. All that it did since is lost, but
    every checkpoint stays.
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
@route("GET", f"{AT_CONSOLE}/diff")
@route("GET", f"{MACHINE}/diff")
class DiffMachine(MachineRequest[Diff], operation="diff_machine"):
    """List a machine's added, modified and deleted files. With `path`, also get its patch."""

    since: Annotated[str, AfterValidator(_check_since)] | None = Field(
        None, description=f"`{COPY_IN}`, or a checkpoint. Default: its creation or fork."
    )
    path: GuestPath | None = Field(None, description="Absolute, or from /home/agent.")


class SavedResult(Result):
    name: str


@tool("Save a snapshot")
@route("POST", f"{MACHINE}/snapshots", status=HTTPStatus.CREATED)
class SaveSnapshot(MachineRequest[SavedResult], operation="save_snapshot"):
    """Save a machine, say with a toolchain installed, for `from_snapshot` in
    create_isolated_machine. It stays until delete_saved_state.
    """

    name: Name = Field(description=_NEW_NAME)


@tool("Delete a saved state", "destructive", "idempotent")
@route("DELETE", f"{MACHINE}/checkpoints/{{name}}", name="delete_checkpoint")
@route("DELETE", "/v1/snapshots/{name}", name="delete_snapshot")
class DeleteSavedState(Request[SavedResult], operation="delete_saved_state"):
    """Delete a snapshot or checkpoint. Machines from it live on."""

    name: Name = Field(description="The snapshot or checkpoint.")
    machine: Name | None = Field(None, description="For a checkpoint: its machine.")


class Suspended(Result):
    machine: str
    state: MachineState


@tool("Suspend a machine", "idempotent")
@route("POST", f"{AT_CONSOLE}/suspend")
@route("POST", f"{MACHINE}/suspend")
class SuspendMachine(MachineRequest[Suspended], operation="suspend_machine"):
    """Pause a machine. Any use wakes it. It still expires."""

    hibernate: bool = Field(False, description="Save it to disk, freeing its memory.")


@route("POST", f"{AT_CONSOLE}/pause")
class PauseMachine(MachineRequest[Suspended], operation="pause_machine"):
    """For a person: suspend a machine so that no use wakes it."""

    def tool_needed(self) -> str:
        return SuspendMachine.operation


@route("POST", f"{AT_CONSOLE}/resume")
class ResumeMachine(MachineRequest[Suspended], operation="resume_machine"):
    """Wake a machine. It ends a person's pause if the caller ranks as high as they did."""

    def tool_needed(self) -> str:
        return SuspendMachine.operation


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
