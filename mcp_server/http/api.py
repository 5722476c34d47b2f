"""The requests that the front carries out itself."""

from datetime import datetime
from typing import Annotated

from pydantic import AfterValidator, Field

from mcp_server.http.auth.scopes import check_tools
from sandbox_core.api.base import GuestPath, MachineName, Request, Result, User
from sandbox_core.api.copies import Copied, CopiedOut, Patterns
from sandbox_core.api.files import FileSize

# These are on stdio's tools too, so that one call works on both.
_Label = Annotated[str, Field(max_length=4096, description="Your own path. Not used.")]
_Path = Annotated[GuestPath, Field(description="Absolute, or from the user's home.")]


class UploadOffer(Copied):
    transfer_url: str
    expires_at: datetime


class OfferUpload(Request[UploadOffer], operation="copy_in", in_daemon=False):
    """Get a `transfer_url` to which to PUT a tar archive, plain or gzipped, once and within five
    minutes. It is unpacked in a machine, but for secrets, and for files that were changed there,
    which are listed in `conflicts`. For one small file, use write_file.
    """

    machine: MachineName
    source: _Label = "."
    destination: GuestPath = Field(
        description="The directory to unpack in. Absolute, or from the user's home."
    )
    include: Patterns = Field([], description="Not used.")
    exclude: Patterns = Field([], description="Skip these. Gitignore syntax.")
    overwrite: bool = Field(False, description="Replace conflicts, losing the machine's work.")
    user: User = "agent"


class DownloadOffer(CopiedOut):
    transfer_url: str
    expires_at: datetime


class OfferDownload(Request[DownloadOffer], operation="copy_out", in_daemon=False):
    """Get a `transfer_url` from which to GET a file, or what is in a directory, as a tar archive,
    once and within five minutes. Leaves out .git, secrets, and agent, editor or CI settings.
    """

    machine: MachineName
    source: _Path
    destination: _Label = "."
    changed_only: bool = Field(
        False, description="Only what changed since copy_in and is not ignored; lists `deleted`."
    )
    exclude: Patterns = Field([], description="Skip these. Gitignore syntax.")
    overwrite: bool = Field(False, description="Not used.")
    user: User = "agent"


class UploadFile(Request[FileSize], operation="upload_file", in_daemon=False):
    """Make or replace a file with the body, all at once. Needs the tool copy_in."""

    machine: MachineName
    path: _Path
    user: User = "agent"


class DownloadFile(Request[Result], operation="download_file", in_daemon=False):
    """Get a file's bytes, which are not sanitized. Needs the tool copy_out."""

    machine: MachineName
    path: _Path
    user: User = "agent"


class NewToken(Result):
    id: str
    token: str
    expires_at: datetime


class CreateToken(Request[NewToken], operation="create_token", in_daemon=False):
    """Make a token that sees only this machine and its forks. It never outlives your own token,
    which must not be limited itself.
    """

    machine: MachineName
    tools: Annotated[list[str], AfterValidator(check_tools)] | None = Field(
        None, max_length=100, description="The only tools that it may use. Default: all."
    )
    lifetime_s: int = Field(3600, ge=1, le=366 * 86400, description="Default 3600.")


class RevokeToken(Request[Result], operation="revoke_token", in_daemon=False):
    """Revoke a token that is limited to a machine."""

    id: str = Field(pattern=r"^[0-9a-f]{16}$", description="From the result that made it.")
