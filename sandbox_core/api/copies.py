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
BranchName = Annotated[str, Field(min_length=1, max_length=200)]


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
    untrusted: ClassVar[tuple[str, ...]] = (
        "commits",
        "protected",
        "written",
        "skipped",
        "deleted",
        "conflicts",
    )

    written: list[str] = []
    more_written: int = 0
    branch: str | None = None
    commits: list[str] | None = None
    """Those that the branch gained, newest first, each as its id and its subject."""
    more_commits: int = 0
    protected: list[str] | None = None
    """What the branch changes, and a copy of files would have refused."""
    more_protected: int = 0


@tool("Copy into a machine", "destructive", "idempotent")
class CopyIn(MachineRequest[Copied], operation="copy_in", in_daemon=False):
    """Copy a file or directory from the host's workspace into a machine. Files changed there are
    kept, and listed in `conflicts`. Skips what git ignores, and untracked secrets.
    """

    source: _HostPath = Field(description="In the workspace; `.` is all of it.")
    destination: GuestPath = Field(description="The path that source gets, not its parent.")
    include: Patterns = Field([], description="Copy even if ignored. Gitignore syntax.")
    exclude: Patterns = Field([], description="Also skip these. Gitignore syntax.")
    overwrite: bool = Field(False, description="Replace conflicts, losing the machine's work.")
    user: User = "agent"


@tool("Copy out of a machine", "destructive", "idempotent")
class CopyOut(MachineRequest[CopiedOut], operation="copy_out", in_daemon=False):
    """Bring work from a machine to the host's workspace. For a git checkout, reverse the copy_in
    with `branch`. Otherwise files are copied: one that the host has changed is kept and listed in
    `conflicts`, and .git, secrets, and agent, editor or CI settings are never written.
    """

    source: FilePath
    destination: _HostPath = Field(
        description="The path in the workspace that source gets, not its parent."
    )
    branch: BranchName | None = Field(
        None,
        description="Make this branch there from your commits and uncommitted work. The user's "
        "files stay.",
    )
    changed_only: bool = Field(
        False, description="Only what changed since copy_in and is not ignored; lists `deleted`."
    )
    delete: bool = Field(False, description="Also delete there what you deleted.")
    exclude: Patterns = Field([], description="Skip these. Gitignore syntax.")
    overwrite: bool = Field(False, description="Replace conflicting host files, losing them.")
    user: User = "agent"
