"""Looking at, arranging and watching a machine's files, for programs. These are not tools.

Names in their results are a guest's own, and are not sanitized. A byte of a name that is not UTF-8
is shown as an escape, such as `\\xff`.
"""

from http import HTTPStatus
from typing import Annotated, Generic, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, field_validator

from sandbox_core.api.base import FilePath, MachineRequest, Result, ResultT, User
from sandbox_core.api.catalog import MACHINE, route
from sandbox_core.api.files import ReadFile, WriteFile

MAX_PAGE_ENTRIES = 1000
MAX_DEPTH = 100
MAX_ATTRIBUTE_BYTES = 4096
MAX_WATCH_WAIT_S = 30

# Escapes take four characters for a byte.
_Text = Annotated[str, Field(max_length=4 * 2 * 4096)]
_Count = Annotated[int, Field(ge=0, lt=2**53)]
_Watch = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$", description="From create_watch.")]


_Kind = Literal["file", "directory", "link", "other"]


class FileInfo(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: _Text
    path: _Text
    """Absolute."""
    kind: _Kind
    size_bytes: Annotated[int, Field(ge=0, lt=2**63)]
    mode: Annotated[int, Field(ge=0, le=0o7777)]
    """The permission bits."""
    owner: _Text
    group: _Text
    """These two are names, or else numbers."""
    modified_at: AwareDatetime
    target: _Text | None = None
    """What `path` says, if it is a link."""
    target_kind: _Kind | None = None
    """What that leads to, if anything."""
    attributes: dict[str, str] = {}
    """Its extended attributes whose names start with `user.`, up to 4 KiB of them."""


class FileStatus(Result):
    entry: FileInfo


class _Reading(MachineRequest[ResultT], Generic[ResultT]):
    def tool_needed(self) -> str:
        return ReadFile.operation


class _Writing(MachineRequest[ResultT], Generic[ResultT]):
    def tool_needed(self) -> str:
        return WriteFile.operation


@route("GET", f"{MACHINE}/path")
class StatFile(_Reading[FileStatus], operation="stat_file"):
    """Say what is at a path. Needs the tool read_file."""

    path: FilePath
    follow_links: bool = Field(True, description="Describe what a link leads to. Default: true.")
    user: User = "agent"


class DirectoryPage(Result):
    entries: list[FileInfo] = Field(max_length=MAX_PAGE_ENTRIES, fail_fast=True)
    next_offset: _Count | None
    """Where to list on, if there is more."""


@route("GET", f"{MACHINE}/directory")
class ListDirectory(_Reading[DirectoryPage], operation="list_directory"):
    """List a directory by name, each subdirectory followed by what is in it. Links in it are not
    followed, and a subdirectory that the user cannot read looks empty. Needs the tool read_file.
    """

    path: FilePath
    depth: int = Field(1, ge=1, le=MAX_DEPTH, description="How many levels. Default 1.")
    offset: _Count = Field(0, description="The last page's `next_offset`.")
    limit: int = Field(MAX_PAGE_ENTRIES, ge=1, le=MAX_PAGE_ENTRIES, description="Default 1000.")
    user: User = "agent"


class MadeDirectory(FileStatus):
    existed: bool


@route("PUT", f"{MACHINE}/directory")
class MakeDirectory(_Writing[MadeDirectory], operation="make_directory"):
    """Make a directory, with any missing parents, unless it exists. Needs the tool write_file."""

    path: FilePath
    user: User = "agent"


@route("POST", f"{MACHINE}/move")
class MovePath(_Writing[FileStatus], operation="move_path"):
    """Move a file, link or directory, and make any missing parents. Needs the tool write_file."""

    source: FilePath
    destination: FilePath = Field(description="The path that source gets, not its parent.")
    overwrite: bool = Field(False, description="Replace a file, or an empty directory.")
    user: User = "agent"


@route("DELETE", f"{MACHINE}/path")
class RemovePath(_Writing[Result], operation="remove_path"):
    """Remove a file, a link or an empty directory. Needs the tool write_file."""

    path: FilePath
    recursive: bool = Field(False, description="Also all that is in it. No link is followed.")
    user: User = "agent"


class SetAttributes(_Writing[Result], operation="set_attributes"):
    """Give a file extended attributes. It keeps its others."""

    path: FilePath
    attributes: dict[Annotated[str, Field(pattern=r"^user\.[!-~]{1,250}$")], str]
    user: User = "agent"

    @field_validator("attributes")
    @classmethod
    def _fit(cls, attributes: dict[str, str]) -> dict[str, str]:
        if len("".join((*attributes, *attributes.values())).encode()) > MAX_ATTRIBUTE_BYTES:
            raise ValueError(f"they are over {MAX_ATTRIBUTE_BYTES} bytes; put them in a file")
        return attributes


class CreatedWatch(Result):
    watch: str


@route("POST", f"{MACHINE}/watches", status=HTTPStatus.CREATED)
class CreateWatch(_Reading[CreatedWatch], operation="create_watch"):
    """Keep what happens in a directory from now on, for read_watch. Needs the tool read_file."""

    path: FilePath
    recursive: bool = Field(False, description="Also in all directories below it.")
    user: User = "agent"


class FileEvent(BaseModel):
    model_config = ConfigDict(frozen=True)

    kind: Literal["create", "write", "remove", "rename", "chmod"]
    """A move is `rename` for the old name, and `create` for the new."""
    name: _Text
    """Its path from the watched directory."""


class WatchEvents(Result):
    events: list[FileEvent] = Field(max_length=MAX_PAGE_ENTRIES, fail_fast=True)
    next_offset: _Count
    overflowed: bool = False
    """Some events were lost, so list the directory again."""
    ended: bool = False
    """No more will come, most often because the directory has gone."""


@route("GET", f"{MACHINE}/watches/{{watch}}")
class ReadWatch(_Reading[WatchEvents], operation="read_watch"):
    """Wait for a watch's events. It wakes no machine. Needs the tool read_file."""

    audited = False

    watch: _Watch
    offset: _Count | None = Field(
        None, description="The last `next_offset`. Default: after all that any read has been given."
    )
    wait_s: float = Field(0, ge=0, le=MAX_WATCH_WAIT_S, description="For any event. Default 0.")


@route("DELETE", f"{MACHINE}/watches/{{watch}}")
class RemoveWatch(_Reading[Result], operation="remove_watch"):
    """End a watch. It wakes no machine. Needs the tool read_file."""

    audited = False

    watch: _Watch
