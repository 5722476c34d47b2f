"""The steps that copies are made of. They are not tools.

Names, link targets, problems and data in these results come raw from the guest. Their shape and
size have been checked, and nothing else: whoever shows or stores one must treat it as hostile.

A request that names many paths may be answered for only the first of them, and always for at
least one. Ask again for the rest.
"""

from typing import Annotated, Generic, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from sandbox_core.api.base import (
    Data,
    GuestPath,
    MachineName,
    NoNul,
    Request,
    Result,
    ResultT,
    User,
)

MAX_BATCH_PATHS = 256
MAX_BATCH_BYTES = 1024 * 1024
MAX_BATCH_PATH_CHARS = 64 * 1024
MAX_MTIME_NS = 2**63 - 1

_Text = Annotated[str, Field(max_length=4096)]
_Version = Annotated[str, Field(max_length=200)]
_Size = Annotated[int, Field(ge=0, lt=2**53)]
_Paths = Annotated[list[GuestPath], Field(min_length=1, max_length=MAX_BATCH_PATHS)]
Upload = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]


class MachineIdentity(Result):
    machine_id: str
    """Unlike a name, it is never used again."""


class Begun(MachineIdentity):
    generation: str
    """Differs once the machine has been restored, rolled back or booted again."""


class BeginCopy(Request[Begun], operation="begin_copy"):
    """Has the daemon check a copy and put it on record, under the name of its tool."""

    tool: Literal["copy_in", "copy_out"]
    machine: MachineName
    user: User
    source: _Text
    destination: _Text
    via: Literal["workspace", "transfer_url", "tar", "file"]

    def tool_needed(self) -> str:
        return self.tool


class Step(Request[ResultT], Generic[ResultT]):
    """A client sends these only after BeginCopy."""

    audited = False

    def tool_needed(self) -> None:
        return None


class FileStep(Step[ResultT], Generic[ResultT]):
    machine: MachineName
    user: User
    generation: str | None = None
    """If given, the step fails in any other, and while a job runs that may be rolled back."""


class EndCopy(Step[Result], operation="end_copy"):
    machine: MachineName
    machine_id: str | None
    outcome: Annotated[str, Field(max_length=32)]
    size_bytes: _Size
    """Of the files that passed, whole or not."""


class Entry(BaseModel):
    """A name that is not UTF-8 has the kind `other`, as a device, socket or pipe does."""

    name: _Text
    kind: Literal["file", "directory", "link", "other"]
    size_bytes: _Size = 0
    executable: bool = False
    target: _Text | None = None
    version: _Version = ""
    """Of a file or link. Empty from the agent of the first release, which also removes nothing."""


class PathStatus(Result):
    path: _Text
    """Absolute, and without `.` or `..`."""
    entry: Entry | None
    """None if nothing is there."""


class StatPath(FileStep[PathStatus], operation="stat_path"):
    """What is at a path, with links followed."""

    path: GuestPath


class Listing(BaseModel):
    entries: list[Entry] = Field([], fail_fast=True)
    more: bool = False
    """These are only the first. Ask again, with `skip`."""
    problem: _Text | None = None


class Listings(Result):
    listings: list[Listing]


class ListDirectories(FileStep[Listings], operation="list_directories"):
    """Links among the entries are not followed."""

    paths: _Paths
    skip: _Size = 0
    """Entries of the first directory."""


class Digests(Result):
    digests: list[Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None] = Field(
        max_length=MAX_BATCH_PATHS, fail_fast=True
    )
    """SHA-256, or None for what is not a readable file."""


class DigestFiles(FileStep[Digests], operation="digest_files"):
    paths: _Paths


class Span(BaseModel):
    model_config = ConfigDict(extra="forbid")

    path: GuestPath
    offset_bytes: _Size = 0
    length_bytes: _Size


class Piece(BaseModel):
    """`data` is shorter than its span only at the end of the file."""

    data: Data = b""
    size_bytes: _Size = 0
    version: _Text = ""
    """Differs once the file has changed."""
    problem: _Text | None = None


class Pieces(Result):
    pieces: list[Piece]


class GetFiles(FileStep[Pieces], operation="get_files"):
    """Always answered whole."""

    spans: list[Span] = Field(min_length=1, max_length=MAX_BATCH_PATHS)

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if sum(span.length_bytes for span in self.spans) > MAX_BATCH_BYTES:
            raise ValueError(f"ask for at most {MAX_BATCH_BYTES} bytes at a time")
        return self


class Part(BaseModel):
    """A directory, a link, or some of a file. Parents are made, and a file or link is replaced.

    A file's parts come in order, and it appears whole with the `last` of them.
    """

    model_config = ConfigDict(extra="forbid")

    path: GuestPath
    kind: Literal["file", "directory", "link"] = "file"
    target: Annotated[_Text, NoNul] = ""
    offset_bytes: _Size = 0
    data: Data = b""
    last: bool = True
    mode: int = Field(0o644, ge=0, le=0o777)
    mtime_ns: int | None = Field(None, ge=0, le=MAX_MTIME_NS)
    replaces: _Version | None = None
    """If given, the version that must still be there. The empty one stands for nothing."""


class PutFiles(FileStep[Result], operation="put_files"):
    """Fails at the first part that cannot be written. The parts before it stay."""

    upload: Upload
    """The same for all the parts of one file, and random."""
    parts: list[Part] = Field(min_length=1, max_length=MAX_BATCH_PATHS)

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if sum(len(part.data) for part in self.parts) > MAX_BATCH_BYTES:
            raise ValueError(f"send at most {MAX_BATCH_BYTES} bytes at a time")
        return self


class RemoveFiles(FileStep[Result], operation="remove_files"):
    """Fails at the first that no longer has its version. Directories that it empties go too."""

    versions: dict[GuestPath, _Version] = Field(min_length=1, max_length=MAX_BATCH_PATHS)
    keep: GuestPath
    """The directory at which that stops."""


class WritePart(FileStep[Result], operation="write_part"):
    """Some of a file that replaces another as with write_file: its mode and owner stay."""

    upload: Upload
    path: GuestPath
    offset_bytes: _Size
    data: Data = Field(max_length=MAX_BATCH_BYTES)
    last: bool


class DiscardUpload(FileStep[Result], operation="discard_upload"):
    """Remove what has been sent of a file that will not be finished."""

    upload: Upload
    path: GuestPath


class CopyRecords(Result):
    records: dict[str, str]
    """Of the machine's files, with which they are saved and restored."""
    deliveries: dict[str, str] = {}
    """Of files that copies wrote on a host. A restore leaves these as they are."""


class GetRecords(Step[CopyRecords], operation="get_records"):
    """What copies have recorded for a machine. It is kept out of the guest's reach."""

    machine: MachineName


class UpdateRecords(Step[Result], operation="update_records"):
    """None removes an entry. Those that are not named are left as they are."""

    machine: MachineName
    generation: str | None = None
    """In any other, `records` are of files that are gone, and only `deliveries` are taken."""
    records: dict[str, str | None]
    deliveries: dict[str, str | None] = {}
