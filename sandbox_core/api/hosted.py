"""The requests that the HTTP server carries out itself, and the form of its errors."""

import operator
from collections.abc import Sequence
from datetime import datetime
from http import HTTPStatus
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from sandbox_core.api.base import FilePath, GuestPath, MachineRequest, Request, Result, User
from sandbox_core.api.catalog import MACHINE, TOOLS, route, tool
from sandbox_core.api.copies import BranchName, Copied, CopiedOut, Patterns
from sandbox_core.api.files import FileSize
from sandbox_core.api.reports import CONSOLE, GetUsage

METRICS = "metrics"

# These are on stdio's tools too, so that one call works on both.
_Label = Annotated[str, Field(max_length=4096, description="Not used.")]


class ErrorDetail(BaseModel):
    code: str
    message: str
    # Tells failures with one code apart, such as `is_directory`.
    reason: str | None = Field(None, exclude_if=operator.not_)


class ErrorBody(BaseModel):
    error: ErrorDetail


class UploadOffer(Copied):
    transfer_url: str
    expires_at: datetime


@tool("Copy into a machine", "destructive", "idempotent", only_hosted=True)
@route("POST", f"{MACHINE}/copy-in")
class OfferUpload(MachineRequest[UploadOffer], operation="copy_in", in_daemon=False):
    """Get a `transfer_url` to which to PUT a tar archive, plain or gzipped, once and within five
    minutes. It is unpacked in a machine, but for secrets, and for files that were changed there,
    which are listed in `conflicts`. For one small file, use write_file.
    """

    source: _Label = "."
    destination: GuestPath = Field(description="The directory to unpack in.")
    include: Patterns = Field([], description="Not used.")
    exclude: Patterns = Field([], description="Skip these. Gitignore syntax.")
    overwrite: bool = Field(False, description="Replace conflicts, losing the machine's work.")
    user: User = "agent"


class DownloadOffer(CopiedOut):
    transfer_url: str
    expires_at: datetime


@tool("Copy out of a machine", "idempotent", only_hosted=True)
@route("POST", f"{MACHINE}/copy-out")
class OfferDownload(MachineRequest[DownloadOffer], operation="copy_out", in_daemon=False):
    """Get a `transfer_url` from which to GET a file, or what is in a directory, as a tar archive,
    once and within five minutes. Leaves out .git, secrets, and agent, editor or CI settings.
    """

    source: FilePath
    destination: _Label = "."
    branch: BranchName | None = Field(
        None,
        description="Get a git bundle with this branch of your commits and uncommitted work.",
    )
    changed_only: bool = Field(
        False, description="Only what changed since copy_in and is not ignored; lists `deleted`."
    )
    delete: bool = Field(False, description="Not used.")
    exclude: Patterns = Field([], description="Skip these. Gitignore syntax.")
    overwrite: bool = Field(False, description="Not used.")
    user: User = "agent"


@route("PUT", f"{MACHINE}/file", takes_bytes=True)
class UploadFile(MachineRequest[FileSize], operation="upload_file", in_daemon=False):
    """Make or replace a file with the body, all at once. Needs the tool copy_in."""

    path: FilePath
    user: User = "agent"


@route("GET", f"{MACHINE}/file")
class DownloadFile(MachineRequest[Result], operation="download_file", in_daemon=False):
    """Get a file's bytes, which are not sanitized. Needs the tool copy_out."""

    path: FilePath
    user: User = "agent"


def check_tools(names: Sequence[str]) -> Sequence[str]:
    """Raises ValueError unless a token can be limited to these."""
    known = [*sorted(TOOLS), GetUsage.operation, CONSOLE, METRICS]
    if not names or not set(names) <= set(known):
        raise ValueError(f"name one or more of {', '.join(known)}")
    return names


class NewToken(Result):
    id: str
    token: str
    expires_at: datetime


@route("POST", f"{MACHINE}/tokens", status=HTTPStatus.CREATED)
class CreateToken(MachineRequest[NewToken], operation="create_token", in_daemon=False):
    """Make a token that sees only this machine and its forks. It never outlives your own token,
    which must not be limited itself.
    """

    tools: Annotated[list[str], AfterValidator(check_tools)] | None = Field(
        None, max_length=100, description="The only tools that it may use. Default: all."
    )
    lifetime_s: int = Field(3600, ge=1, le=366 * 86400, description="Default 3600.")


@route("DELETE", "/v1/tokens/{id}")
class RevokeToken(Request[Result], operation="revoke_token", in_daemon=False):
    """Revoke a token that is limited to a machine."""

    id: str = Field(pattern=r"^[0-9a-f]{16}$", description="From the result that made it.")
