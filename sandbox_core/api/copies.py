"""Copying between the workspace and a machine. It runs in the client, which has the workspace."""

from typing import Annotated, ClassVar

from pydantic import Field

from sandbox_core.api.base import FilePath, GuestPath, MachineRequest, Result, User
from sandbox_core.api.catalog import tool

MAX_PATTERNS = 100
MAX_PATTERN_CHARS = 500

# A path on the host has the same limits.
_HostPath = GuestPath
Patterns = Annotated[
    list[Annotated[str, Field(max_length=MAX_PATTERN_CHARS)]], Field(max_length=MAX_PATTERNS)
]


class _Copied(Result):
    """Listed paths are relative to the source. Each `more_` counts the rest of its list."""

    files: int
    """How many files and links were written."""
    size_bytes: int
    skipped: list[str]
    """Each as `path (reason)`."""
    more_skipped: int = 0
    deleted: list[str]
    """Gone from the source since an earlier copy, but still at the destination."""
    more_deleted: int = 0
    conflicts: list[str]
    more_conflicts: int = 0
    sanitized: dict[str, int]


class Copied(_Copied):
    untrusted: ClassVar[tuple[str, ...]] = ("skipped", "deleted", "conflicts", "tracked_secrets")

    tracked_secrets: list[str] | None = None
    """What looks secret, and was copied because its repository holds the same."""
    more_tracked_secrets: int = 0


class CopiedOut(_Copied):
    untrusted: ClassVar[tuple[str, ...]] = ("written", "skipped", "deleted", "conflicts")

    written: list[str] = []
    more_written: int = 0


@tool("Copy into a machine", "destructive", "idempotent")
class CopyIn(MachineRequest[Copied], operation="copy_in", in_daemon=False):
    """Copy a file or directory from the host's workspace into a machine. What was changed in the
    machine is kept, and listed in `conflicts`. Skips what git ignores, and untracked secrets.
    """

    source: _HostPath = Field(description="In the workspace; `.` is all of it.")
    destination: GuestPath = Field(
        description="The path that source gets, not its parent. Absolute, or from the user's home."
    )
    include: Patterns = Field([], description="Copy these even if ignored. Gitignore syntax.")
    exclude: Patterns = Field([], description="Also skip these. Gitignore syntax.")
    overwrite: bool = Field(False, description="Replace conflicts, losing the machine's work.")
    user: User = "agent"


@tool("Copy out of a machine", "destructive", "idempotent")
class CopyOut(MachineRequest[CopiedOut], operation="copy_out", in_daemon=False):
    """Copy a file or directory from a machine into the host's workspace. To get a fix back, reverse
    the copy_in with changed_only. A host file that is not as a copy left it is kept, and listed
    in `conflicts`. Never deletes, or writes .git, secrets, or agent, editor or CI settings.
    """

    source: FilePath
    destination: _HostPath = Field(
        description="The path in the workspace that source gets, not its parent."
    )
    changed_only: bool = Field(
        False, description="Only what changed since copy_in and is not ignored; lists `deleted`."
    )
    exclude: Patterns = Field([], description="Skip these. Gitignore syntax.")
    overwrite: bool = Field(False, description="Replace conflicting host files, losing them.")
    user: User = "agent"
